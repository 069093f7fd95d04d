"""Rows of parquet and Arrow files, as JSON."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ..rows import MAX_ROW_BYTES, TOO_LARGE, Fault

Indices = NDArray[np.int64]
Batches = Iterator[tuple[int, pa.RecordBatch]]  # Each with the index of its first row.
_BATCH_BYTES = 2**21
_encode = msgspec.json.Encoder(enc_hook=str).encode


def count_rows(path: Path, kind: str) -> int:
    if kind == "parquet":
        return int(pq.read_metadata(path).num_rows)
    return sum(len(batch) for _, batch in _arrow_batches(path))


def table_rows(
    path: Path, kind: str, wanted: Indices | None
) -> Iterator[tuple[int, bytes | Fault]]:
    """Each row with its index; or just those at the sorted indices `wanted`."""
    batches = _parquet_batches(path, wanted) if kind == "parquet" else _arrow_batches(path)
    if wanted is None:
        for start, batch in batches:
            yield from enumerate(_as_json(batch), start)
        return
    for start, batch in _read_ahead(batches):
        if len(indices := _between(wanted, start, start + len(batch))):
            taken = batch.take(_arrow_indices(indices - start))
            yield from zip(indices.tolist(), _as_json(taken), strict=True)


def _read_ahead(batches: Batches) -> Batches:
    """Picking rows is mostly decompression, which a second thread can do in the meantime."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches, None)
        while batch := coming.result():
            coming = reader.submit(next, batches, None)
            yield batch


def _between(indices: Indices, start: int, stop: int) -> Indices:
    return indices[indices.searchsorted(start) : indices.searchsorted(stop)]


def _arrow_indices(indices: Indices) -> pa.Array:
    # pa.array() would import pandas, which takes longer than many a selection.
    return pa.Array.from_buffers(pa.int64(), len(indices), [None, pa.py_buffer(indices)])


def _parquet_batches(path: Path, wanted: Indices | None) -> Batches:
    # Buffered reads keep memory flat even where the whole file is one row group.
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        stop = 0
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            start, stop = stop, stop + group.num_rows
            if wanted is not None and not len(_between(wanted, start, stop)):
                continue
            size = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
            for batch in file.iter_batches(min(max(size, 1), 1024), [number], use_threads=False):
                yield start, batch
                start += len(batch)


def _arrow_batches(path: Path) -> Batches:
    with pa.OSFile(str(path)) as file:
        has_footer = file.read(6) == b"ARROW1"
        file.seek(0)
        reader = pa.ipc.open_file(file) if has_footer else pa.ipc.open_stream(file)
        start = 0
        for batch in (
            map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader
        ):
            for offset in range(0, len(batch), 1024):
                yield start + offset, batch.slice(offset, 1024)
            start += len(batch)


def _as_json(batch: pa.RecordBatch) -> list[bytes | Fault]:
    try:
        rows = [_encode(_plain(row)) for row in batch.to_pylist()]
    except (ValueError, OverflowError, TypeError) as error:
        if len(batch) > 1:
            return [row for index in range(len(batch)) for row in _as_json(batch.slice(index, 1))]
        reason = "bad text" if isinstance(error, UnicodeError) else "unreadable value"
        return [Fault(reason, f"{error}.")]
    return [row if len(row) <= MAX_ROW_BYTES else TOO_LARGE for row in rows]


def _plain(value: Any) -> Any:
    """Drop the nulls that a table puts wherever one row lacks a field that another has."""
    if type(value) is dict:
        return {
            name: item if type(item) is str else _plain(item)
            for name, item in value.items()
            if item is not None
        }
    if type(value) is list:
        is_map = value and type(value[0]) is tuple
        return _plain(dict(value)) if is_map else [_plain(item) for item in value]
    if type(value) is bytes:
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"bytes": len(value)}
    return value
