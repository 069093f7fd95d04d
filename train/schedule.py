"""Which samples each step trains on. It follows from the seed alone, so a resume is exact."""

from collections.abc import Iterator
from itertools import count, islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .run import Recipe

Numbers = NDArray[np.int64]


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


class Schedule:
    def __init__(self, samples: Numbers, lengths: Numbers, recipe: Recipe) -> None:
        self._samples, self._lengths, self._recipe = samples, lengths, recipe
        self.epoch_ends: list[int] = []
        self.steps = 0
        for epoch in islice(count(), recipe.epochs):
            self.steps += len(self._epoch(epoch)) // recipe.batches_a_step
            self.epoch_ends.append(self.steps)
            if recipe.max_steps and self.steps >= recipe.max_steps:
                self.steps = self.epoch_ends[-1] = recipe.max_steps
                break

    def batches(self, steps_done: int) -> Iterator[Planned]:
        """All ranks' batches, `batches_a_step` for each step that remains."""
        width = self._recipe.batches_a_step
        for epoch, (start, end) in enumerate(pairwise([0, *self.epoch_ends])):
            if end > steps_done:
                first = max(steps_done - start, 0)
                yield from self._epoch(epoch)[first * width : (end - start) * width]

    def _epoch(self, epoch: int) -> list[Planned]:
        # NumPy promises that a bit generator's stream never changes, unlike its shuffles.
        bits = np.random.PCG64([self._recipe.seed, epoch])
        order = np.argsort(bits.random_raw(len(self._samples)), kind="stable")
        batches = pack(self._samples[order], self._lengths, self._recipe.batch_tokens)
        batches += [self._samples[:0]] * (-len(batches) % self._recipe.batches_a_step)
        seeds = bits.random_raw(len(batches)).tolist()
        return [Planned(*pair) for pair in zip(batches, seeds, strict=True)]
