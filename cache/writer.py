"""Encodes one shard's states, writes its file, and commits it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
import torch
import xxhash
from torch import Tensor

from ..core.errors import DraftcacheError
from ..core.store import Store
from .codecs import CODECS, Codec, open_codec
from .destination import require_unreplaced
from .files import CheckedFile, Span, checksum
from .manifest import CacheManifest, shard_file, shard_record
from .records import IndexRow, SampleRecord, SegmentSpan, SetAside, Shard, ShardRecord
from .sizes import HEADER_BYTES
from .spool import Spool

_SAFETENSORS_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_CALIBRATION_TOKENS = 2048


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
    with _own_stream(device):
        calibration = _calibrate(manifest, draft, device)
        codec = open_codec(manifest, calibration, device)
        spans, errors = _encode(codec, draft, encoded)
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


def _own_stream(device: torch.device) -> AbstractContextManager[object]:
    """So that encoding never waits for the forward passes that the engine has queued."""
    return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext()


def _calibrate(manifest: CacheManifest, draft: ShardDraft, device: torch.device) -> bytes:
    """From tokens spread evenly over the shard."""
    codec, dtype = CODECS[manifest.codec], getattr(torch, manifest.dtype)
    if not codec.LOSSY:
        return b""
    stride = max(1, sum(draft.tokens.values()) // _CALIBRATION_TOKENS)
    picked, passed = [], 0
    for number, tokens in draft.tokens.items():
        states = torch.from_numpy(draft.states.get(number)).view(dtype)
        picked.append(states.view(-1, *manifest.state_shape)[-passed % stride :: stride].clone())
        passed += tokens
    states = torch.cat(picked or [torch.zeros(1, *manifest.state_shape)])
    return codec.calibrate(states.to(device))


def _encode(
    codec: Codec, draft: ShardDraft, encoded: Spool
) -> tuple[dict[int, SegmentSpan], tuple[float, ...]]:
    """Move the states into `encoded`. Gives each segment's place, and the codec's errors."""
    spans, offset = {}, HEADER_BYTES
    errors = torch.zeros(codec.shape[0], dtype=torch.float64)
    for numbers in _groups(codec, draft.tokens):
        plain = (torch.from_numpy(draft.states.take(number)) for number in numbers)
        segments = [each.view(codec.dtype).view(-1, *codec.shape) for each in plain]
        if codec.LOSSY:
            segments = [each.to(codec.device) for each in segments]
        pieces = codec.encode(segments)
        if codec.LOSSY:
            decoded = codec.decode(np.concatenate(pieces), [len(piece) for piece in pieces])
            errors += _summed_errors(torch.cat(segments), decoded)
        for number, piece in zip(numbers, pieces, strict=True):
            encoded.put(number, piece)
            spans[number] = SegmentSpan(offset, len(piece), checksum(piece), draft.tokens[number])
            offset += len(piece)
    if not errors.isfinite().all():
        raise DraftcacheError(
            "The verifier's states are too large to quantise.",
            "Use --codec lossless or raw, with --overwrite.",
        )
    return spans, tuple(round(error, 6) for error in errors.tolist())


def _groups(codec: Codec, tokens: dict[int, int]) -> Iterator[list[int]]:
    """Runs of segments that are worth one call to the codec."""
    values = 1 << (20 if codec.device.type == "cpu" else 25)
    group, size = [], 0
    for number, count in tokens.items():
        group.append(number)
        size += count * codec.shape[0] * codec.shape[1]
        if size >= values:
            yield group
            group, size = [], 0
    if group:
        yield group


def _summed_errors(states: Tensor, decoded: Tensor) -> Tensor:
    sums = [
        relative_errors(*pair).sum(0)
        for pair in zip(states.split(1024), decoded.split(1024), strict=True)
    ]
    return torch.stack(sums).sum(0).cpu()


def relative_errors(exact: Tensor, rough: Tensor) -> Tensor:
    """For each vector, the length of its error over its own length. 0 for a vector of zeros."""
    peak = exact.abs().amax(-1, keepdim=True).float()  # Dividing by it keeps the squares in range.
    errors = ((rough.float() - exact) / peak).norm(dim=-1) / (exact / peak).norm(dim=-1)
    return torch.where(peak[..., 0] > 0, errors, 0.0)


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
