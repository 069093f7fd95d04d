"""Packed and padded batches, and the self-test that picks the fastest that is right."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ....core.devices import upload
from ....verifier.capture import capture
from ....verifier.loading import Model
from ....verifier.structure import structure_of
from ...prefix_tree import Ids, PrefixTree, Segment
from ..checks import are_same_states
from .kernels import Speedups, applied, find_speedups
from .tree_attention import Ancestors, TreeBatch, tree_attention

# A padded batch takes no sample that is shorter than this share of its longest.
_LEAST_FILL = 0.8

# A lone sample, then a stem with two branches. The budget ends a batch inside the second branch.
_SHAPE = ((6, None), (5, None), (7, 1), (6, 1))
_BUDGET = 20


@dataclass(frozen=True)
class Forward:
    """Runs the decoder alone: no head, no KV cache, and only the taps kept."""

    model: Model
    layers: Sequence[int]
    speedups: Speedups = field(default_factory=dict)

    @torch.no_grad()
    def __call__(self, tokens: Ids, tree: tuple[Ids, TreeBatch] | None = None) -> Tensor:
        """From [rows, T] to [rows * T, K + 1, H]. A tree is one row, with positions of its own."""
        decoder, device = structure_of(self.model).decoder, input_device(self.model)
        inputs: dict[str, Any] = {"input_ids": upload(tokens, device), "use_cache": False}
        with capture(self.model, self.layers) as seen, applied(self.speedups), ExitStack() as stack:
            if tree:
                positions, batch = tree
                stack.enter_context(tree_attention(decoder, batch))
                inputs["position_ids"] = upload(positions[None], device)
                # With no mask, transformers would read sample boundaries into the positions.
                inputs["attention_mask"] = torch.ones_like(inputs["input_ids"], dtype=torch.bool)
            decoder(**inputs)
        return seen.states.flatten(0, 1)


def input_device(model: Model) -> torch.device:
    device: torch.device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device  # Offloaded to disk.


class ComputedBatch(NamedTuple):
    states: Tensor
    pieces: list[tuple[int, slice]]
    """The rows that belong to each segment. A segment may go on in the next batch."""


class Batcher(Protocol):
    @property
    def finished(self) -> bool: ...

    def next_size(self, budget: int) -> int:
        """How many tokens the next batch would hold."""

    def step(self, budget: int) -> ComputedBatch:
        """Compute one batch. If this raises, the batcher is where it was."""

    def skip(self) -> list[int]:
        """Give up on what comes next, and name the segments that are lost with it."""


class PackedBatcher:
    """Full batches with no padding, in which every token is computed once."""

    def __init__(
        self, forward: Forward, tree: PrefixTree, leaves: list[int], flash: bool = False
    ) -> None:
        self._forward, self._flash = forward, flash
        self._order = tree.depth_first(leaves)
        self._tokens = tree.tokens(self._order)
        self._positions = np.append(tree.positions(self._order), 0)
        self._edges = np.cumsum([0, *map(tree.length, self._order)])
        self._cursor = 0
        self._ancestors: Ancestors = []

    @property
    def finished(self) -> bool:
        return self._cursor == len(self._tokens)

    def next_size(self, budget: int) -> int:
        return min(budget, len(self._tokens) - self._cursor)

    def step(self, budget: int) -> ComputedBatch:
        start, stop = self._cursor, self._cursor + self.next_size(budget)
        positions, keep = self._positions[start:stop], int(self._positions[stop])
        batch = TreeBatch(positions, self._ancestors, keep, self._flash)
        states = self._forward(self._tokens[None, start:stop], (positions, batch))
        self._cursor, self._ancestors = stop, batch.kept if keep else []
        rows = np.clip(self._edges, start, stop) - start
        spans = self._segments_in(start, stop)
        return ComputedBatch(
            states, [(self._order[at], slice(rows[at], rows[at + 1])) for at in spans]
        )

    def skip(self) -> list[int]:
        start = self._cursor
        depth = self._positions[self._edges[self._segments_in(start, start + 1)[0]]]
        self._cursor += 1 + int(np.argmax(self._positions[start + 1 :] <= depth))
        keep = self._positions[self._cursor]
        self._ancestors = [(key[:keep], value[:keep]) for key, value in self._ancestors]
        return [self._order[at] for at in self._segments_in(start, self._cursor)]

    def _segments_in(self, start: int, stop: int) -> range:
        first = np.searchsorted(self._edges, start, side="right") - 1
        return range(first, np.searchsorted(self._edges, stop))


class PaddedBatcher:
    """One whole sample a row, as transformers expects. Padding follows, so no token sees it."""

    def __init__(
        self, forward: Forward, tree: PrefixTree, leaves: list[int], alone: bool = False
    ) -> None:
        self._forward, self._tree, self._alone = forward, tree, alone
        self._waiting = deque(sorted(leaves, key=tree.end, reverse=True))
        self._done: set[int] = set()

    @property
    def finished(self) -> bool:
        return not self._waiting

    def next_size(self, budget: int) -> int:
        return len(self._next_leaves(budget)) * self._tree.end(self._waiting[0])

    def step(self, budget: int) -> ComputedBatch:
        tree, leaves = self._tree, self._next_leaves(budget)
        width = tree.end(leaves[0])
        tokens = np.zeros((len(leaves), width), dtype=np.int64)
        new: dict[int, slice] = {}
        for row, leaf in enumerate(leaves):
            path, origin = tree.path(leaf), row * width
            tokens[row, : tree.end(leaf)] = tree.tokens(path)
            for i in path:
                if i not in self._done:
                    new.setdefault(i, slice(origin + tree.starts[i], origin + tree.end(i)))
        computed = self._forward(tokens)
        # The caller keeps views, which must not keep padding and repeated prefixes in memory too.
        states = torch.cat([computed[rows] for rows in new.values()])
        edges = accumulate(map(tree.length, new), initial=0)
        pieces = list(zip(new, starmap(slice, pairwise(edges)), strict=True))
        self._done.update(new)
        for _ in leaves:
            self._waiting.popleft()
        return ComputedBatch(states, pieces)

    def skip(self) -> list[int]:
        lost = self._tree.path(self._waiting.popleft())
        still_coming = set(self._tree.depth_first(self._waiting))
        return [index for index in lost if index not in still_coming]

    def _next_leaves(self, budget: int) -> list[int]:
        width = self._tree.end(self._waiting[0])
        rows = 1 if self._alone else min(max(1, budget // width), len(self._waiting))
        leaves = (self._waiting[row] for row in range(rows))
        return [leaf for leaf in leaves if self._tree.end(leaf) >= _LEAST_FILL * width]


@dataclass(frozen=True)
class Method:
    name: str
    batcher: Callable[[PrefixTree, list[int]], Batcher]


def one_at_a_time(forward: Forward) -> Method:
    return Method("one sample at a time", partial(PaddedBatcher, forward, alone=True))


def choose_method(stock: Forward, vocab_size: int) -> tuple[Method, str | None]:
    """The method, and why samples are not packed if they aren't."""
    random = np.random.default_rng(0)
    tree = PrefixTree(
        [Segment(random.integers(vocab_size, size=n), parent) for n, parent in _SHAPE]
    )
    reference = one_at_a_time(stock)
    expected = _run(reference, tree, _BUDGET)
    tuned = replace(stock, speedups=find_speedups(structure_of(stock.model).blocks))
    forwards = [tuned, stock] if tuned.speedups else [stock]
    objection = None
    for method in _packed_methods(forwards):
        objection = _objection(method, tree, _BUDGET, expected) or _leak(method, tree, stock)
        if not objection:
            return method, None
    for forward in forwards:
        method = Method("in padded batches", partial(PaddedBatcher, forward))
        if not _objection(method, tree, 2 * _BUDGET, expected):
            return method, objection
    return reference, objection


