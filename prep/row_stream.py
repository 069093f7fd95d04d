"""The stream of rows that `select`, `prepare`, `regenerate` and `eval` all start from."""

import os
import sqlite3
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from ..core.console import warn
from ..core.errors import UsageError
from ..core.scratch import temporary_file_error
from ..core.store import Location
from .options import SelectOptions
from .parsing import Parsed, Parser
from .rows import Place, RawRow, Rejection, Tally
from .sources import Source, open_source
from .sources.local import LocalFile, LocalSource
from .sources.mapping import Numbers, read_mapping
from .sources.numbering import NumberedRows, shuffled

Sources = Location | Sequence[Location]


class RowStream:
    def __init__(self, sources: Sequence[Source], options: SelectOptions) -> None:
        self.sources, self.options = sources, options
        self.parser = Parser(options.messages_field, options.roles)
        self.mapping = read_mapping(options.mapping) if options.mapping else None
        self._numbered = NumberedRows([file for source in sources for file in source.files])

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides the rows, for a manifest. It holds no paths, so inputs may move."""
        settings = {name: getattr(self.options, name) for name in SelectOptions.__struct_fields__}
        del settings["split"], settings["revision"]  # The sources' identities cover these.
        del settings["strict"]  # It decides whether there is an output, never what it holds.
        settings["mapping"] = self.mapping and self.mapping.sha256
        sources = {f"source_{n}": source.identity() for n, source in enumerate(self.sources, 1)}
        identity: dict[str, Any] = msgspec.to_builtins(sources | settings)
        return identity

    @cached_property
    def total(self) -> int | None:
        """The number of rows to be read, if it is known before reading them."""
        if self._order is None:
            return self._numbered.stated_count(self.options.limit)
        return len(self._order)

    @property
    def names(self) -> list[str]:
        return [source.name for source in self.sources]

    @property
    def local_files(self) -> list[Path]:
        """The user's own files among the inputs, which no output may replace."""
        files = (file for source in self.sources for file in source.files)
        paths = [file.location for file in files if isinstance(file, LocalFile)]
        return [*paths, self.mapping.path] if self.mapping else paths

    def refuse_as_source(self, output: Path) -> None:
        """A later run would read this file too, and so find its sources changed."""
        for source in self.sources:
            if isinstance(source, LocalSource) and source.would_read(output):
                raise UsageError(
                    f"{output} would become part of the source {source.name}.",
                    "Choose an --out outside it.",
                )

    def rows(self) -> Iterator[RawRow]:
        if self._order is None:
            return self._numbered.in_turn(self.options.limit, self.parser.columns)
        return self._numbered.in_order(self._order, self.parser.columns)

    def parsed(self) -> Iterator[Parsed | Rejection]:
        """Each row as a conversation with a distinct id, or as the reason why it is none."""
        deduplicator = Deduplicator(dedupe=self.options.dedupe)
        for row in map(self.parser, self.rows()):
            if isinstance(row, Rejection):
                yield row
            elif row.conversation is None:
                detail = "The row holds token ids and no messages. Only `prepare` takes such rows."
                yield Rejection("already tokenised", detail, row.place)
            else:
                repeat = self.options.dedupe and deduplicator.repeat(row.place, row.digest)
                yield repeat or row.with_id(deduplicator.id_for(row.id))

    def conversations(self, tally: Tally) -> Iterator[Parsed]:
        """The rows that pass, while `tally` counts them all."""
        for row in self.parsed():
            if isinstance(row, Rejection):
                tally.reject(row)
            else:
                tally.keep(row.repairs)
                yield row

    @cached_property
    def _order(self) -> Numbers | None:
        """The rows' numbers; None if they come in the sources' own order."""
        seed, limit = self.options.seed, self.options.limit
        if self.mapping is None:
            return None if seed is None else shuffled(self._numbered.count(), seed)[:limit].copy()
        numbers = self.mapping.numbers
        self.mapping.check_range(self._numbered.count(enough=int(numbers.max()) + 1))
        return (numbers if seed is None else numbers[shuffled(len(numbers), seed)])[:limit]


def as_names(sources: Sources) -> list[str]:
    several = [sources] if isinstance(sources, str | os.PathLike) else sources
    return [os.fspath(source) for source in several]


def open_rows(sources: Sources, options: SelectOptions | None = None) -> RowStream:
    options = options or SelectOptions()
    if not (names := as_names(sources)):
        raise UsageError("No source was given.", "Name a file, a folder or a hub data set.")
    opened = [open_source(name, options.split, options.revision) for name in names]
    if options.revision and all(isinstance(source, LocalSource) for source in opened):
        warn("--revision has no effect: no source is on the hub.")
    if options.split and not any(source.split for source in opened):
        warn("--split has no effect: no source has splits.")
    return RowStream(opened, options)


class Deduplicator:
    """Finds repeated conversations and ids. Call it in row order, from one process."""

    def __init__(self, *, dedupe: bool = False) -> None:
        self._ids = _DiskCounter()
        self._digests = _DiskCounter() if dedupe else None

    def repeat(self, place: Place, digest: str) -> Rejection | None:
        """A rejection, if repeats are dropped and this conversation came before."""
        if self._digests and self._digests.add(digest) > 1:
            return Rejection("duplicate", "An earlier row holds the same conversation.", place)
        return None

    def id_for(self, wanted: str) -> str:
        """`wanted` the first time, and then `wanted~2`, `wanted~3` and so on."""
        while (count := self._ids.add(wanted)) > 1:
            wanted = f"{wanted}~{count}"
        return wanted


class _DiskCounter:
    """How often each text has come. It overflows to a temporary file, so memory stays flat."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("PRAGMA journal_mode = OFF")
        self._db.execute("CREATE TABLE seen (key BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID")
        weakref.finalize(self, self._db.close)

    def add(self, text: str) -> int:
        key = (xxhash.xxh3_128_digest(text.encode()),)
        try:
            if self._db.execute("INSERT OR IGNORE INTO seen VALUES (?, 1)", key).rowcount:
                return 1
            self._db.execute("UPDATE seen SET count = count + 1 WHERE key = ?", key)
            return int(self._db.execute("SELECT count FROM seen WHERE key = ?", key).fetchone()[0])
        except sqlite3.OperationalError as error:
            raise temporary_file_error(error) from error
