"""Writes one shard's file, and commits it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import torch
import xxhash

from ...core.store import Store
from ..files import CheckedFile, Span, checksum
from ..manifest import CacheManifest, shard_file, shard_record
from ..records import IndexRow, SampleRecord, SegmentSpan, SetAside, Shard, ShardRecord
from ..sizes import HEADER_BYTES
from .destination import require_unreplaced
from .encoding import encode
from .spool import Spool

_SAFETENSORS_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


class Member(NamedTuple):
    """A sample on its way into a shard."""

    row: int
    record: SampleRecord
    """Its `segments` will be filled in."""
    path: list[int]
    """Its segments' numbers."""


@dataclass(frozen=True)
class ShardDraft:
    """All that a shard will hold."""

    number: int
    members: list[Member]
    tokens: dict[int, int]
    """The length of each segment that a member uses, in the order that they are to be stored."""
    states: Spool
    """Each segment's states, in the stored dtype."""
    set_aside: tuple[SetAside, ...]


def write_shard(
    store: Store, manifest: CacheManifest, draft: ShardDraft, device: torch.device
) -> Shard:
    """Returns the shard that now exists: another writer's, if that one committed first."""
    encoded = Spool(store.folder)
    calibration, spans, errors = encode(manifest, draft.tokens, draft.states, encoded, device)
    calibration_at = HEADER_BYTES + sum(span.size for span in spans.values())
    lines, rows = _sample_records(draft.members, spans, calibration_at + len(calibration))
    tokens = sum(draft.tokens.values())
    header = _header(manifest, tokens, calibration_at - HEADER_BYTES, len(calibration), len(lines))

    def pieces() -> Iterator[bytes | memoryview]:
        yield header
        yield from (encoded.get(number).data for number in spans)
        yield calibration
        yield lines

    digest = xxhash.xxh3_64()
    for piece in pieces():
        digest.update(piece)
    name = shard_file(draft.number, digest.hexdigest())
    with store.writing(name) as file:
        for piece in pieces():
            file.write(piece)
    shard = Shard(
        file=CheckedFile(name, calibration_at + len(calibration) + len(lines), digest.hexdigest()),
        header=Span(0, len(header), checksum(header)),
        calibration=Span(calibration_at, len(calibration), checksum(calibration)),
        samples=len(rows),
        tokens=sum(row.tokens for row in rows),
        supervised_tokens=sum(row.supervised_tokens for row in rows),
        stored_tokens=tokens,
        errors=errors,
        set_aside=draft.set_aside,
    )
    return _commit(store, draft.number, ShardRecord(origin=manifest.origin, shard=shard, rows=rows))


def _commit(store: Store, number: int, record: ShardRecord) -> Shard:
    require_unreplaced(store, record.origin)
    if store.create(shard_record(number), record.to_bytes()):
        return record.shard
    winner = ShardRecord.read(store, shard_record(number), record.origin).shard
    if winner.file != record.shard.file:
        store.delete(record.shard.file.name)
    return winner


def _sample_records(
    members: Sequence[Member], spans: dict[int, SegmentSpan], offset: int
) -> tuple[bytes, list[IndexRow]]:
    lines, rows = [], []
    for row, bare, path in members:
        record = msgspec.structs.replace(bare, segments=[spans[number] for number in path])
        line = msgspec.json.encode(record) + b"\n"
        key = checksum(record.conversation.encode())
        supervised = sum(stop - start for start, stop in record.supervised)
        place = Span(offset, len(line), checksum(line))
        rows.append(IndexRow(row, record.id, key, len(record.input_ids), supervised, place))
        lines.append(line)
        offset += len(line)
    return b"".join(lines), rows


def _header(
    manifest: CacheManifest, tokens: int, states: int, calibration: int, samples: int
) -> bytes:
    """A safetensors header of a fixed size, for three tensors of these sizes in bytes."""
    tensors = {"encoded": ("U8", [states], states)}
    if manifest.codec == "raw":
        shape = [tokens, *manifest.state_shape]
        tensors = {"states": (_SAFETENSORS_DTYPES[manifest.dtype], shape, states)}
    if calibration:
        tensors["calibration"] = ("U8", [calibration], calibration)
    tensors["samples"] = ("U8", [samples], samples)
    entries, offset = {}, 0
    for name, (dtype, shape, size) in tensors.items():
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(entries).ljust(HEADER_BYTES - 8).encode()
    return len(text).to_bytes(8, "little") + text
