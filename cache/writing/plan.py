"""Decides which samples go in which shard, from the data alone.

Samples are sorted by their tokens, which puts each beside the one that it shares most with, and
the sorted list is cut into shards. The tokens wait in a temporary file: memory holds only a few
numbers a sample.
"""

import heapq
from array import array
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from ...core.console import Progress
from ...core.scratch import ScratchFile
from ...prep.prepared.format import Prepared
from ..sizes import Totals

_TOKENS_PER_RUN = 1 << 20
"""Sorted in memory at one time."""
_MOST_SAVING = 64
"""A sample counts for at least 1/64 of its tokens, so that repeats can't swell a shard forever."""


class PlannedSample(NamedTuple):
    row: int
    id: str
    conversation: str
    input_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    shared: int
    """How many of its first tokens it takes from the sample before it in the shard."""


def stored_tokens(samples: Iterable[PlannedSample]) -> int:
    return sum(len(sample.input_ids) - sample.shared for sample in samples)


class _Row(msgspec.Struct, array_like=True, gc=False):
    id: str
    conversation: str
    input_ids: bytes
    loss_mask: bytes


class Plan:
    def __init__(
        self, prepared: Prepared, shard_tokens: int, longest_shared: int | None = None
    ) -> None:
        """A sample of more than `longest_shared` tokens shares nothing."""
        self._longest_shared = longest_shared or 1 << 31
        self._file = ScratchFile()
        self._offsets = array("q", [0])
        self._text_bytes = 0
        self.highest_token = 0
        with Progress("Reading", prepared.samples, "samples") as progress:
            runs = list(self._sorted_runs(prepared, progress))
        with Progress("Planning", prepared.samples, "samples") as progress:
            self._rows, self._lengths, self._shared = self._merge(runs, progress)
        self._starts = _shard_starts(self._lengths, self._shared, shard_tokens)
        self._shared[self._starts[:-1]] = 0
        self.shards = len(self._starts) - 1
        layout = (self._rows, self._shared, self._starts)
        self.fingerprint = xxhash.xxh3_64_hexdigest(np.concatenate(layout).astype("<i4").data)

    def samples(self, shard: int) -> list[PlannedSample]:
        return [self._sample(place) for place in range(*self._starts[shard : shard + 2])]

    def first_tokens(self) -> NDArray[np.int32]:
        """Those of the prepared data's first sample."""
        return np.frombuffer(self._read(0).input_ids, "<i4").copy()

    def totals(self, shards: list[int] | None = None) -> Totals:
        """What these shards will hold, or all of them."""
        chosen = slice(None) if shards is None else shards

        def total(values: NDArray[Any]) -> int:
            return int(np.add.reduceat(values, self._starts[:-1], dtype=np.int64)[chosen].sum())

        counts = np.diff(self._starts)[chosen]
        tokens = total(self._lengths)
        return Totals(
            shards=len(counts),
            samples=int(counts.sum()),
            tokens=tokens,
            stored_tokens=tokens - total(self._shared),
            text_bytes=self._text_bytes * tokens // int(self._lengths.sum(dtype=np.int64)),
        )

    def _sorted_runs(self, prepared: Prepared, progress: Progress) -> Iterator["array[int]"]:
        run: list[tuple[bool, bytes, int]] = []
        tokens = 0
        for batch in prepared.batches():
            for row in self._spill(batch):
                run.append(self._sort_key(*row))
                tokens += len(row[1]) // 4 + 32  # A short sample costs more than its tokens.
            progress.advance(len(batch))
            if tokens >= _TOKENS_PER_RUN:
                yield array("i", (row for *_, row in sorted(run)))
                run, tokens = [], 0
        yield array("i", (row for *_, row in sorted(run)))

    def _spill(self, batch: pa.RecordBatch) -> Iterator[tuple[int, bytes]]:
        """Move a batch to the file, and give each sample's row and tokens."""
        ids = np.asarray(batch["input_ids"].flatten(), "<i4")
        mask = np.asarray(batch["loss_mask"].flatten(), np.bool_)
        stops = np.cumsum(batch["input_ids"].value_lengths()).tolist()
        names = zip(batch["id"].to_pylist(), batch["conversation"].to_pylist(), strict=True)
        encoded = []
        for (name, conversation), (start, stop) in zip(names, pairwise([0, *stops]), strict=True):
            row = _Row(name, conversation, ids[start:stop].tobytes(), mask[start:stop].tobytes())
            yield len(self._offsets) - 1, row.input_ids
            encoded.append(msgspec.msgpack.encode(row))
            self._offsets.append(self._offsets[-1] + len(encoded[-1]))
            self._text_bytes += 2 * len(name) + len(conversation)
        self._file.append(b"".join(encoded))
        self._text_bytes += 2 * len(ids) + sum(int((ids >= 10**n).sum()) for n in range(1, 7))
        self.highest_token = int(ids.max(initial=self.highest_token))

    def _merge(self, runs: list["array[int]"], progress: Progress) -> list[NDArray[np.int32]]:
        """In sorted order: each sample's row, its length, and what it shares with the last."""
        keys = [(self._sort_key(row, self._read(row).input_ids) for row in run) for run in runs]
        rows, lengths, shared = array("i"), array("i"), array("i")
        before = b""
        for alone, input_ids, row in progress.track(heapq.merge(*keys)):
            rows.append(row)
            lengths.append(len(input_ids) // 4)
            shared.append(0 if alone else _common_tokens(before, input_ids))
            before = input_ids
        return [np.frombuffer(column, np.int32) for column in (rows, lengths, shared)]

    def _sort_key(self, row: int, input_ids: bytes) -> tuple[bool, bytes, int]:
        return len(input_ids) // 4 > self._longest_shared, input_ids, row

    def _read(self, row: int) -> _Row:
        start, stop = self._offsets[row : row + 2]
        return msgspec.msgpack.decode(self._file.read(start, stop - start).data, type=_Row)

    def _sample(self, place: int) -> PlannedSample:
        number = int(self._rows[place])
        row = self._read(number)
        input_ids = np.frombuffer(row.input_ids, "<i4").copy()
        loss_mask = np.frombuffer(row.loss_mask, np.bool_)
        shared = int(self._shared[place])
        return PlannedSample(number, row.id, row.conversation, input_ids, loss_mask, shared)


def _common_tokens(one: bytes, other: bytes) -> int:
    count = min(len(one), len(other)) // 4
    if count == 0:
        return 0
    differs = np.frombuffer(one, "<i4", count) != np.frombuffer(other, "<i4", count)
    first = int(differs.argmax())
    return first if differs[first] else count


def _shard_starts(
    lengths: NDArray[np.int32], shared: NDArray[np.int32], shard_tokens: int
) -> list[int]:
    """Where each shard starts, and where the last one ends."""
    filled = np.cumsum(np.maximum(lengths - shared, lengths // _MOST_SAVING + 1), dtype=np.int64)
    starts = [0]
    while (start := starts[-1]) < len(lengths):
        full = int(filled[start]) - int(lengths[start]) + shard_tokens  # The first shares nothing.
        limits = np.searchsorted(filled, [full - shard_tokens // 4, full], side="right")
        earliest, latest = np.maximum(limits, start + 1).tolist()
        if latest < len(lengths):
            # Of the cuts in the shard's last quarter, take the last that repeats least.
            latest -= int(shared[earliest : latest + 1][::-1].argmin())
        starts.append(latest)
    return starts
