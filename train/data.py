"""One or more caches as one data set: its held-out split, each step's samples, its tokens."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import count, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..cache import Cache, open_cache
from ..cache.vocabulary import commonest, token_counts
from ..core.console import Progress, warn
from ..core.errors import DraftcacheError
from ..core.parallel import ordered_map
from ..core.store import Location, Store
from .batch import Batch
from .distributed import Ranks
from .options import Hyperparameters

Numbers = NDArray[np.int64]

_MOST_HELD_OUT = 500
_BATCHES_AHEAD = 3
_READS_AT_ONCE = 16
_SMALLEST_VOCABULARY, _LARGEST_VOCABULARY = 8_192, 32_000
_OFTEN_ENOUGH_TO_LEARN = 10


class Planned(NamedTuple):
    samples: Numbers
    seed: int = 0


def pack(samples: Numbers, lengths: Numbers, batch_tokens: int) -> list[Numbers]:
    """Fill batches in order. A sample longer than a batch is kept whole, in one of its own."""
    ends = np.cumsum(lengths[samples])
    cuts = [0]
    while cuts[-1] < len(samples):
        limit = (ends[cuts[-1] - 1] if cuts[-1] else 0) + batch_tokens
        cuts.append(max(int(np.searchsorted(ends, limit, side="right")), cuts[-1] + 1))
    return [samples[start:stop] for start, stop in pairwise(cuts)]


class Sampler:
    def __init__(
        self, samples: Numbers, lengths: Numbers, hyperparameters: Hyperparameters
    ) -> None:
        self._samples, self._lengths, self._hyperparameters = samples, lengths, hyperparameters
        self.epoch_ends: list[int] = []
        self.steps = 0
        for epoch in islice(count(), hyperparameters.epochs):
            self.steps += len(self._epoch(epoch)) // hyperparameters.batches_a_step
            self.epoch_ends.append(self.steps)
            if hyperparameters.max_steps and self.steps >= hyperparameters.max_steps:
                self.steps = self.epoch_ends[-1] = hyperparameters.max_steps
                break

    def batches(self, steps_done: int) -> Iterator[Planned]:
        """All ranks' batches, `batches_a_step` for each step that remains."""
        width = self._hyperparameters.batches_a_step
        for epoch, (start, end) in enumerate(pairwise([0, *self.epoch_ends])):
            if end > steps_done:
                first = max(steps_done - start, 0)
                yield from self._epoch(epoch)[first * width : (end - start) * width]

    def _epoch(self, epoch: int) -> list[Planned]:
        # NumPy promises that a bit generator's stream never changes, unlike its shuffles.
        bits = np.random.PCG64([self._hyperparameters.seed, epoch])
        order = np.argsort(bits.random_raw(len(self._samples)), kind="stable")
        batches = pack(self._samples[order], self._lengths, self._hyperparameters.batch_tokens)
        batches += [self._samples[:0]] * (-len(batches) % self._hyperparameters.batches_a_step)
        seeds = bits.random_raw(len(batches)).tolist()
        return [Planned(*pair) for pair in zip(batches, seeds, strict=True)]


class Corpus:
    """Samples are numbered through the caches in the order given."""

    def __init__(
        self, locations: Sequence[Location], taps: Sequence[int] | None, device: torch.device
    ) -> None:
        self.names = [str(Store(location)) for location in locations]
        self.caches = [open_cache(location) for location in locations]
        self.fingerprints = tuple(cache.fingerprint for cache in self.caches)
        if len(set(self.fingerprints)) < len(self.caches):
            warn("The same cache is given more than once, so each epoch repeats its samples.")
        self.verifier = self.caches[0].manifest.verifier
        self.taps = tuple(sorted(set(taps or self.caches[0].manifest.layers)))
        for name, cache in zip(self.names, self.caches, strict=True):
            self._check_fits(name, cache)
        # Every batch has this dtype, an empty one too.
        self.dtype = reduce(torch.promote_types, (cache.dtype for cache in self.caches))
        self._device = device
        self.lengths = np.concatenate([cache.lengths for cache in self.caches]).astype(np.int64)
        self._starts = np.cumsum([0, *map(len, self.caches)])

    def split(self, share: float) -> tuple[Numbers, Numbers]:
        """Training and held-out samples. It goes by conversation, and no seed changes it."""
        keys = np.concatenate([cache.conversation_keys for cache in self.caches])
        conversations = np.unique(keys)  # They are hashes, so the lowest are a fair draw.
        count = max(round(share * len(conversations)), 1 if share else 0)
        count = min(count, _MOST_HELD_OUT, len(conversations) - 1)
        held_out = np.isin(keys, conversations[:count])
        unseen = np.flatnonzero(held_out)  # In hash order, any first few are a fair draw too.
        return np.flatnonzero(~held_out), unseen[np.argsort(keys[unseen], kind="stable")]

    def tokens(self, number: int) -> tuple[Tensor, Tensor]:
        cache, index = self._locate(number)
        return cache.tokens(index)

    def id_of(self, number: int) -> str:
        cache, index = self._locate(number)
        return cache.id_of(index)

    def batch(self, planned: Planned) -> Batch:
        parts, numbers = [], planned.samples
        for cache, (start, stop) in zip(self.caches, pairwise(self._starts), strict=True):
            part = cache.packed(
                numbers[(numbers >= start) & (numbers < stop)] - start, self._device
            )
            if (stored := cache.manifest.layers) != self.taps:
                part = part._replace(taps=part.taps[:, [stored.index(tap) for tap in self.taps]])
            parts.append(part)
        return Batch.of(parts, self.dtype, planned.seed)

    def batches(self, plan: Iterable[Planned]) -> Iterator[Batch]:
        return ordered_map(self.batch, plan, _BATCHES_AHEAD)

    def _locate(self, number: int) -> tuple[Cache, int]:
        which = int(np.searchsorted(self._starts, number, side="right")) - 1
        return self.caches[which], int(number - self._starts[which])

    def _check_fits(self, name: str, cache: Cache) -> None:
        if not cache.manifest.verifier.is_same(self.verifier):
            raise DraftcacheError(
                f"{name} and {self.names[0]} come from different verifiers: "
                f"{cache.manifest.verifier.model} and {self.verifier.model}.",
                "Train on caches of one model, at one revision.",
            )
        if not set(self.taps) <= set(cache.manifest.layers):
            wanted = ",".join(map(str, self.taps))
            raise DraftcacheError(
                f"{name} holds the taps {','.join(map(str, cache.manifest.layers))}, "
                f"and the drafter needs {wanted}.",
                f"Use taps that it holds, or extract again with --layers {wanted}.",
            )


def count_tokens(corpus: Corpus, samples: Numbers, ranks: Ranks) -> Numbers:
    """How often each token is supervised in these samples. The ranks share the work."""
    ours = samples[ranks.rank :: ranks.world_size]
    with Progress("Counting tokens", len(ours), "samples", visible=ranks.is_main) as progress:
        tokens = progress.track(ordered_map(corpus.tokens, ours, _READS_AT_ONCE))
        counts = token_counts(tokens, corpus.verifier.vocab_size)
    return ranks.sum(torch.from_numpy(counts).to(ranks.device))[0].cpu().numpy()


def frequent_tokens(counts: Numbers, size: int | None) -> Tensor:
    """In order of id."""
    if size is None:
        learnable = int((counts >= _OFTEN_ENOUGH_TO_LEARN).sum())
        size = min(max(learnable - learnable % 128, _SMALLEST_VOCABULARY), _LARGEST_VOCABULARY)
    return commonest(counts, size).sort().values
