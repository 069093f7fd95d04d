"""The two forms of a selection file. Both are written from lines of JSON."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from .conversation import Conversation

_ROW_GROUP_BYTES = 8 * 2**20
_BYTES_A_WRITE = 2**18
_FUNCTION = pa.struct({"name": pa.string(), "arguments": pa.string()})
_CALL = pa.struct({"id": pa.string(), "type": pa.string(), "function": _FUNCTION})
_MESSAGE = pa.struct(
    {
        "role": pa.string(),
        "content": pa.string(),
        "reasoning_content": pa.string(),
        "tool_calls": pa.list_(_CALL),
        "tool_call_id": pa.string(),
        "name": pa.string(),
        "weight": pa.int8(),
        "finish_reason": pa.string(),
        "follow_up": pa.bool_(),
    }
)
# Tools are JSON text, because no one column type fits every tool's parameters.
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "messages": pa.list_(_MESSAGE),
        "tools": pa.string(),
        "category": pa.string(),
    }
)


def as_line(conversation: Conversation) -> bytes:
    return msgspec.json.encode(conversation) + b"\n"


def _write_jsonl(file: BinaryIO, lines: Iterable[bytes]) -> None:
    file.writelines(map(b"".join, _in_groups(lines, _BYTES_A_WRITE)))


def _write_parquet(file: BinaryIO, lines: Iterable[bytes]) -> None:
    with pq.ParquetWriter(file, _SCHEMA, compression="zstd", use_dictionary=False) as writer:
        for group in _in_groups(lines, _ROW_GROUP_BYTES):
            writer.write_table(pa.Table.from_pylist([*map(_cells, group)], _SCHEMA))


def _cells(line: bytes) -> dict[str, Any]:
    row: dict[str, Any] = msgspec.json.decode(line)
    if "tools" in row:
        row["tools"] = msgspec.json.encode(row["tools"]).decode()
    return row


def _in_groups(lines: Iterable[bytes], group_bytes: int) -> Iterator[list[bytes]]:
    group, size = [], 0
    for line in lines:
        group.append(line)
        size += len(line)
        if size >= group_bytes:
            yield group
            group, size = [], 0
    if group:
        yield group


WRITERS: dict[str, Callable[[BinaryIO, Iterable[bytes]], None]] = {
    ".jsonl": _write_jsonl,
    ".parquet": _write_parquet,
}
