"""Reads a finished cache: by sample for training, and by shard for `verify` and `recode`."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple, cast

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.parallel import batched_by
from ..core.records import CheckedFile
from ..core.store import Location, Store
from ..verifier.weights import VerifierWeights
from .buffers import buffer_of
from .codecs import codec_class
from .codecs.base import Codec, FittedCodec, bytes_of
from .format.identity import content_fingerprint, version1_names
from .format.index import decode_index
from .format.manifest import VERIFIER_RECORD, CacheManifest
from .format.records import (
    SampleRecord,
    SegmentSpan,
    Shard,
    ShardRecord,
    VerifierRecord,
    read_index_record,
)
from .format.spans import read_spans
from .once import once_for

CPU = torch.device("cpu")
_SAMPLE_RECORD = msgspec.json.Decoder(SampleRecord)

_BYTES_PER_GROUP = 16 << 20


class Sample(NamedTuple):
    """One sample of T tokens, unshifted: row t of every tensor belongs to token t."""

    id: str
    conversation: str
    """Shared by repeats, and by the parts of a split conversation. Split held-out data by it."""
    input_ids: Tensor
    """int64 [T]"""
    loss_mask: Tensor
    """bool [T]"""
    taps: Tensor
    """[T, K, H], in the order of the manifest's `layers`."""
    final: Tensor
    """[T, H]: what the LM head reads."""


class Packed(NamedTuple):
    """Samples end to end, with no padding. The tensors are as in `Sample`, with T their sum."""

    ids: list[str]
    lengths: Tensor
    """int64, one for each sample."""
    input_ids: Tensor
    loss_mask: Tensor
    taps: Tensor
    final: Tensor


class Cache:
    """The samples, in prepared order. Every byte is checked as it is read.

    It keeps no file open, so threads and DataLoader workers can share it.
    """

    def __init__(self, location: Location) -> None:
        self._store = Store(location)
        self.manifest = CacheManifest.read(self._store)
        self._index_record = index_record = read_index_record(self._store, self.manifest)
        self._shards = index_record.shards
        self._index = decode_index(index_record.index.read(self._store))
        self.dtype: torch.dtype = getattr(torch, self.manifest.dtype)
        self.lengths: NDArray[np.int32] = self._index.tokens
        self.supervised: NDArray[np.int32] = self._index.supervised_tokens
        self.conversation_keys: NDArray[np.uint64] = self._index.conversation_key

    @cached_property
    def fingerprint(self) -> str:
        """Of what it holds: a move, a repair or a recode without loss leaves it as it was."""
        return content_fingerprint(self._store, self.manifest, self._index_record)

    def is_known_as(self, recorded: str) -> bool:
        """Whether this is the cache of which a run or an export, of any version, recorded that."""
        earlier = version1_names(self.manifest, self._index_record)
        return earlier.get(recorded) == len(self) or recorded == self.fingerprint

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Sample]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: int) -> Sample:
        return self.read(number)

    def read(self, number: int, device: torch.device | str = CPU) -> Sample:
        """A sample on `device`, where a lossy codec decodes it."""
        shard, record = self._record(number)
        device = torch.device(device)
        input_ids, loss_mask = _tokens(record)
        states = read_states(self._store, self.manifest, shard, record.segments, input_ids, device)
        input_ids, loss_mask = input_ids.to(device), loss_mask.to(device)
        taps, final = states[:, :-1], states[:, -1]
        return Sample(record.id, record.conversation, input_ids, loss_mask, taps, final)

    def packed(self, numbers: Iterable[int], device: torch.device | str = CPU) -> Packed:
        """Several samples as one batch. `raw` is read straight into it, with no other copy."""
        found, device = [self._record(number) for number in numbers], torch.device(device)
        lengths = [len(record.input_ids) for _, record in found]
        states = self._room_for(sum(lengths), device)
        input_ids = torch.empty(len(states), dtype=torch.int64)
        loss_mask = torch.empty(len(states), dtype=torch.bool)
        for (shard, record), stop in zip(found, accumulate(lengths), strict=True):
            rows = slice(stop - len(record.input_ids), stop)
            input_ids[rows], loss_mask[rows] = _tokens(record)
            if self.manifest.codec == "raw" and device == CPU:
                read_spans(self._store, shard.file.name, record.segments, bytes_of(states[rows]))
            else:
                states[rows] = read_states(
                    self._store, self.manifest, shard, record.segments, input_ids[rows], device
                )
        small = (torch.tensor(lengths, dtype=torch.int64), input_ids, loss_mask)
        ids = [record.id for _, record in found]
        return Packed._make(
            [ids, *(each.to(device) for each in small), states[:, :-1], states[:, -1]]
        )

    def tokens(self, number: int) -> tuple[Tensor, Tensor]:
        """A sample's `input_ids` and `loss_mask`, without reading its states."""
        return _tokens(self._record(number)[1])

    def id_of(self, number: int) -> str:
        """A sample's `id`, without reading its states."""
        return self._record(number)[1].id

    def verifier_weights(self) -> VerifierWeights:
        """The verifier's embedding, head and final norm."""
        return read_weights(self._store, self.manifest)

    def verifier_files(self) -> dict[str, bytes]:
        """The verifier's config and tokenizer, by the names that transformers gives them."""
        return self._verifier().read_files(self._store)

    def _room_for(self, tokens: int, device: torch.device) -> Tensor:
        shape = (tokens, *self.manifest.state_shape)
        if device != CPU or tokens == 0:
            return torch.empty(shape, dtype=self.dtype, device=device)
        memory = buffer_of(math.prod(shape) * self.dtype.itemsize)
        return torch.from_numpy(memory).view(self.dtype).view(shape)

    def _verifier(self) -> VerifierRecord:
        return VerifierRecord.read(self._store, VERIFIER_RECORD, self.manifest.origin)

    def _record(self, number: int) -> tuple[Shard, SampleRecord]:
        number = operator.index(number)
        if not -len(self) <= number < len(self):
            raise IndexError(f"{self._store} has {len(self):,} samples, and no sample {number}.")
        shard = self._shards[self._index.shard[number]]
        line = read_spans(self._store, shard.file.name, [self._index.record(number)])
        return shard, _SAMPLE_RECORD.decode(line.data)


