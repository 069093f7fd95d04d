"""Looks for many long patterns at once, at only every eighth byte of a text.

Each pattern is indexed by the pieces that start at eight neighbouring bytes, so wherever it lies,
one of them starts at a multiple of eight. An Aho-Corasick automaton, which steps through every
byte, costs as much as all the rest of `select`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

_STRIDE, _PIECE = 8, 12
SHORTEST_PATTERN = _PIECE + _STRIDE - 1

_FACTORS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], np.uint64)
_SPARE_BITS = 4  # So one slot in 16 to 32 is taken.


class Patterns:
    def __init__(self, patterns: Iterable[bytes]) -> None:
        """None may be shorter than `SHORTEST_PATTERN`."""
        self._by_piece: dict[bytes, list[tuple[bytes, int]]] = defaultdict(list)
        for pattern in patterns:
            start = self._unshared_start(pattern)
            for at in range(start, start + _STRIDE):
                self._by_piece[pattern[at : at + _PIECE]].append((pattern, at))
        bits = len(self._by_piece).bit_length() + _SPARE_BITS
        self._shift, self._is_taken = np.uint64(64 - bits), np.zeros(2**bits, bool)
        self._is_taken[self._slots(b"".join(self._by_piece), _PIECE)] = True

    def ends_in(self, text: bytes) -> Iterator[int]:
        """Where each occurrence of a pattern ends."""
        for index in self._is_taken[self._slots(text, _STRIDE)].nonzero()[0].tolist():
            at = index * _STRIDE
            for pattern, offset in self._by_piece.get(text[at : at + _PIECE], ()):
                if at >= offset and text.startswith(pattern, at - offset):
                    yield at - offset + len(pattern)

    def _slots(self, text: bytes, stride: int) -> NDArray[np.int64]:
        """A hash of each piece, from its first eight bytes and its last eight."""
        count = max((len(text) - _PIECE) // stride + 1, 0)
        if not count:
            return np.empty(0, np.int64)
        words: NDArray[np.uint64] = np.ndarray((count, 2), "<u8", text, 0, (stride, _PIECE - 8))
        slots: NDArray[np.int64] = (words.dot(_FACTORS) >> self._shift).view(np.int64)
        return slots

    def _unshared_start(self, pattern: bytes) -> int:
        """A benchmark's prompts share their instructions, which would make long lists to check."""
        last = len(pattern) - SHORTEST_PATTERN
        for start in (*range(last // 2, last, _STRIDE), *range(last // 2, 0, -_STRIDE), last):
            if pattern[start : start + _PIECE] not in self._by_piece:
                return start
        return 0
