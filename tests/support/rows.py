"""Small source files, and what the stream makes of them."""

import json

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from draftcache.prep.options import SelectOptions
from draftcache.prep.parsing import Parser
from draftcache.prep.row_stream import open_rows
from draftcache.prep.rows import Place, RawRow


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def chats(start, stop):
    """Each row's id is its number."""
    return [
        {"id": str(n), "messages": [user(f"Question {n}?"), assistant(f"Answer {n}.")]}
        for n in range(start, stop)
    ]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def parquet(rows, **settings):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink, **settings)
    return sink.getvalue().to_pybytes()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def parse(row, **settings):
    data = row if isinstance(row, bytes) else json.dumps(row).encode()
    return Parser(**settings)(RawRow(7, Place("file", 8, 8), data))


def screened(sources, **options):
    """Conversations as plain values, with a rejection standing for each other row."""
    rows = open_rows(sources, SelectOptions(**options)).parsed()
    return [
        msgspec.to_builtins(row.conversation) if hasattr(row, "conversation") else row
        for row in rows
    ]


def numbers(sources, **options):
    """The numbers of the `chats` that are read, in order."""
    return [int(row["id"].partition("~")[0]) for row in screened(sources, **options)]
