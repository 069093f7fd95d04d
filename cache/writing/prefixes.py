"""Cuts a shard's samples into segments, so that a shared prefix appears once."""

from collections.abc import Sequence
from itertools import pairwise

from ..engines import Segment
from ..engines.forest import Forest
from .plan import PlannedSample


def grow_forest(samples: Sequence[PlannedSample]) -> tuple[Forest, list[list[int]]]:
    """The segments, depth first, and each sample's path through them."""
    segments: list[Segment] = []
    paths = []
    path: list[tuple[int, int]] = []  # The last sample's segments, and where each ends.
    for sample, cuts in zip(samples, _cuts(samples), strict=True):
        path = [(number, stop) for number, stop in path if stop <= sample.shared]
        for start, stop in pairwise(sorted(cuts)):
            parent = path[-1][0] if path else None
            path.append((len(segments), stop))
            segments.append(Segment(sample.input_ids[start:stop], parent))
        paths.append([number for number, _ in path])
    return Forest(segments), paths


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
