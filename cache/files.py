"""Reading stored bytes, always against their checksums."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from ..core.errors import DamageError
from ..core.store import Store
from .buffers import buffer_of

Bytes = NDArray[np.uint8]

REBUILD = (
    "Run `draftcache verify` on the cache, then the command that made it: "
    "that rebuilds only what is damaged."
)
_BYTES_A_READ = 16 << 20


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


class Span(msgspec.Struct, frozen=True, array_like=True):
    """Some bytes of a file."""

    offset: int
    size: int
    xxh3: str


class CheckedFile(msgspec.Struct, frozen=True):
    name: str
    size: int
    xxh3: str

    def read(self, store: Store) -> bytes:
        with must_exist(store, self.name):
            data = store.read(self.name)
        self._expect(store, len(data), checksum(data))
        return data

    def check_size(self, store: Store) -> None:
        with must_exist(store, self.name):
            self._expect(store, store.size(self.name), self.xxh3)

    def check(self, store: Store) -> None:
        """Read the whole file, a piece at a time."""
        self.check_size(store)
        digest = xxhash.xxh3_64()
        with must_exist(store, self.name):
            for start in range(0, self.size, _BYTES_A_READ):
                digest.update(store.read(self.name, start, min(start + _BYTES_A_READ, self.size)))
        self._expect(store, self.size, digest.hexdigest())

    def _expect(self, store: Store, size: int, xxh3: str) -> None:
        if size != self.size:
            raise damaged(store, self.name, f"it holds {size:,} bytes, not {self.size:,}")
        if xxh3 != self.xxh3:
            raise damaged(store, self.name, "its checksum does not match")


def write_checked(store: Store, name: str, data: bytes) -> CheckedFile:
    store.write(name, data)
    return CheckedFile(name, len(data), checksum(data))


def read_spans(store: Store, name: str, spans: Sequence[Span], into: Bytes | None = None) -> Bytes:
    """The spans' bytes, one after another, in a buffer that the caller may keep and change."""
    data = buffer_of(sum(span.size for span in spans)) if into is None else into
    with must_exist(store, name):
        complete = _fill(store, name, _runs(spans, data.data))
    if not complete:
        raise damaged(store, name, "it is cut short")
    start, view = 0, data.data
    for span in spans:
        if checksum(view[start : start + span.size]) != span.xxh3:
            raise damaged(store, name, f"the checksum of the bytes at {span.offset:,} is wrong")
        start += span.size
    return data


def damaged(store: Store, name: str, why: str) -> DamageError:
    return DamageError(f"{store.describe(name)} is damaged: {why}.", REBUILD)


@contextmanager
def must_exist(store: Store, name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DamageError(f"{store.describe(name)} is missing.", REBUILD) from None


def _runs(spans: Sequence[Span], buffer: memoryview) -> Iterator[tuple[int, memoryview]]:
    """One read for each run of spans that touch: its offset, and its place in the buffer."""
    offset = size = 0
    for span in spans:
        if span.offset != offset + size:
            if size:
                yield offset, buffer[:size]
            offset, size, buffer = span.offset, 0, buffer[size:]
        size += span.size
    if size:
        yield offset, buffer


def _fill(store: Store, name: str, runs: Iterator[tuple[int, memoryview]]) -> bool:
    """False if the file ends too soon."""
    if store.folder is None:
        for offset, buffer in runs:
            data = store.read(name, offset, offset + len(buffer))
            if len(data) != len(buffer):
                return False
            buffer[:] = data
        return True
    # No handle outlives the call, so that threads, forks and many shards need no care.
    handle = os.open(f"{store.folder}/{name}", os.O_RDONLY)
    try:
        return all(read_into(handle, offset, buffer) for offset, buffer in runs)
    finally:
        os.close(handle)


def read_into(handle: int, offset: int, buffer: memoryview) -> bool:
    while buffer:  # One call reads 2 GiB at most.
        count = os.preadv(handle, [buffer], offset)
        if count == 0:
            return False
        offset, buffer = offset + count, buffer[count:]
    return True
