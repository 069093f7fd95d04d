"""Reads pieces of a file, always against their checksums."""

import os
from collections.abc import Iterator, Sequence

import msgspec

from ...core.records import checksum, damaged, must_exist
from ...core.scratch import Bytes, read_into
from ...core.store import Store
from ..buffers import buffer_of


class Span(msgspec.Struct, frozen=True, array_like=True):
    """Some bytes of a file."""

    offset: int
    size: int
    xxh3: str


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
