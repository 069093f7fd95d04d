"""A verifier's identity and sizes, as every later output records them."""

from typing import Any, Self

import msgspec

from ..core.errors import DraftcacheError
from .files import ModelFiles
from .identity import snapshot_ids


class VerifierInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A verifier's identity and sizes, all known without loading its weights."""

    model: str
    """A hub id, or an absolute folder."""
    revision: str | None
    weights: str
    """A fingerprint of every byte of the weights and the config. Empty if version 1 wrote this."""
    version1_ids: tuple[str, ...] = ()
    """Version 1's fingerprints, by which outputs of that version are matched with later ones."""
    model_type: str
    dtype: str
    """The checkpoint's own, or for a quantised one that of its activations."""
    num_layers: int
    hidden_size: int
    vocab_size: int
    logit_scale: float = 1.0
    soft_cap: float | None = None
    rope_limit: int | None = None
    """Past this length RoPE is rescaled for the whole sample, which then shares no prefix."""
    adapted: str | None = None
    """If `model` is a LoRA adapter, the model that it adapts."""

    @property
    def files(self) -> ModelFiles:
        return ModelFiles(self.model, self.revision)

    @property
    def identity(self) -> str:
        return self.weights or self.version1_ids[0]

    def is_same(self, other: "VerifierInfo") -> bool:
        if self.weights and other.weights:
            return self.weights == other.weights
        return not set(self.version1_ids).isdisjoint(other.version1_ids)

    def require_same(self, found: "VerifierInfo", output: object, remedy: str) -> None:
        """`self` is what `output` recorded of its verifier."""
        if self.is_same(found):
            return
        if found.files == self.files:
            raise DraftcacheError(f"{self.model} has changed since {output} was made.", remedy)
        raise DraftcacheError(
            f"{output} was made for {self}, and {found} is another verifier: "
            "its weights or its config differ.",
            remedy,
        )

    def aligned_with(self, recorded: "VerifierInfo") -> Self:
        """Under the names that `recorded` has for it, if that is the same verifier."""
        names = ("model", "revision", "weights", "version1_ids") if self.is_same(recorded) else ()
        return msgspec.structs.replace(self, **{name: getattr(recorded, name) for name in names})

    def __str__(self) -> str:
        return f"{self.model}@{self.revision[:12]}" if self.revision else self.model

    @staticmethod
    def upgraded(fields: dict[str, Any]) -> dict[str, Any]:
        """From version 1, whose fingerprint was of a commit's name or of samples of the weights."""
        ids = [fields["weights"], *snapshot_ids(fields["model"])]
        return fields | {"weights": "", "version1_ids": ids}
