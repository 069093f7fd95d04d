"""Writes masked rows as parquet parts, and picks up after the parts of an interrupted run."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import DraftcacheError
from ...core.records import CheckedFile, Record
from ...core.store import Store
from ..row_stream import Deduplicator
from ..rows import Rejection, Tally
from .format import COMMITS, SCHEMA, Part, PreparedCounts, part_name, table_digest
from .masking import MaskedRow, Outcome

# A part ends at whichever comes first, so parts depend on the data alone.
ROWS_PER_PART = 4096
TOKENS_PER_PART = 4_000_000
_SAMPLES_PER_ROW_GROUP = 1024
_TOTALS = ("samples", "tokens", "supervised_tokens", "cut_samples", "cut_tokens")


class _Commit(Record, frozen=True, kw_only=True):
    """TemplateMessage after a part, and deleted when the manifest takes over."""

    KIND: ClassVar[str] = "prepared-commit"

    part: Part | None
    outcomes: bytes
    """What became of each source row, as MessagePack. A rerun counts these again."""


class PreparedWriter:
    def __init__(self, store: Store, tally: Tally, *, dedupe: bool) -> None:
        self.parts: list[Part] = []
        self._store, self._tally, self._deduplicator = store, tally, Deduplicator(dedupe=dedupe)
        self._commits = 0
        self._totals: Counter[str] = Counter()
        self._pending = _Pending()

    def resume(self) -> int:
        """Take over the sound parts of an earlier run, and return the number of rows they cover."""
        for commit, outcomes in self._sound_commits():
            for outcome in outcomes:
                self._count(outcome)
            self._adopt(commit)
        return self._tally.read

    def add(self, row: MaskedRow) -> None:
        self._pending.add(row, self._count(row.outcome))
        if self._pending.is_full():
            self.commit()

    def commit(self) -> None:
        pending, self._pending = self._pending, _Pending()
        if not pending.outcomes:
            return
        part = None
        if pending.ids:
            table, before = pending.table(), sum(each.samples for each in self.parts)
            file = CheckedFile.write(self._store, part_name(len(self.parts)), _parquet(table))
            part = Part(file, len(table), table_digest(table, before))
        commit = _Commit(part=part, outcomes=msgspec.msgpack.encode(pending.outcomes))
        self._store.write(_commit_name(self._commits), commit.to_bytes())
        self._adopt(commit)

    def counts(self) -> PreparedCounts:
        totals: dict[str, Any] = {name: self._totals[name] for name in _TOTALS}
        return PreparedCounts(**msgspec.structs.asdict(self._tally.counts()), **totals)

    def _adopt(self, commit: _Commit) -> None:
        self._commits += 1
        if commit.part:
            self.parts.append(commit.part)

    def _count(self, outcome: Outcome) -> list[str]:
        """Account for a row, and return the ids of its samples: none if it is rejected."""
        if isinstance(outcome, Rejection):
            self._tally.reject(outcome)
            return []
        if repeat := self._deduplicator.repeat(outcome.place, outcome.digest):
            self._tally.reject(repeat)
            return []
        self._tally.keep(outcome.repairs)
        samples = len(outcome.lengths)
        self._totals["samples"] += samples
        self._totals["tokens"] += sum(outcome.lengths)
        self._totals["supervised_tokens"] += outcome.supervised_tokens
        self._totals["cut_samples"] += outcome.cut_samples
        self._totals["cut_tokens"] += outcome.cut_tokens
        row_id = self._deduplicator.id_for(outcome.id)
        if samples == 1:
            return [row_id]
        return [self._deduplicator.id_for(f"{row_id}#{number + 1}") for number in range(samples)]

    def _sound_commits(self) -> Iterator[tuple[_Commit, list[Outcome]]]:
        for name in map(_commit_name, itertools.count()):
            try:
                commit = _Commit.from_bytes(self._store.read(name), name)
                outcomes = msgspec.msgpack.decode(commit.outcomes, type=list[Outcome])
            except (FileNotFoundError, DraftcacheError, msgspec.ValidationError):
                return
            if commit.part and commit.part.file.damage(self._store):
                return
            yield commit, outcomes


def delete_commits(store: Store) -> None:
    for name in store.glob(COMMITS):
        store.delete(name)
    if store.folder:
        with suppress(OSError):
            (store.folder / COMMITS).parent.rmdir()


def _commit_name(number: int) -> str:
    return f"commits/{number:05}.json"


class _Pending:
    """The rows of the part to come."""

    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []
        self.ids: list[str] = []
        self._conversations: list[str] = []
        self._lengths: list[int] = []
        self._input_ids, self._loss_mask = bytearray(), bytearray()

    def add(self, row: MaskedRow, ids: list[str]) -> None:
        self.outcomes.append(row.outcome)
        if ids and not isinstance(row.outcome, Rejection):
            self.ids += ids
            self._conversations += [row.conversation or row.outcome.digest] * len(ids)
            self._lengths += row.outcome.lengths
            self._input_ids += row.input_ids
            self._loss_mask += row.loss_mask

    def is_full(self) -> bool:
        return len(self.outcomes) >= ROWS_PER_PART or len(self._loss_mask) >= TOKENS_PER_PART

    def table(self) -> pa.Table:
        offsets = np.cumsum([0, *self._lengths], dtype=np.int32)
        input_ids = pa.ListArray.from_arrays(offsets, np.frombuffer(self._input_ids, np.int32))
        loss_mask = pa.ListArray.from_arrays(offsets, np.frombuffer(self._loss_mask, np.int8))
        return pa.table([self.ids, self._conversations, input_ids, loss_mask], schema=SCHEMA)


def _parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, _SAMPLES_PER_ROW_GROUP, compression="zstd", write_statistics=False)
    return bytes(sink.getvalue().to_pybytes())