def open_cache(location: Location) -> Cache:
    """Open what `extract` wrote, in a folder or at an fsspec location such as s3://bucket/name."""
    return Cache(location)


def open_codec(manifest: CacheManifest, calibration: bytes, device: torch.device) -> Codec:
    dtype = getattr(torch, manifest.dtype)
    return codec_class(manifest.codec)(manifest.state_shape, dtype, calibration, device)


def read_weights(store: Store, manifest: CacheManifest) -> VerifierWeights:
    record = VerifierRecord.read(store, VERIFIER_RECORD, manifest.origin)
    return VerifierWeights.from_bytes(record.weights.read(store))


def shard_codec(store: Store, manifest: CacheManifest, shard: Shard, device: torch.device) -> Codec:
    if shard.fitted:
        return fitted_codec(store, manifest, shard.fitted.calibration, device)
    calibration = _calibration(store, shard) if shard.calibration.size else b""
    return open_codec(manifest, calibration, device)


def fitted_codec(
    store: Store, manifest: CacheManifest, calibration: CheckedFile, device: torch.device
) -> FittedCodec:
    """It is large, so it is built once for each `store` and device, and goes when `store` does."""

    def build() -> FittedCodec:
        codec = cast("type[FittedCodec]", codec_class(manifest.codec))
        dtype, embedding = getattr(torch, manifest.dtype), read_weights(store, manifest).embedding
        return codec(manifest.state_shape, dtype, calibration.read(store), device, embedding)

    return once_for(store, (calibration, device), build)


def read_states(
    store: Store,
    manifest: CacheManifest,
    shard: Shard,
    segments: Sequence[SegmentSpan],
    input_ids: Tensor,
    device: torch.device = CPU,
) -> Tensor:
    """The states of segments that have these ids, end to end: [tokens, taps + 1, hidden]."""
    codec = shard_codec(store, manifest, shard, device)
    data = read_spans(store, shard.file.name, segments)
    ids = input_ids.split([segment.tokens for segment in segments])
    return codec.decode(data, [segment.size for segment in segments], ids)


@lru_cache(maxsize=256)
def _calibration(store: Store, shard: Shard) -> bytes:
    return read_spans(store, shard.file.name, [shard.calibration]).tobytes()


def _tokens(record: SampleRecord) -> tuple[Tensor, Tensor]:
    input_ids = np.fromiter(record.input_ids, np.int64, len(record.input_ids))
    return torch.from_numpy(input_ids), torch.from_numpy(record.loss_mask())


def segment_states(
    store: Store,
    manifest: CacheManifest,
    record: ShardRecord,
    segments: Mapping[SegmentSpan, list[int]],
    device: torch.device = CPU,
) -> Iterator[Tensor]:
    """Each segment's states. Small neighbours are fetched and decoded together."""
    for group in batched_by(segments, lambda span: span.size, _BYTES_PER_GROUP):
        input_ids = torch.tensor([token for span in group for token in segments[span]])
        states = read_states(store, manifest, record.shard, group, input_ids, device)
        yield from states.cpu().split([span.tokens for span in group])
