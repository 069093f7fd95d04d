"""A run's folder: its manifest, and the checksummed files that outlive the cache."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import safetensors.torch
from msgspec.structs import replace
from torch import Tensor

from ...cache.format.manifest import SAVED_BY_TRANSFORMERS
from ...core.manifest import Manifest
from ...prep.templates.spec import TemplateSpec
from ...verifier.info import VerifierInfo
from ..options import Hyperparameters

BASE = "base.json"
FROZEN = "frozen.safetensors"
HELD_OUT = "held-out.json"
VERIFIER_FOLDER = "verifier/"
# An export's files.
CONFIG, WEIGHTS, CHECKSUMS, CARD = "config.json", "model.safetensors", "checksums.json", "README.md"

# A record comes before its tensors, so that it is also deleted before them.
CHECKPOINT_FILES = tuple(
    f"checkpoints/step-{'[0-9]' * 8}.{ending}"
    for ending in ("json", "weights.safetensors", "optimizer.safetensors")
)


class RunManifest(Manifest, frozen=True, kw_only=True):
    KIND: ClassVar[str] = "run"
    VERSION: ClassVar[int] = 2
    RECORDS: ClassVar[tuple[str, ...]] = (BASE, CHECKPOINT_FILES[0])
    FILES: ClassVar[tuple[str, ...]] = (
        BASE,
        FROZEN,
        HELD_OUT,
        *(VERIFIER_FOLDER + name for name in SAVED_BY_TRANSFORMERS),
        *CHECKPOINT_FILES,
        "metrics.jsonl",
        "metrics.png",
        "tensorboard/events.out.tfevents.*",
    )
    INFORMATIVE: ClassVar[tuple[str, ...]] = (
        "cache_locations",
        "verifier.model",
        "verifier.version1_ids",
        "steps",
    )

    drafter: str
    config: dict[str, Any]
    recipe: Hyperparameters
    steps: int
    init: str | None
    """A fingerprint of the weights that training started from."""
    own_ends: tuple[str, ...]
    """The embedding and the head, where they are not the verifier's."""
    caches: tuple[str, ...]
    """Their fingerprints."""
    cache_locations: tuple[str, ...]
    verifier: VerifierInfo
    template: TemplateSpec

    def aligned_with(self, found: Self) -> Self:
        return replace(self, verifier=self.verifier.aligned_with(found.verifier))

    @classmethod
    def upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"verifier": VerifierInfo.upgraded(fields["verifier"])}


def tensor_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    # Cloned, because safetensors refuses tensors that share memory, as a tied head does.
    copies = {
        name: each.detach().to("cpu", copy=True).contiguous() for name, each in tensors.items()
    }
    return safetensors.torch.save(copies)


class RunExportManifest(Manifest, frozen=True, kw_only=True):
    KIND: ClassVar[str] = "run-export"
    FILES: ClassVar[tuple[str, ...]] = (CHECKSUMS, CONFIG, WEIGHTS, CARD)

    RECORDS: ClassVar[tuple[str, ...]] = (CHECKSUMS,)
    FOREIGN: ClassVar[tuple[str, ...]] = ("*.safetensors", "*.index.json", "*.bin", "*.pt")
    INFORMATIVE: ClassVar[tuple[str, ...]] = ("source",)

    layout: str
    source: str
    drafter: str
    step: int
    weights: str
    config: str
    """Fingerprints, like `weights`."""
