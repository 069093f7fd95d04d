"""Reads a whole shard back, for the commands that go shard by shard."""

from collections.abc import Iterator

import msgspec
import torch
from torch import Tensor

from ..core.store import Store
from .files import read_spans
from .manifest import CacheManifest
from .reader import CPU, read_states
from .records import SampleRecord, SegmentSpan, ShardRecord


def sample_records(store: Store, record: ShardRecord) -> list[SampleRecord]:
    """One for each of the record's rows."""
    lines = read_spans(store, record.shard.file.name, [row.record for row in record.rows])
    return msgspec.json.Decoder(SampleRecord).decode_lines(lines.data)


def stored_segments(samples: list[SampleRecord]) -> list[SegmentSpan]:
    """Each once, in the file's order."""
    return sorted({span for each in samples for span in each.segments}, key=lambda s: s.offset)


def segment_states(
    store: Store,
    manifest: CacheManifest,
    record: ShardRecord,
    segments: list[SegmentSpan],
    device: torch.device = CPU,
) -> Iterator[Tensor]:
    """Each segment's states. Small neighbours are fetched and decoded together."""
    group: list[SegmentSpan] = []
    for segment in segments:
        group.append(segment)
        if segment is segments[-1] or segment.offset + segment.size - group[0].offset >= 16 << 20:
            states = read_states(store, manifest, record.shard, group, device)
            yield from states.cpu().split([span.tokens for span in group])
            group = []
