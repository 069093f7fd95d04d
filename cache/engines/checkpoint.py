"""A verifier's files, in a folder or on the hub, read without loading the model."""

import json
from collections.abc import Sequence
from pathlib import Path

import safetensors
import torch
from torch import Tensor
from transformers.utils.hub import cached_file

from ...core.errors import DraftcacheError
from ...prep.checkpoint import read_header

_RENAMED = {"embed_out": "lm_head", "head": "lm_head"}


def find_file(model: str, revision: str | None, name: str) -> Path | None:
    path = cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


class Checkpoint:
    """Reads single tensors, and fetches only the files that hold them."""

    def __init__(self, model: str, revision: str | None, block: Sequence[int] | None) -> None:
        self._model, self._revision, self._block = model, revision, block
        if index := find_file(model, revision, "model.safetensors.index.json"):
            self._files: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
        else:
            with self._path("model.safetensors").open("rb") as file:
                self._files = dict.fromkeys(read_header(file), "model.safetensors")

    def read(self, name: str, shape: torch.Size) -> Tensor:
        """The real values of what transformers calls `name`, with quantisation scales applied."""
        key = self._key_for(name)
        tensor = self._tensor(key)
        scales = [key + end for end in ("_scale", "_scale_inv") if key + end in self._files]
        has_offsets = f"{key}_zero_point" in self._files
        if tensor.shape != shape or has_offsets or (tensor.itemsize == 1 and not scales):
            raise self._unreadable(f"{key} is packed or quantised in an unknown way")
        if not scales:
            return tensor.clone()
        return tensor.float() * self._spread(self._tensor(scales[0]).float(), shape)

    def _spread(self, scales: Tensor, shape: torch.Size) -> Tensor:
        """From one scale for a tensor, a row or a block, to one for each weight."""
        if scales.numel() in (1, shape[0]):
            return scales.reshape(-1, 1)
        block = self._block or [shape[0] // scales.shape[0], shape[1] // scales.shape[1]]
        spread = scales.repeat_interleave(block[0], dim=0).repeat_interleave(block[1], dim=1)
        return spread[: shape[0], : shape[1]]

    def _key_for(self, name: str) -> str:
        """Checkpoints nest `language_model` otherwise than modules do, or have an older name."""
        wanted = name.split(".")
        parts = {key: [_RENAMED.get(p, p) for p in key.split(".")] for key in self._files}
        candidates = [
            key
            for key, its in parts.items()
            if its[-2:] == wanted[-2:] and not any(map(str.isdigit, its))
        ]
        if not candidates:
            raise self._unreadable(f"it has no plain tensor for {name}")
        return min(candidates, key=lambda key: len(set(parts[key]) ^ set(wanted)))

    def _tensor(self, key: str) -> Tensor:
        with safetensors.safe_open(self._path(self._files[key]), "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor

    def _path(self, name: str) -> Path:
        path = find_file(self._model, self._revision, name)
        if not path:
            raise self._unreadable(f"it has no {name}")
        return path

    def _unreadable(self, reason: str) -> DraftcacheError:
        return DraftcacheError(
            f"Could not read the embedding and head of {self._model}: {reason}.",
            "Use a safetensors checkpoint that keeps these two in 8 or 16 bits, or --engine torch.",
        )
