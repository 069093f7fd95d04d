"""What every codec offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.scratch import Bytes


class Codec(ABC):
    """One shard's codec. It holds no state that changes, so threads may share it."""

    def __init__(
        self, shape: tuple[int, int], dtype: torch.dtype, calibration: bytes, device: torch.device
    ) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device

    @classmethod
    def calibrate(cls, states: Tensor) -> bytes:
        """What a lossy codec learns from some of a shard's tokens. The shard stores it."""
        return b""

    @abstractmethod
    def encode(self, segments: Sequence[Tensor]) -> list[Bytes]:
        """Each segment's bytes, which can be decoded without the others."""

    @abstractmethod
    def decode(self, data: Bytes, sizes: Sequence[int]) -> Tensor:
        """The states of segments of these sizes that lie end to end. It may share `data`."""


def bytes_of(tensor: Tensor) -> Bytes:
    """Its memory, without a copy where that can be had."""
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()


def relative_errors(exact: Tensor, rough: Tensor) -> Tensor:
    """For each vector, the length of its error over its own length. 0 for a vector of zeros."""
    peak = exact.abs().amax(-1, keepdim=True).float()  # Dividing by it keeps the squares in range.
    errors = ((rough.float() - exact) / peak).norm(dim=-1) / (exact / peak).norm(dim=-1)
    return torch.where(peak[..., 0] > 0, errors, 0.0)
