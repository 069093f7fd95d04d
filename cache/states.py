"""Fetches a shard's segments, and decodes them with the codec and calibration that they need."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..core.parallel import batched_by, ordered_map
from ..core.records import CheckedFile
from ..core.scratch import Bytes
from ..core.store import Store
from ..verifier.weights import VerifierWeights
from .codecs import codec_class
from .codecs.base import Codec, FittedCodec
from .format.calibration import read_calibration
from .format.manifest import VERIFIER_RECORD, CacheManifest
from .format.records import SegmentSpan, Shard, ShardRecord, VerifierRecord
from .format.spans import Read, Span, read_together
from .once import once_for

CPU = torch.device("cpu")

_BYTES_PER_GROUP = 16 << 20
_GROUPS_AHEAD = 4

Segments = Mapping[SegmentSpan, list[int]]
"""With their token ids."""


class StoredStates(NamedTuple):
    """Some segments of one shard and one calibration, end to end, as they are stored."""

    shard: Shard
    segments: Sequence[SegmentSpan]
    data: Bytes
    calibration: bytes

    @staticmethod
    def joined(parts: Sequence["StoredStates"]) -> "StoredStates":
        """Of any shards of a cache whose codec is fitted, since they all decode alike."""
        segments = [segment for part in parts for segment in part.segments]
        return parts[0]._replace(segments=segments, data=np.concatenate([p.data for p in parts]))

    def decode(
        self, store: Store, manifest: CacheManifest, input_ids: Tensor, device: torch.device
    ) -> Tensor:
        """[tokens, taps + 1, hidden]"""
        return self._codec(store, manifest, device).decode(*self._arguments(input_ids))

    def is_finite(self, store: Store, manifest: CacheManifest, input_ids: Tensor) -> bool:
        return self._codec(store, manifest, CPU).is_finite(*self._arguments(input_ids))

    def _codec(self, store: Store, manifest: CacheManifest, device: torch.device) -> Codec:
        if self.shard.fitted:
            return fitted_codec(store, manifest, self.shard.fitted.calibration, device)
        return open_codec(manifest, self.calibration, device)

    def _arguments(self, input_ids: Tensor) -> tuple[Bytes, list[int], Sequence[Tensor]]:
        ids = input_ids.split([segment.tokens for segment in self.segments])
        return self.data, [segment.size for segment in self.segments], ids


class Fetcher:
    """Each call takes one round trip, which also brings the calibrations that are expected."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._calibrations: dict[tuple[str, Span], bytes | None] = {}

    def expect(self, shard: Shard, calibration: Span) -> None:
        self._calibrations.setdefault(
            (shard.file.name, calibration), None if calibration.size else b""
        )

    def read(self, reads: list[Read]) -> list[Bytes]:
        due = [key for key, data in self._calibrations.items() if data is None]
        found = read_together(self._store, [*reads, *(Read(name, [span]) for name, span in due)])
        for key, data in zip(due, found[len(reads) :], strict=True):
            self._calibrations[key] = data.tobytes()
        return found[: len(reads)]

    def states(
        self,
        wanted: Sequence[tuple[Shard, Sequence[SegmentSpan]]],
        into: Sequence[Bytes] | None = None,
    ) -> list[StoredStates]:
        keys, reads = [], []
        for number, (shard, segments) in enumerate(wanted):
            self.expect(shard, calibration := segments[0].calibration or shard.calibration)
            keys.append((shard.file.name, calibration))
            reads.append(Read(shard.file.name, segments, into[number] if into else None))
        return [
            StoredStates(shard, segments, data, self._calibrations[key] or b"")
            for (shard, segments), data, key in zip(wanted, self.read(reads), keys, strict=True)
        ]


def read_states(
    store: Store,
    manifest: CacheManifest,
    shard: Shard,
    segments: Sequence[SegmentSpan],
    input_ids: Tensor,
    device: torch.device = CPU,
) -> Tensor:
    """A sample's states: [tokens, taps + 1, hidden]."""
    (stored,) = Fetcher(store).states([(shard, segments)])
    return stored.decode(store, manifest, input_ids, device)


def stored_groups(
    store: Store, shard: Shard, segments: Segments
) -> Iterator[tuple[StoredStates, Tensor]]:
    """The segments in order, with their ids. Small neighbours are fetched together."""

    def fetch(group: list[SegmentSpan]) -> tuple[StoredStates, Tensor]:
        (stored,) = Fetcher(store).states([(shard, group)])
        return stored, torch.tensor([token for span in group for token in segments[span]])

    groups = (
        group
        for _, alike in groupby(segments, lambda span: span.calibration)
        for group in batched_by(alike, lambda span: span.size, _BYTES_PER_GROUP)
    )
    return map(fetch, groups) if store.folder else ordered_map(fetch, groups, _GROUPS_AHEAD)


def segment_states(
    store: Store,
    manifest: CacheManifest,
    record: ShardRecord,
    segments: Segments,
    device: torch.device = CPU,
) -> Iterator[Tensor]:
    """Each segment's states, on the CPU."""
    for stored, input_ids in stored_groups(store, record.shard, segments):
        states = stored.decode(store, manifest, input_ids, device)
        yield from states.cpu().split([span.tokens for span in stored.segments])


def open_codec(manifest: CacheManifest, calibration: bytes, device: torch.device) -> Codec:
    dtype = getattr(torch, manifest.dtype)
    return codec_class(manifest.codec)(manifest.state_shape, dtype, calibration, device)


def read_weights(store: Store, manifest: CacheManifest) -> VerifierWeights:
    record = VerifierRecord.read(store, VERIFIER_RECORD, manifest.origin)
    return VerifierWeights.from_bytes(record.weights.read(store))


def fitted_codec(
    store: Store, manifest: CacheManifest, calibration: CheckedFile, device: torch.device
) -> FittedCodec:
    """It is large, so it is built once for each `store` and device, and goes when `store` does."""

    def build() -> FittedCodec:
        codec = cast("type[FittedCodec]", codec_class(manifest.codec))
        dtype, embedding = getattr(torch, manifest.dtype), read_weights(store, manifest).embedding
        data = read_calibration(store, calibration)
        return codec(manifest.state_shape, dtype, data, device, embedding)

    return once_for(store, (calibration, device), build)
