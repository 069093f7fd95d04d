"""A verifier's identity and sizes, as every later output records them."""

import msgspec

from .files import ModelFiles


class VerifierInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A verifier's identity and sizes, all known without loading its weights."""

    model: str
    """A hub id, or an absolute folder."""
    revision: str | None
    weights: str
    """A fingerprint that changes when the weights or the config do."""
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

    @property
    def files(self) -> ModelFiles:
        return ModelFiles(self.model, self.revision)
