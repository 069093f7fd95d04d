"""The ways to store states. Each turns [tokens, taps + 1, hidden] tensors to bytes and back."""

import torch

from ..manifest import CacheManifest
from .base import Codec
from .exact import Lossless, Raw
from .quantized import Q4, Q8

__all__ = ["CODECS", "Codec", "open_codec"]

CODECS: dict[str, type[Codec]] = {"raw": Raw, "lossless": Lossless, "q8": Q8, "q4": Q4}


def open_codec(manifest: CacheManifest, calibration: bytes, device: torch.device) -> Codec:
    dtype = getattr(torch, manifest.dtype)
    return CODECS[manifest.codec](manifest.state_shape, dtype, calibration, device)
