"""The shape that all drafters share. Names follow the serving checkpoints' config.json."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import msgspec

from ...core.errors import UsageError
from ...verifier.files import decoder_config

Positive = Annotated[int, msgspec.Meta(ge=1)]
LayerType = Literal["full_attention", "sliding_attention"]

# Taken from the cache, or from an option of their own: a config file can't change them.
FIXED = ("taps", "verifier_layers", "hidden_size", "vocab_size", "draft_vocab_size")

_FALLBACK_HEAD_DIM = 64
_FALLBACK_ROPE_THETA = 10_000.0


class DrafterConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Runs store it, so a new field, here or in a subclass, needs `WhenAbsent`."""

    taps: tuple[int, ...]
    """In ascending order. Tap s is the verifier's residual stream after s blocks."""
    verifier_layers: Positive
    hidden_size: Positive
    vocab_size: Positive
    draft_vocab_size: Positive

    num_hidden_layers: Positive = 1
    intermediate_size: Positive
    num_attention_heads: Positive
    num_key_value_heads: Positive
    head_dim: Positive
    rms_norm_eps: Annotated[float, msgspec.Meta(gt=0)] = 1e-6
    max_position_embeddings: Positive
    rope_parameters: dict[str, Any]
    """As in transformers 5: `rope_theta`, `rope_type`, and that type's own keys."""
    layer_types: tuple[LayerType, ...] | None = None
    """One entry a layer. None means full attention throughout."""
    sliding_window: Positive | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim % 2:
            raise ValueError("head_dim must be even")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must have {self.num_hidden_layers} entries, one a layer")
        if "sliding_attention" in (self.layer_types or ()) and self.sliding_window is None:
            raise ValueError("sliding layers need a sliding_window")
        if self.sliding_window is not None and self.layer_types is None:
            raise ValueError("a sliding_window needs layer_types to say which layers slide")
        if not self.taps or list(self.taps) != sorted(set(self.taps)):
            raise ValueError("taps must be distinct and in ascending order")

    def window(self, layer: int) -> int | None:
        slides = self.layer_types is not None and self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None

    @classmethod
    def checked(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return msgspec.convert(fields, cls)
        except msgspec.ValidationError as error:
            known = ", ".join(name for name in cls.__struct_fields__ if name not in FIXED)
            raise UsageError(
                f"The drafter's config is not valid: {error}.", f"Its settings are: {known}."
            ) from error


def shape_like(verifier_config: Mapping[str, Any], hidden_size: int) -> dict[str, Any]:
    """The sizes of one of the verifier's blocks, as far as its config.json gives them."""
    text = decoder_config(verifier_config)

    def size(name: str, fallback: int) -> int:
        value = text.get(name)
        return value if isinstance(value, int) and value > 0 else fallback

    heads = size("num_attention_heads", max(hidden_size // _FALLBACK_HEAD_DIM, 1))
    # Servers read EAGLE-3 through LlamaConfig, which needs the heads to divide the hidden size.
    fitting = max(count for count in range(1, heads + 1) if hidden_size % count == 0)
    return {
        # In a mixture of experts this may be one expert's width, which is too narrow alone.
        "intermediate_size": max(size("intermediate_size", 4 * hidden_size), 2 * hidden_size),
        "num_attention_heads": fitting,
        "num_key_value_heads": math.gcd(size("num_key_value_heads", heads), fitting),
        "head_dim": size("head_dim", hidden_size // heads),
        "rms_norm_eps": text.get("rms_norm_eps") or 1e-6,
        "max_position_embeddings": size("max_position_embeddings", 32_768),
        # The verifier's scaling makes up for how it was trained, so only its base carries over.
        "rope_parameters": {"rope_type": "default", "rope_theta": _rope_theta(text)},
    }


def _rope_theta(text: Mapping[str, Any]) -> float:
    rope = text.get("rope_parameters") or {}
    rope = rope.get("full_attention") or rope
    return float(rope.get("rope_theta") or text.get("rope_theta") or _FALLBACK_ROPE_THETA)