def _packed_methods(forwards: list[Forward]) -> Iterator[Method]:
    if input_device(forwards[0].model).type == "cuda":
        for forward in forwards:
            yield Method("packed, with FlashAttention", partial(PackedBatcher, forward, flash=True))
    for forward in forwards:
        yield Method("packed", partial(PackedBatcher, forward))


def _objection(
    method: Method, tree: PrefixTree, budget: int, expected: dict[int, Tensor]
) -> str | None:
    try:
        found = _run(method, tree, budget)
    except NotImplementedError as error:
        return str(error).partition("\n")[0] or "its code can't take a packed batch"
    except Exception as error:  # The model's own code, meeting inputs that it was not made for.
        return f"its code fails on a packed batch, with {type(error).__name__}"
    same = all(are_same_states(found[index], states) for index, states in expected.items())
    return None if same else "its states would change, as recurrent ones do"


def _leak(method: Method, tree: PrefixTree, forward: Forward) -> str | None:
    """Fill the first sample with NaN. Unlike a small error, that shows through 16-bit rounding."""

    def poison(_: object, __: Any, embedded: Tensor) -> None:
        embedded[0, : tree.length(0)] = torch.nan

    with forward.model.get_input_embeddings().register_forward_hook(poison):
        found = _run(method, tree, sum(length for length, _ in _SHAPE))
    if all(states.isfinite().all() for index, states in found.items() if index != 0):
        return None
    return "state passes from one sample to the next"


def _run(method: Method, tree: PrefixTree, budget: int) -> dict[int, Tensor]:
    batcher = method.batcher(tree, tree.leaves)
    parts: dict[int, list[Tensor]] = {}
    while not batcher.finished:
        states, pieces = batcher.step(budget)
        for index, rows in pieces:
            parts.setdefault(index, []).append(states[rows])
    return {index: torch.cat(each) for index, each in parts.items()}
