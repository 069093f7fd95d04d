"""Puts a shard's states through its codec, and measures what that loses."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ...core.console import warn
from ...core.devices import is_out_of_memory
from ...core.errors import DraftcacheError
from ...core.parallel import batched_by, ordered_map
from ...core.records import checksum
from ...core.scratch import Bytes, SpillBuffer
from ..codecs import CODECS, codec_class
from ..codecs.base import relative_errors
from ..format.manifest import CacheManifest
from ..format.records import SegmentSpan
from ..format.shard import HEADER_BYTES, Encoded
from ..reader import open_codec

Result = TypeVar("Result")

_CPU = torch.device("cpu")
_CALIBRATION_TOKENS = 2048


def encode(
    manifest: CacheManifest,
    tokens: dict[int, int],
    plain: SpillBuffer,
    folder: Path | None,
    device: torch.device,
) -> Encoded:
    """Take the segments, whose lengths are `tokens`, out of `plain`. They spill into `folder`."""
    encoder = _Encoder(manifest, tokens, plain, device)
    into, spans, offset = SpillBuffer(folder), {}, HEADER_BYTES
    for number, piece in encoder.pieces():
        into.put(number, piece)
        spans[number] = SegmentSpan(offset, len(piece), checksum(piece), tokens[number])
        offset += len(piece)
    if not encoder.errors.isfinite().all():
        raise DraftcacheError(
            "The verifier's states are too large to quantise.",
            "Use --codec lossless or raw, with --overwrite.",
        )
    errors = tuple(round(error, 6) for error in encoder.errors.tolist())
    return Encoded(into, spans, encoder.calibration, errors)


class _Encoder:
    def __init__(
        self,
        manifest: CacheManifest,
        tokens: dict[int, int],
        plain: SpillBuffer,
        device: torch.device,
    ) -> None:
        self._manifest, self._tokens, self._plain = manifest, tokens, plain
        self._lossy = CODECS[manifest.codec].lossy
        self._device = device if self._lossy else _CPU
        self.errors = torch.zeros(manifest.state_shape[0], dtype=torch.float64)
        self.calibration = self._where_there_is_room(self._calibrate) if self._lossy else b""

    def pieces(self) -> Iterator[tuple[int, Bytes]]:
        groups = list(self._groups())
        # One thread's zstd is slower than a GPU's verifier.
        encoded = map(self._quantized, groups) if self._lossy else ordered_map(self._exact, groups)
        for numbers, pieces in zip(groups, encoded, strict=True):
            yield from zip(numbers, pieces, strict=True)

    def _groups(self) -> Iterator[list[int]]:
        """Runs of segments that are worth one call to the codec."""
        slots, hidden = self._manifest.state_shape
        values = 1 << (21 if self._device == _CPU else 26)
        return batched_by(self._tokens, self._tokens.__getitem__, values // (slots * hidden))

    def _exact(self, numbers: list[int]) -> list[Bytes]:
        return open_codec(self._manifest, b"", _CPU).encode(self._take(numbers))

    def _quantized(self, numbers: list[int]) -> list[Bytes]:
        return self._where_there_is_room(partial(self._quantize, self._take(numbers)))

    def _quantize(self, segments: list[Tensor]) -> list[Bytes]:
        codec = open_codec(self._manifest, self.calibration, self._device)
        segments = [each.to(self._device) for each in segments]
        pieces = codec.encode(segments)
        decoded = codec.decode(np.concatenate(pieces), [len(piece) for piece in pieces])
        step = 1024 if self._device == _CPU else 8192
        pairs = zip(torch.cat(segments).split(step), decoded.split(step), strict=True)
        self.errors += torch.stack([relative_errors(*pair).sum(0) for pair in pairs]).sum(0).cpu()
        return pieces

    def _calibrate(self) -> bytes:
        """From tokens spread evenly over the shard."""
        stride = max(1, sum(self._tokens.values()) // _CALIBRATION_TOKENS)
        picked, passed = [], 0
        for number, tokens in self._tokens.items():
            picked.append(self._states(self._plain.get(number))[-passed % stride :: stride].clone())
            passed += tokens
        states = torch.cat(picked or [torch.zeros(1, *self._manifest.state_shape)])
        return codec_class(self._manifest.codec).calibrate(states.to(self._device))

    def _where_there_is_room(self, work: Callable[[], Result]) -> Result:
        """The verifier shares the device, and may have left too little of its memory."""
        try:
            with _own_stream(self._device):
                return work()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        warn(f"{self._device} has no memory to spare, so this shard is encoded on the CPU.")
        self._device = _CPU
        return work()

    def _take(self, numbers: list[int]) -> list[Tensor]:
        return [self._states(self._plain.take(number)) for number in numbers]

    def _states(self, data: Bytes) -> Tensor:
        values = torch.from_numpy(data).view(getattr(torch, self._manifest.dtype))
        return values.view(-1, *self._manifest.state_shape)


def _own_stream(device: torch.device) -> AbstractContextManager[object]:
    """So that encoding never waits for the forward passes that the engine has queued."""
    return torch.cuda.stream(_stream(device)) if device.type == "cuda" else nullcontext()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, because torch keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device, priority=-1)  # Ahead of the verifier's kernels.
