"""Judges a file by its content, and reads its rows."""

import bz2
import codecs
import gzip
import lzma
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from ...core.errors import DamageError, DraftcacheError
from ..rows import Data, Place, Rejection
from .read_arrow import count_rows, table_rows
from .read_csv import csv_rows
from .read_document import Members, document_rows, lists_of_rows, read_members
from .read_json import json_rows
from .reading import Indices, Reading, Rows
from .splits import has_csv_suffix

Entry = TypeVar("Entry")
Read = Callable[[int], bytes]

_TABLES = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    # Arrow's reader, unlike zstandard's, notices a stream that is cut short.
    b"\x28\xb5\x2f\xfd": lambda path: pa.input_stream(path, compression="zstd"),
    b"\x50\x2a\x4d\x18": lambda path: pa.input_stream(path, compression="zstd"),
}
_BINARY_SUFFIXES = (".parquet", ".arrow", ".gz", ".zst", ".zstd", ".bz2", ".xz")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True, kw_only=True)
class StoredFile(ABC):
    as_version1: bool = False
    """Count its rows as version 1 recipes do: all text is JSON, and no object holds rows."""
    split: str | None = None
    """Which list to take, if it is one object that holds several."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def path(self) -> Path:
        """Where it is on disk, after a download if need be."""

    @abstractmethod
    def stated_rows(self) -> int | None: ...

    def fetch(self) -> None:
        self.path()

    def count(self) -> int:
        if (stated := self.stated_rows()) is not None:
            return stated
        if _table_kind(path := self.path()):
            return table_row_count(path, self.name)
        return sum(1 for _ in self.read(Reading()))

    def read(self, reading: Reading, wanted: Indices | None = None) -> Rows:
        path, name = self.path(), self.name
        with _reading(name):
            if kind := _table_kind(path):
                for index, data in table_rows(path, kind, reading, wanted):
                    yield Place(name, index + 1), data
                return
            is_csv = has_csv_suffix(name) and not (self.as_version1 or looks_like_rows(path))
            with open_text(path) as read:
                rows = csv_rows(read, name) if is_csv else self._json_rows(read)
                yield from reading.filtered(_placed(rows, name, wanted), is_csv=is_csv)

    def lists_of_rows(self) -> list[str]:
        """Their names, if the file is one JSON object."""
        with _reading(self.name):
            if _table_kind(self.path()) or self.as_version1:
                return []
            with open_text(self.path()) as read:
                return list(lists_of_rows(self._members(list(islice(json_rows(read), 2)))))

    def _json_rows(self, read: Read) -> Iterator[tuple[int | None, Data]]:
        rows = json_rows(read, skips_comments=not self.as_version1)
        if self.as_version1:
            return rows
        opening = list(islice(rows, 2))
        if inside := document_rows(self._members(opening), self.name, self.split):
            return zip(repeat(None), inside, strict=False)
        return chain(opening, rows)

    def _members(self, opening: list[tuple[int, bytes | Rejection]]) -> Members:
        if len(opening) != 1:
            return {}
        with open_text(self.path()) as read:
            return read_members(read, self.name)


def _placed(rows: Iterator[tuple[int | None, Data]], name: str, wanted: Indices | None) -> Rows:
    indices = None if wanted is None else map(int, wanted)
    due = 0 if indices is None else next(indices, None)
    for index, (line, data) in enumerate(rows):
        if index == due:
            yield Place(name, index + 1, line), data
            due = index + 1 if indices is None else next(indices, None)
        if due is None:
            return


def table_row_count(path: Path, name: str) -> int:
    with _reading(name):
        return count_rows(path, _table_kind(path) or "parquet")


def text_lines(file: StoredFile) -> list[str] | None:
    """None unless it is a .txt file of plain text."""
    if not file.name.lower().endswith(".txt"):
        return None
    with _reading(file.name), open_text(file.path()) as read:
        text = b"".join(iter(lambda: read(2**20), b"")).decode()
    return None if text.lstrip().startswith(('{"', "[{", '["')) else text.split("\n")


def is_parquet(path: Path) -> bool:
    return _table_kind(path) == "parquet"


def looks_like_rows(path: Path) -> bool:
    try:
        if _table_kind(path):
            return True
        with _reading(str(path)), open_text(path) as read:
            return read(4096).lstrip().startswith((b"{", b"["))
    except DraftcacheError:
        return False


@contextmanager
def open_text(path: Path) -> Iterator[Read]:
    """Read a file as UTF-8, however it is compressed or encoded."""
    _refuse_stub(path, start := _head(path))
    opener = _by_prefix(_DECOMPRESSORS, start) or (lambda path: path.open("rb"))
    with closing(opener(path)) as file:
        head = file.read(4096)
        encoding = _wide_encoding(head)
        if not encoding:
            _refuse_other_kinds(path, head.removeprefix(codecs.BOM_UTF8))
        pending = [head.removeprefix(codecs.BOM_UTF8)]

        def read(size: int) -> bytes:
            return pending.pop() if pending else bytes(file.read(size))

        utf8 = _transcoded(read, encoding) if encoding else read
        has_old_mac_lines = b"\r" in head.rstrip(b"\r\0") and b"\n" not in head
        yield (lambda size: utf8(size).replace(b"\r", b"\n")) if has_old_mac_lines else utf8


def _refuse_stub(path: Path, head: bytes) -> None:
    """Too little is left to judge by content. Passing it over would move later rows' numbers."""
    is_cut = any(magic != head and magic.startswith(head) for magic in (*_TABLES, *_DECOMPRESSORS))
    if is_cut and path.suffix.lower() in _BINARY_SUFFIXES:
        raise EOFError("it ends within its first bytes" if head else "it is empty")


