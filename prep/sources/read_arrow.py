"""Rows of parquet and Arrow files, as JSON values."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...core.parallel import ordered_map
from ..rows import MAX_ROW_BYTES, TOO_LARGE, Data, Rejection
from .reading import Columns, Indices, Reading

Batches = Iterator[tuple[int, pa.RecordBatch]]  # Each with the index of its first row.
Pick = tuple[Indices, pa.RecordBatch]  # Some rows, with their indices.

_BATCH_BYTES = 2**21
_READERS = 4
_BYTES_PER_READER = 2**23


def count_rows(path: Path, kind: str) -> int:
    if kind == "parquet":
        return int(pq.read_metadata(path).num_rows)
    return sum(map(len, _arrow_batches(path)))


def table_rows(
    path: Path, kind: str, reading: Reading, wanted: Indices | None
) -> Iterator[tuple[int, Data]]:
    """Each row with its index; or just those at the sorted indices `wanted`."""
    if kind == "parquet":
        return _part_rows(_row_groups(path, reading.all_columns, wanted), reading, wanted)
    return batch_rows(_arrow_batches(path), reading, wanted)


def batch_rows(
    batches: Iterable[pa.RecordBatch], reading: Reading, wanted: Indices | None
) -> Iterator[tuple[int, Data]]:
    return _part_rows(iter([_in_slices(batches, reading.all_columns)]), reading, wanted)


def _part_rows(
    parts: Iterator[Batches], reading: Reading, wanted: Indices | None
) -> Iterator[tuple[int, Data]]:
    if wanted is None:
        for start, batch in chain.from_iterable(parts):
            yield from enumerate(_passing(batch, reading), start)
    else:
        for indices, batch in _read_ahead(_picked(part, wanted) for part in parts):
            yield from zip(indices.tolist(), _passing(batch, reading), strict=True)


def _passing(batch: pa.RecordBatch, reading: Reading) -> list[Data]:
    """Only the rows that pass the filter become Python's objects, which is most of the cost."""
    if (where := reading.where) is None:
        return _rows(batch)
    names = batch.schema.names
    verdicts = where.of_table(batch) or where.of_rows(_rows(batch.select(where.columns(names))))
    passed = np.array([at for at, verdict in enumerate(verdicts) if verdict is None], np.int64)
    rows = iter(_rows(_take(batch.select(reading.columns(names)), passed)) if len(passed) else ())
    return [verdict or next(rows) for verdict in verdicts]


def _picked(batches: Batches, wanted: Indices) -> Iterator[Pick]:
    for start, batch in batches:
        if len(indices := _between(wanted, start, start + len(batch))):
            yield indices, _take(batch, indices - start)


def _read_ahead(parts: Iterator[Iterator[Pick]]) -> Iterator[Pick]:
    """Picking rows is mostly decompression, which other threads can do in the meantime."""
    for picks, rest in ordered_map(_some_of, parts, _READERS):
        yield from picks
        for more, unfinished in ordered_map(_some_of, repeat(rest), 1) if rest else ():
            yield from more
            if not unfinished:
                break


def _some_of(part: Iterator[Pick]) -> tuple[list[Pick], Iterator[Pick] | None]:
    """As much as one reader may hold, and the rest unless the part has ended."""
    picks, size = [], 0
    for indices, batch in part:
        picks.append((indices, batch))
        size += batch.get_total_buffer_size()
        if size >= _BYTES_PER_READER:
            return picks, part
    return picks, None


def _between(indices: Indices, start: int, stop: int) -> Indices:
    return indices[indices.searchsorted(start) : indices.searchsorted(stop)]


def _take(batch: pa.RecordBatch, indices: Indices) -> pa.RecordBatch:
    # pa.array() would import pandas, which takes longer than many a selection.
    array = pa.Array.from_buffers(pa.int64(), len(indices), [None, pa.py_buffer(indices)])
    try:
        return batch.take(array)
    except pa.ArrowNotImplementedError:  # For string views, which polars writes.
        return pa.concat_batches([batch.slice(index, 1) for index in indices.tolist()])


def _row_groups(path: Path, columns: Columns, wanted: Indices | None) -> Iterator[Batches]:
    with pq.ParquetFile(path) as file:
        names, footer, stop = columns(file.schema_arrow.names), file.metadata, 0
    for number in range(footer.num_row_groups):
        start, stop = stop, stop + footer.row_group(number).num_rows
        if wanted is None or len(_between(wanted, start, stop)):
            yield _row_group(path, footer, number, names, start)


def _row_group(
    path: Path, footer: pq.FileMetaData, number: int, names: list[str], start: int
) -> Batches:
    group = footer.row_group(number)
    size = min(max(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), 1024)
    # Buffered reads keep memory flat even where the whole file is one row group.
    with pq.ParquetFile(path, metadata=footer, buffer_size=2**20, pre_buffer=False) as file:
        for batch in file.iter_batches(size, [number], names, use_threads=False):
            yield start, batch
            start += len(batch)


def _in_slices(batches: Iterable[pa.RecordBatch], columns: Columns) -> Batches:
    start = 0
    for batch in batches:
        for offset in range(0, len(batch), 1024):
            yield start + offset, batch.slice(offset, 1024).select(columns(batch.schema.names))
        start += len(batch)


def _arrow_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        has_footer = file.read(6) == b"ARROW1"
        file.seek(0)
        if has_footer:
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(file)


def _rows(batch: pa.RecordBatch) -> list[Data]:
    try:
        rows: list[Data] = batch.to_pylist()
        if not all(map(_is_all_text, batch.columns)):
            rows = [_plain(row) for row in rows]
    except (ValueError, OverflowError, TypeError, RecursionError) as error:
        if len(batch) > 1:
            return [row for index in range(len(batch)) for row in _rows(batch.slice(index, 1))]
        reason = "bad text" if isinstance(error, UnicodeError) else "unreadable value"
        return [Rejection(reason, f"{error}.")]
    if batch.get_total_buffer_size() <= MAX_ROW_BYTES:
        return rows
    return [row if len(msgspec.json.encode(row)) <= MAX_ROW_BYTES else TOO_LARGE for row in rows]


def _is_all_text(array: pa.Array) -> bool:
    """Then it is plain already, as most chat tables are."""
    if array.null_count:
        return False
    if isinstance(array, pa.StructArray):
        return all(map(_is_all_text, array.flatten()))
    if pa.types.is_list(array.type):
        return _is_all_text(array.values)
    return isinstance(array, pa.StringArray | pa.LargeStringArray)


def _plain(value: Any) -> Any:
    """As JSON would hold it, less the nulls that a table puts where a row lacks another's field."""
    if type(value) is dict:
        return {
            name: item if type(item) is str else _plain(item)
            for name, item in value.items()
            if item is not None
        }
    if type(value) is list:
        if value and type(value[0]) is tuple:  # A map.
            return _plain({str(_plain(key)): item for key, item in value})
        return [_plain(item) for item in value]
    if type(value) is bytes:
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"bytes": len(value)}
    if type(value) is float and not math.isfinite(value):
        return None
    return msgspec.to_builtins(value, enc_hook=str)
