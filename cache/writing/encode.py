"""Puts a shard's states through its codec, and measures what that loses."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ...core.console import warn
from ...core.devices import compute_dtype
from ...core.errors import DraftcacheError
from ...core.exhaustion import is_out_of_memory
from ...core.parallel import batched_by, ordered_map
from ...core.records import checksum
from ...core.scratch import Bytes, SpillBuffer
from ...core.store import Store
from ...verifier.weights import VerifierWeights
from ..codecs import CODECS, codec_class
from ..codecs.base import Codec, relative_errors, teacher_kl
from ..format.calibration import CalibrationRecord
from ..format.manifest import CALIBRATION_RECORD, CacheManifest
from ..format.records import Fitted, SegmentSpan
from ..format.shard import HEADER_BYTES, Encoded
from ..once import once_for
from ..states import fitted_codec, open_codec, read_weights

Result = TypeVar("Result")

_CPU = torch.device("cpu")
_CALIBRATION_TOKENS = 2048
_KL_TOKENS, _KL_TOKENS_AT_ONCE = 512, 128
_MOST_ERROR_OVER_CPU = 1.25

_checked: set[tuple[str, torch.device]] = set()
"""The caches, by origin, for which this process has compared a device's encoding with the CPU's."""


def encode(
    store: Store,
    manifest: CacheManifest,
    input_ids: dict[int, list[int]],
    plain: SpillBuffer,
    device: torch.device,
) -> Encoded:
    """Take the segments, whose tokens are `input_ids`, out of `plain`."""
    encoder = _Encoder(store, manifest, input_ids, plain, device)
    into, spans, offset = SpillBuffer(store.folder), {}, HEADER_BYTES
    for number, piece in encoder.pieces():
        into.put(number, piece)
        spans[number] = SegmentSpan(offset, len(piece), checksum(piece), len(input_ids[number]))
        offset += len(piece)
    if not encoder.errors.isfinite().all():
        raise DraftcacheError(
            "The verifier's states are too large to quantise.",
            "Use --codec lossless or raw, with --overwrite.",
        )
    errors = tuple(round(error, 6) for error in encoder.errors.tolist())
    return Encoded(into, spans, encoder.calibration, errors, encoder.fitted())


class Room:
    """A device that the verifier shares, and may have left too little memory on."""

    def __init__(self, device: torch.device, what: str) -> None:
        self.device, self._what = device, what

    def run(self, work: Callable[[torch.device], Result]) -> Result:
        """On the device until its memory runs out, and from then on the CPU."""
        try:
            with _own_stream(self.device):
                return work(self.device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        warn(f"{self.device} has no memory to spare, so {self._what} on the CPU.")
        self.device = _CPU
        return work(_CPU)


class _Encoder:
    def __init__(
        self,
        store: Store,
        manifest: CacheManifest,
        input_ids: dict[int, list[int]],
        plain: SpillBuffer,
        device: torch.device,
    ) -> None:
        self._store, self._manifest, self._plain = store, manifest, plain
        self._input_ids = input_ids
        self._tokens = sum(map(len, input_ids.values()))
        self._entry = CODECS[manifest.codec]
        self._room = Room(device if self._entry.lossy else _CPU, "this shard is encoded")
        self.errors = torch.zeros(manifest.state_shape[0], dtype=torch.float64)
        self.calibration = b""
        """The shard's own."""
        self._shared = None
        """The cache's."""
        self._finals: list[Tensor] = []
        """Some rows of `final`, exact and decoded: [2, rows, hidden]."""
        self._passed = 0
        if self._entry.fitted:
            self._shared = CalibrationRecord.read(store, CALIBRATION_RECORD, manifest.origin).file
        elif self._entry.lossy:
            self._picked = self._spread_of_tokens()
            self.calibration = self._room.run(self._calibrate)

    def pieces(self) -> Iterator[tuple[int, Bytes]]:
        groups, lossy = list(self._groups()), self._entry.lossy
        # One thread's zstd is slower than a GPU's verifier.
        encoded = map(self._quantized, groups) if lossy else ordered_map(self._exact, groups)
        for numbers, pieces in zip(groups, encoded, strict=True):
            yield from zip(numbers, pieces, strict=True)

    def fitted(self) -> Fitted | None:
        """What the shard's record says of a fitted codec, once all the pieces are made."""
        if self._shared is None:
            return None
        return Fitted(self._shared, round(self._room.run(self._kl), 6) if self._finals else 0.0)

    def _groups(self) -> Iterator[list[int]]:
        """Runs of segments that are worth one call to the codec."""
        slots, hidden = self._manifest.state_shape
        values = 1 << (21 if self._room.device == _CPU else 26)
        tokens = values // (slots * hidden)
        return batched_by(self._input_ids, lambda number: len(self._input_ids[number]), tokens)

    def _codec(self, device: torch.device) -> Codec:
        if self._shared:
            return fitted_codec(self._store, self._manifest, self._shared, device)
        return open_codec(self._manifest, self.calibration, device)

    def _exact(self, numbers: list[int]) -> list[Bytes]:
        return self._codec(_CPU).encode(*self._take(numbers))

    def _quantized(self, numbers: list[int]) -> list[Bytes]:
        return self._room.run(partial(self._quantize, *self._take(numbers)))

    def _quantize(
        self, segments: list[Tensor], input_ids: list[Tensor], device: torch.device
    ) -> list[Bytes]:
        codec, moved = self._codec(device), [each.to(device) for each in segments]
        pieces = codec.encode(moved, input_ids)
        if device != _CPU and (self._manifest.origin, device) not in _checked:
            self._check_against_cpu(segments, input_ids, pieces, device)
            _checked.add((self._manifest.origin, device))
        decoded = codec.decode(np.concatenate(pieces), [len(each) for each in pieces], input_ids)
        self._measure(torch.cat(moved), decoded)
        return pieces

    def _check_against_cpu(
        self,
        segments: list[Tensor],
        input_ids: list[Tensor],
        pieces: list[Bytes],
        device: torch.device,
    ) -> None:
        """A group's two ends, decoded on either side, must be as near as the CPU gets them.

        The bytes themselves may differ, where a value rounds the other way.
        """
        readers = self._codec(_CPU), self._codec(device)
        plain = (
            readers[0] if self._shared else open_codec(self._manifest, self._calibrate(_CPU), _CPU)
        )

        def error(codec: Codec, piece: Bytes, place: int) -> Tensor:
            decoded = codec.decode(piece, [len(piece)], [input_ids[place]])
            return relative_errors(segments[place], decoded.cpu()).mean(0)

        for place in {0, len(segments) - 1}:
            expected = error(plain, plain.encode([segments[place]], [input_ids[place]])[0], place)
            found = torch.stack([error(reader, pieces[place], place) for reader in readers])
            bound = _MOST_ERROR_OVER_CPU * expected + self._entry.noise / 4
            if expected.isfinite().all() and not (found <= bound).all():
                raise DraftcacheError(
                    f"On {device}, {self._manifest.codec} loses {found.max():.1%} of a state, "
                    f"and on the CPU {expected.max():.1%}. Nothing that it encoded was stored.",
                    "Extract with --codec lossless, then `recode` that with --device cpu.",
                )

    def _measure(self, exact: Tensor, decoded: Tensor) -> None:
        step = 1024 if exact.device == _CPU else 8192
        pairs = zip(exact.split(step), decoded.split(step), strict=True)
        errors = torch.stack([relative_errors(*pair).sum(0) for pair in pairs]).sum(0).cpu()
        if self._shared:
            stride = max(1, self._tokens // _KL_TOKENS)
            some = slice(-self._passed % stride, None, stride)
            self._finals.append(torch.stack([exact[some, -1], decoded[some, -1]]).cpu())
        self.errors += errors
        self._passed += len(exact)

    def _kl(self, device: torch.device) -> float:
        dtype = compute_dtype(device, stored=self._manifest.dtype)

        def head_alone() -> VerifierWeights:
            return read_weights(self._store, self._manifest).to_head(device, dtype)

        weights = once_for(self._store, (self._shared, "head", device), head_alone)
        pairs = torch.cat(self._finals, 1).to(device, dtype).split(_KL_TOKENS_AT_ONCE, 1)
        return float(torch.cat([teacher_kl(weights, *pair) for pair in pairs]).mean())

    def _calibrate(self, device: torch.device) -> bytes:
        return codec_class(self._manifest.codec).calibrate(self._picked.to(device))

    def _spread_of_tokens(self) -> Tensor:
        stride = max(1, self._tokens // _CALIBRATION_TOKENS)
        picked, passed = [], 0
        for number, input_ids in self._input_ids.items():
            picked.append(self._states(self._plain.get(number))[-passed % stride :: stride].clone())
            passed += len(input_ids)
        return torch.cat(picked or [torch.zeros(1, *self._manifest.state_shape)])

    def _take(self, numbers: list[int]) -> tuple[list[Tensor], list[Tensor]]:
        """The segments' states, and their ids."""
        states = [self._states(self._plain.take(number)) for number in numbers]
        return states, [torch.tensor(self._input_ids[number]) for number in numbers]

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
