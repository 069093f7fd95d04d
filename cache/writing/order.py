"""Sorts samples by their tokens, which puts each beside the one that it shares most with.

The tokens wait in a temporary file: memory holds only a few numbers a sample.
"""

import heapq
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...core.console import Progress
from ...core.notes import recall, remember
from ...core.records import checksum, fingerprint
from ...prep.prepared.format import TOKENS_WORTH_A_NOTE, Prepared
from ..format.counts import TokenCounts, Tokens
from ..format.order import SortKey, sort_key
from .spill import Batch, Spill

_RULES = 1
"""Raise it with any change to the order or to its bytes, so that stored ones are passed over."""
_TOKENS_PER_RUN = 1 << 20
"""Sorted in memory at one time."""


def order_name(prepared: Prepared, longest_shared: int | None) -> str:
    """A fingerprint of all that the order depends on."""
    return fingerprint([_RULES, prepared.fingerprint, longest_shared])


@dataclass(frozen=True)
class Order:
    """All that planning learns from the data."""

    rows: NDArray[np.int32]
    lengths: NDArray[np.int32]
    shared: NDArray[np.int32]
    """How many of its first tokens each sample has in common with the one before it."""
    counts: TokenCounts
    name_bytes: int
    """What the samples' ids and conversations take in a cache."""

    @classmethod
    def of(cls, prepared: Prepared, longest_shared: int | None, spill: Spill) -> Self:
        """Leaves every sample in `spill`."""
        runs = _Runs(spill, longest_shared)
        with Progress("Reading", prepared.samples, "samples") as progress:
            counts = TokenCounts.of(runs.read(prepared, progress))
        with Progress("Planning", prepared.samples, "samples") as progress:
            rows, lengths, shared = runs.merge(progress)
        return cls(rows, lengths, shared, counts, runs.name_bytes)

    @classmethod
    def recalled(cls, name: str) -> Self | None:
        digest, data = recall("plans", ["order", name], tuple[str, bytes]) or (None, b"")
        return cls.from_bytes(data) if checksum(data) == digest else None

    def remember(self, name: str) -> None:
        if self.lengths.sum(dtype=np.int64) >= TOKENS_WORTH_A_NOTE:
            data = self.to_bytes()
            remember("plans", ["order", name], (checksum(data), data))

    @classmethod
    def from_bytes(cls, data: bytes | memoryview) -> Self:
        *columns, counts, name_bytes = msgspec.msgpack.decode(data)
        rows, lengths, shared = (np.frombuffer(column, "<i4") for column in columns)
        table = np.frombuffer(counts, "<i8").reshape(2, -1)
        return cls(rows, lengths, shared, TokenCounts(table), name_bytes)

    def to_bytes(self) -> bytes:
        arrays = self.rows, self.lengths, self.shared, self.counts.table.ravel()
        return msgspec.msgpack.encode([*(each.data for each in arrays), self.name_bytes])


class _Runs:
    """A merge sort."""

    def __init__(self, spill: Spill, longest_shared: int | None) -> None:
        self._spill, self._longest_shared = spill, longest_shared
        self._runs: list[array[int]] = []
        self.name_bytes = 0

    def read(self, prepared: Prepared, progress: Progress) -> Iterator[Tokens]:
        run: list[tuple[SortKey, int]] = []
        tokens = 0
        for rows, input_ids, loss_mask in map(Batch.of, prepared.batches()):
            for number, row in enumerate(rows, len(self._spill)):
                run.append((sort_key(row.input_ids, self._longest_shared), number))
                self.name_bytes += 2 * len(row.id) + len(row.conversation)
            self._spill.extend(rows)
            tokens += len(input_ids) + 32 * len(rows)  # A short sample costs more than its tokens.
            if tokens >= _TOKENS_PER_RUN:
                self._runs.append(array("i", (number for _, number in sorted(run))))
                run, tokens = [], 0
            progress.advance(len(rows))
            yield input_ids, loss_mask
        self._runs.append(array("i", (number for _, number in sorted(run))))

    def merge(self, progress: Progress) -> list[NDArray[np.int32]]:
        rows, lengths, shared = array("i"), array("i"), array("i")
        before = b""
        for (alone, input_ids), row in progress.track(heapq.merge(*map(self._keys, self._runs))):
            rows.append(row)
            lengths.append(len(input_ids) // 4)
            shared.append(0 if alone else common_tokens(before, input_ids))
            before = input_ids
        return [np.frombuffer(column, np.int32) for column in (rows, lengths, shared)]

    def _keys(self, run: "array[int]") -> Iterator[tuple[SortKey, int]]:
        return ((sort_key(self._spill[row].input_ids, self._longest_shared), row) for row in run)


def common_tokens(one: bytes, other: bytes) -> int:
    count = min(len(one), len(other)) // 4
    if count == 0:
        return 0
    differs = np.frombuffer(one, "<i4", count) != np.frombuffer(other, "<i4", count)
    first = int(differs.argmax())
    return first if differs[first] else count
