"""The shape of a shard: segments that continue one another."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from .interface import Segment

Ids = NDArray[np.int64]


class Forest:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.starts: list[int] = []
        """The position of each segment's first token within its samples."""
        for segment in segments:
            self.starts.append(0 if segment.parent is None else self.end(segment.parent))
        parents = {segment.parent for segment in segments}
        self.leaves = [index for index in range(len(segments)) if index not in parents]

    def length(self, index: int) -> int:
        return len(self.segments[index].tokens)

    def end(self, index: int) -> int:
        return self.starts[index] + self.length(index)

    def path(self, leaf: int) -> list[int]:
        """The segments from a root down to `leaf`."""
        path = [leaf]
        while (parent := self.segments[path[-1]].parent) is not None:
            path.append(parent)
        return path[::-1]

    def depth_first(self, leaves: Iterable[int]) -> list[int]:
        """Every segment on the way to these leaves, each followed by all its descendants."""
        paths = sorted(map(self.path, leaves))
        return list(dict.fromkeys(index for path in paths for index in path))

    def part(self, paths: Iterable[list[int]]) -> tuple[list[int], list[Segment]]:
        """The segments on some paths: their numbers here, and the forest that they make."""
        numbers = sorted({number for path in paths for number in path})
        renumbered: dict[int | None, int] = {old: new for new, old in enumerate(numbers)}
        chosen = (self.segments[number] for number in numbers)
        return numbers, [Segment(tokens, renumbered.get(parent)) for tokens, parent in chosen]

    def tokens(self, indices: Iterable[int]) -> Ids:
        return np.concatenate([self.segments[index].tokens for index in indices], dtype=np.int64)

    def positions(self, indices: Iterable[int]) -> Ids:
        return np.concatenate([np.arange(self.starts[each], self.end(each)) for each in indices])
