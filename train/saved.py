"""A trained drafter, from a run or from any server's checkpoint."""

from dataclasses import dataclass, field

import msgspec
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from ..cache.verifier import VerifierInfo
from ..core.console import warn
from ..core.errors import DraftcacheError
from ..core.store import Store
from . import checkpoints
from .drafters import drafter_class
from .drafters.config import DrafterConfig
from .run import BASE, FROZEN, HELD_OUT, VERIFIER_FOLDER, Files, RunManifest


@dataclass(frozen=True)
class SavedDrafter:
    drafter: str
    config: DrafterConfig
    tensors: dict[str, Tensor] = field(repr=False)
    """Named as in the drafter's state dict. The embedding and head may be left to the verifier."""

    def check_fits(self, verifier: VerifierInfo) -> None:
        config = self.config
        for what, ours, theirs in (
            ("hidden size", config.hidden_size, verifier.hidden_size),
            ("vocabulary", config.vocab_size, verifier.vocab_size),
            ("depth", config.verifier_layers, verifier.num_layers),
        ):
            if ours != theirs:
                raise DraftcacheError(
                    f"The drafter was made for a verifier whose {what} is {ours:,}, "
                    f"and that of {verifier.model} is {theirs:,}.",
                    "Use a drafter that was made for this verifier.",
                )

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for _, tensor in sorted(self.tensors.items()):
            digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()


class HeldOut(msgspec.Struct, frozen=True):
    """A sample that training never saw."""

    id: str
    input_ids: list[int]
    answer_starts: list[int]


class Run:
    """Reads what `train` wrote."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.manifest = RunManifest.read(store)

    def drafter(self) -> tuple[SavedDrafter, int]:
        """The newest whole checkpoint, and its step."""
        manifest = self.manifest
        checkpoint = checkpoints.newest(self.store, with_optimizer=False)
        if checkpoint is None:
            raise DraftcacheError(
                f"{self.store} has no usable checkpoint.",
                "Run the same `draftcache train` command until it finishes.",
            )
        if checkpoint.step < manifest.steps:
            warn(f"{self.store} is unfinished: using step {checkpoint.step} of {manifest.steps}.")
        config = drafter_class(manifest.drafter).config_class.checked(manifest.config)
        tensors = safetensors.torch.load(self._read(FROZEN)) | checkpoint.weights
        return SavedDrafter(manifest.drafter, config, tensors), checkpoint.step

    def verifier_files(self) -> dict[str, bytes]:
        """Its config and tokenizer, by file name."""
        paths = Files.at(self.store, BASE).checksums
        return {
            path.removeprefix(VERIFIER_FOLDER): self._read(path)
            for path in paths
            if path.startswith(VERIFIER_FOLDER)
        }

    def held_out(self) -> list[HeldOut]:
        return msgspec.json.decode(self._read(HELD_OUT), type=list[HeldOut])

    def _read(self, path: str) -> bytes:
        return Files.at(self.store, BASE).read(self.store, path)
