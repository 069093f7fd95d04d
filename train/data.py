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
from ..core.console import warn
from ..core.errors import DraftcacheError
from ..core.parallel import ordered_map
from ..core.store import Location, Store
from ..prep.templates.spec import TemplateSpec
from .batch import Batch
from .distributed import Ranks
from .options import Hyperparameters

Numbers = NDArray[np.int64]

_MOST_HELD_OUT = 500
BATCHES_AHEAD = 3
READS_AT_ONCE = 32
"""Of single samples' tokens, each of which waits for an object store's answer."""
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

    @property
    def template(self) -> TemplateSpec:
        templates = [cache.manifest.template for cache in self.caches]
        return next((each for each in templates if each.text is not None), templates[0])

    def known_as(self, recorded: tuple[str, ...]) -> tuple[str, ...]:
        """What a run recorded of its caches, if these are they. Otherwise their fingerprints."""
        pairs = zip(self.caches, recorded, strict=False)
        are_they = len(recorded) == len(self.caches) and all(c.is_known_as(n) for c, n in pairs)
        return recorded if are_they else self.fingerprints

    def check_one_template(self) -> None:
        templates = zip(self.names, (each.manifest.template for each in self.caches), strict=True)
        rendered = [(name, template) for name, template in templates if template.text is not None]
        for (name, template), (other, its_template) in pairwise(rendered):
            if not template.has_text_of(its_template):
                raise DraftcacheError(
                    f"{name} and {other} were made under different chat templates.",
                    "A server has only one. Prepare both with the same --chat-template, and "
                    "extract again. Their --template-arg may differ.",
                )

    def check_has_drafts(self, samples: Numbers) -> None:
        masks = (self.tokens(number)[1] for number in samples)
        if not any((mask[1:-1] & mask[2:]).any() for mask in masks):
            raise DraftcacheError(
                "No training sample has two supervised tokens in a row: there is nothing to draft.",
                "Look at the masks with `draftcache inspect --sample 0`, or use more data.",
            )

    def split(self, share: float) -> tuple[Numbers, Numbers]:
        """Training and held-out samples. It goes by conversation, and no seed changes it."""
        keys = self._conversation_keys()
        conversations = np.unique(keys)  # They are hashes, so the lowest are a fair draw.
        count = max(round(share * len(conversations)), 1 if share else 0)
        count = min(count, _MOST_HELD_OUT, len(conversations) - 1)
        held_out = np.isin(keys, conversations[:count])
        unseen = np.flatnonzero(held_out)  # In hash order, any first few are a fair draw too.
        return np.flatnonzero(~held_out), unseen[np.argsort(keys[unseen], kind="stable")]

    def split_as(self, held_out: Sequence[tuple[int | None, str]]) -> tuple[Numbers, Numbers]:
        """The split that a run stored, as the number and the id of each held-out sample."""
        numbers = np.array([number for number, _ in held_out if number is not None], np.int64)
        if len(numbers) < len(held_out):  # Version 1 held out the lowest hashes, in their order.
            numbers = np.argsort(self._conversation_keys(), kind="stable")[: len(held_out)]
        if list(ordered_map(self.id_of, numbers, READS_AT_ONCE)) != [id_ for _, id_ in held_out]:
            raise DraftcacheError(
                "The run's held-out samples are not in their places in these caches.",
                "Give the caches that it was begun with, or choose another --out.",
            )
        return np.setdiff1d(np.arange(len(self.lengths)), numbers, assume_unique=True), numbers

    def first_of_each_cache(self, samples: Numbers) -> list[Numbers]:
        by_cache = np.split(samples, np.searchsorted(samples, self._starts[1:-1]))
        return [numbers[:1] for numbers in by_cache if len(numbers)]

    def tokens(self, number: int) -> tuple[Tensor, Tensor]:
        cache, index = self._locate(number)
        return cache.tokens(index)

    def id_of(self, number: int) -> str:
        cache, index = self._locate(number)
        return cache.id_of(index)

    def by_cache(self, samples: Numbers) -> Iterator[tuple[Cache, Numbers]]:
        """Each cache, with its own numbers for those of the samples that it holds."""
        for cache, (start, stop) in zip(self.caches, pairwise(self._starts), strict=True):
            yield cache, samples[(samples >= start) & (samples < stop)] - start

    def batch(self, planned: Planned, device: torch.device | None = None) -> Batch:
        parts = []
        for cache, numbers in self.by_cache(planned.samples):
            part = cache.packed(numbers, device or self._device)
            if (stored := cache.manifest.layers) != self.taps:
                part = part._replace(taps=part.taps[:, [stored.index(tap) for tap in self.taps]])
            parts.append(part)
        return Batch.of(parts, self.dtype, planned.seed)

    def batches(self, plan: Iterable[Planned]) -> Iterator[Batch]:
        return ordered_map(self.batch, plan, BATCHES_AHEAD)

    def _conversation_keys(self) -> NDArray[np.uint64]:
        return np.concatenate([cache.conversation_keys for cache in self.caches])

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
    counts = np.zeros(corpus.verifier.vocab_size, np.int64)
    for cache, numbers in corpus.by_cache(samples):
        counts += token_counts(cache, numbers, rank=ranks.rank, ranks=ranks.world_size)
    return ranks.sum(torch.from_numpy(counts).to(ranks.device))[0].cpu().numpy()


def frequent_tokens(counts: Numbers, size: int | None) -> Tensor:
    """In order of id."""
    if size is None:
        learnable = int((counts >= _OFTEN_ENOUGH_TO_LEARN).sum())
        size = min(max(learnable - learnable % 128, _SMALLEST_VOCABULARY), _LARGEST_VOCABULARY)
    return commonest(counts, size).sort().values
