"""What every codec offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.scratch import Bytes
from ...verifier.weights import VerifierWeights


class Codec(ABC):
    """It holds no state that changes, so threads may share it.

    `input_ids` has an int64 tensor on the CPU for each segment.
    """

    def __init__(
        self, shape: tuple[int, int], dtype: torch.dtype, calibration: bytes, device: torch.device
    ) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device

    @classmethod
    def calibrate(cls, states: Tensor) -> bytes:
        """What a lossy codec learns from some of a shard's tokens. The shard stores it."""
        return b""

    @abstractmethod
    def encode(self, segments: Sequence[Tensor], input_ids: Sequence[Tensor]) -> list[Bytes]:
        """Each segment's bytes, which can be decoded without the others."""

    @abstractmethod
    def decode(self, data: Bytes, sizes: Sequence[int], input_ids: Sequence[Tensor]) -> Tensor:
        """The states of segments of these sizes that lie end to end. It may share `data`."""

    def is_finite(self, data: Bytes, sizes: Sequence[int], input_ids: Sequence[Tensor]) -> bool:
        """Whether `decode` gives no NaN or infinity. A slow decoder can tell without it."""
        return all(extreme.isfinite() for extreme in self.decode(data, sizes, input_ids).aminmax())


class Draw(NamedTuple):
    """Runs of tokens from all over a cache, end to end."""

    states: Tensor
    """[tokens, slots, hidden], on the CPU."""
    input_ids: Tensor
    cache_tokens: int
    """About how many the cache stores."""


class FittedCodec(Codec):
    """One that has a single calibration for the whole cache, fitted before any shard is written.

    A token's bytes decode from that calibration and its own id's embedding: not from its
    neighbours, its position or its mask.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        dtype: torch.dtype,
        calibration: bytes,
        device: torch.device,
        embedding: Tensor,
    ) -> None:
        super().__init__(shape, dtype, calibration, device)
        self.embedding = embedding.to(device)

    @classmethod
    @abstractmethod
    def fit(cls, draw: Draw, weights: VerifierWeights, device: torch.device) -> bytes:
        """The calibration, as a safetensors file."""


def bytes_of(tensor: Tensor) -> Bytes:
    """Its memory, without a copy where that can be had."""
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()


def relative_errors(exact: Tensor, rough: Tensor) -> Tensor:
    """For each vector, the length of its error over its own length. 0 for a vector of zeros."""
    peak = exact.abs().amax(-1, keepdim=True).float()  # Dividing by it keeps the squares in range.
    errors = ((rough.float() - exact) / peak).norm(dim=-1) / (exact / peak).norm(dim=-1)
    return torch.where(peak[..., 0] > 0, errors, 0.0)


def teacher_kl(weights: VerifierWeights, exact: Tensor, rough: Tensor) -> Tensor:
    """For each row of `final`, the KL divergence of the teacher that it gives from the true one."""
    true, found = (weights.logits(each).float().log_softmax(-1) for each in (exact, rough))
    return (true.exp() * (true - found)).sum(-1)