def _refuse_other_kinds(path: Path, head: bytes) -> None:
    """Read as JSON, their lines would count as broken rows and move the numbers of all others."""
    if head.startswith(b"version https://git-lfs"):
        raise DraftcacheError(
            f"{path} is a Git LFS pointer, and not the data itself.", "Run `git lfs pull` there."
        )
    if b"\0" in head[:64] or head.startswith(tuple(_TABLES)):
        raise DraftcacheError(
            f"{path} is not a kind of file that draftcache reads.",
            "Give parquet, Arrow, JSON, JSON Lines or CSV. The first two can't be compressed.",
        )


def _wide_encoding(head: bytes) -> str | None:
    """Without a byte order mark, the zeros beside the opening ASCII characters tell."""
    unmarked = {b"\1\0\1\0": "utf-16-le", b"\0\1\0\1": "utf-16-be"}
    return _by_prefix(_BYTE_ORDER_MARKS, head) or unmarked.get(bytes(map(bool, head[:4])))


def _transcoded(read: Read, encoding: str) -> Read:
    # A lone surrogate passes through, so that it costs its own row and no other.
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")

    def read_utf8(size: int) -> bytes:
        while True:
            data = read(size)
            if (text := decoder.decode(data, final=not data)) or not data:
                return text.encode(errors="surrogatepass")

    return read_utf8


def _table_kind(path: Path) -> str | None:
    return _by_prefix(_TABLES, _head(path))


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def _by_prefix(table: dict[bytes, Entry], head: bytes) -> Entry | None:
    return next((value for prefix, value in table.items() if head.startswith(prefix)), None)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise DraftcacheError(
            f"Could not read {name}: {error.strerror}.", "Check the path and its permissions."
        ) from error
    except (
        OSError,
        EOFError,
        UnicodeError,
        zlib.error,
        lzma.LZMAError,
        pa.ArrowException,
    ) as error:
        raise DamageError(
            f"{name} is damaged or cut short: {str(error).rstrip('.')}.",
            "Download or export it again.",
        ) from error
