"""Cuts a shard's samples into segments, so that a shared prefix appears once."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from .engines import Segment
from .plan import PlannedSample


class Forest(NamedTuple):
    segments: list[Segment]
    """Depth first."""
    paths: list[list[int]]
    """Each sample's segments."""

    def part(self, paths: Iterable[list[int]]) -> tuple[list[int], list[Segment]]:
        """The segments on some paths: their numbers here, and the forest that they make."""
        numbers = sorted({number for path in paths for number in path})
        renumbered: dict[int | None, int] = {old: new for new, old in enumerate(numbers)}
        chosen = (self.segments[number] for number in numbers)
        return numbers, [Segment(tokens, renumbered.get(parent)) for tokens, parent in chosen]


def grow_forest(samples: Sequence[PlannedSample]) -> Forest:
    forest = Forest([], [])
    path: list[tuple[int, int]] = []  # The last sample's segments, and where each ends.
    for sample, cuts in zip(samples, _cuts(samples), strict=True):
        path = [(number, stop) for number, stop in path if stop <= sample.shared]
        for start, stop in pairwise(sorted(cuts)):
            parent = path[-1][0] if path else None
            path.append((len(forest.segments), stop))
            forest.segments.append(Segment(sample.input_ids[start:stop], parent))
        forest.paths.append([number for number, _ in path])
    return forest


def _cuts(samples: Sequence[PlannedSample]) -> list[set[int]]:
    """The ends of each sample's own tokens, and where later samples branch off them."""
    cuts = [{sample.shared, len(sample.input_ids)} for sample in samples]
    owners: list[int] = []
    for number, sample in enumerate(samples):
        while owners and samples[owners[-1]].shared >= sample.shared:
            owners.pop()
        if owners:
            cuts[owners[-1]].add(sample.shared)
        owners.append(number)
    return cuts
