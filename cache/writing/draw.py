"""Draws the tokens that a codec is fitted to: short runs, spread evenly over all that is stored.

Shards are sorted by their tokens, so an even spread takes in each kind of text by its share.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...core.console import Progress
from ...core.errors import DraftcacheError
from ..codecs.base import Draw
from ..format.manifest import CacheManifest

Sample = TypeVar("Sample")

_RUNS = 256
_FEWEST_TOKENS, _TOKENS_PER_CHANNEL = 32_768, 16


class Excerpt(NamedTuple, Generic[Sample]):
    """A sample's tokens from `start` up to `stop`."""

    sample: Sample
    start: int
    stop: int


class Chosen(NamedTuple, Generic[Sample]):
    excerpts: list[Excerpt[Sample]]
    cache_tokens: int


def draw_tokens(manifest: CacheManifest) -> int:
    return max(_FEWEST_TOKENS, _TOKENS_PER_CHANNEL * manifest.verifier.hidden_size)


def choose(
    manifest: CacheManifest, stored: Callable[[int], Sequence[Excerpt[Sample]]]
) -> Chosen[Sample]:
    """`stored` gives a shard's samples, each with those tokens that no earlier one has."""
    shards = np.linspace(0, manifest.shards - 1, min(manifest.shards, _RUNS)).round().astype(int)
    sizes = [sum(stop - start for _, start, stop in stored(int(shard))) for shard in shards]
    total = sum(sizes)
    wanted = draw_tokens(manifest)
    runs = [(0, total)]
    if total > wanted:
        length = wanted // _RUNS
        starts = (number * (total - length) // (_RUNS - 1) for number in range(_RUNS))
        runs = [(start, start + length) for start in starts]
    excerpts = [
        excerpt
        for shard, offset in zip(shards, accumulate([0, *sizes]), strict=False)
        for excerpt in _within(runs, stored(int(shard)), offset)
    ]
    return Chosen(excerpts, total * manifest.shards // len(shards))


def gather(
    manifest: CacheManifest, chosen: Chosen[Sample], found: Iterable[tuple[Tensor, Tensor]]
) -> Draw:
    """`found` gives the ids and states of each excerpt that could be had."""
    tokens = sum(stop - start for _, start, stop in chosen.excerpts)
    states = torch.empty(tokens, *manifest.state_shape, dtype=getattr(torch, manifest.dtype))
    input_ids, filled = torch.empty(tokens, dtype=torch.int64), 0
    with Progress("Drawing a calibration", tokens, "tokens") as progress:
        for some_ids, some_states in found:
            rows = slice(filled, filled := filled + len(some_ids))
            input_ids[rows], states[rows] = some_ids, some_states
            progress.advance(len(some_ids))
    if not filled:
        raise DraftcacheError(
            f"Every sample failed, so there are no states to fit {manifest.codec} to.",
            "Check the engine and the device, then run the same command again.",
        )
    return Draw(states[:filled], input_ids[:filled], chosen.cache_tokens)


def _within(
    runs: list[tuple[int, int]], stored: Sequence[Excerpt[Sample]], offset: int
) -> Iterator[Excerpt[Sample]]:
    """The parts of `stored`, laid end to end from `offset`, that fall in the runs."""
    edges = list(accumulate((stop - start for _, start, stop in stored), initial=offset))
    near = [(first, last) for first, last in runs if first < edges[-1] and last > offset]
    for (sample, start, _), (begins, ends) in zip(stored, pairwise(edges), strict=True):
        for first, last in near:
            if (low := max(first, begins)) < (high := min(last, ends)):
                yield Excerpt(sample, start + low - begins, start + high - begins)
