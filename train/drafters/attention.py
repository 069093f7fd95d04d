"""The attention that every drafter uses, in training and in decoding alike.

A draft grows from an *anchor*, the newest token that the verifier has produced. Its queries see
the *context* (the rows of its own sample before the anchor) and the draft's *own* keys, under one
softmax. They never see another draft.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from .config import DrafterConfig
from .layers import RMSNorm, Rotary, linear

# Drafts attend in groups, so that the mask is never the whole sequence by the whole sequence.
# Small groups waste little on masked keys; large ones keep a GPU busy.
_QUERIES_PER_GROUP = {"cpu": 96, "accelerator": 1024}
_MOST_KEYS_KEPT_FOR_BACKWARD = 4096
# Not cuDNN's, which plans afresh for each shape, and nearly every group has a new one.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class KeysValues(NamedTuple):
    keys: Tensor  # [..., rows, key-value heads, head_dim]
    values: Tensor

    def followed_by(self, later: Self) -> "KeysValues":
        return KeysValues(*(torch.cat(pair, dim=-3) for pair in zip(self, later, strict=True)))


@dataclass(frozen=True)
class Anchors:
    rows: Tensor  # [A], ascending rows of the packed sequence
    positions: Tensor  # [A], within each one's sample

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def after(cls, context: KeysValues) -> Self:
        """The one anchor of decoding, which follows all of the context."""
        row = torch.tensor([len(context.keys)], device=context.keys.device)
        return cls(row, row)

    @cached_property
    def contexts(self) -> list[list[int]]:
        """Each anchor's first and end row, on the host, for slicing without waiting on a GPU."""
        return torch.stack([self.rows - self.positions, self.rows], dim=1).tolist()


class Attention(nn.Module):
    def __init__(
        self,
        config: DrafterConfig,
        inputs: int,
        *,
        window: int | None,
        causal: bool,
        head_norms: bool,
    ) -> None:
        super().__init__()
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        self.q_proj = linear(inputs, queries)
        self.k_proj = linear(inputs, keys)
        self.v_proj = linear(inputs, keys)
        self.o_proj = linear(queries, config.hidden_size)
        self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps) if head_norms else nn.Identity()
        self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps) if head_norms else nn.Identity()
        self.rotate = Rotary(config)
        self.head_dim, self.window, self.causal = config.head_dim, window, causal
        self.kernels, self.queries_per_group = _KERNELS, 0

    def keys_values(self, x: Tensor, positions: Tensor) -> KeysValues:
        keys = self.rotate(self.k_norm(self._heads(self.k_proj(x))), positions)
        values = self._heads(self.v_proj(x))
        return KeysValues(keys.to(values.dtype), values)

    def forward(
        self, x: Tensor, positions: Tensor, anchors: Anchors, context: KeysValues, own: KeysValues
    ) -> Tensor:
        """x: [A, S, inputs], each draft's newest S rows. own: [A, M, ...], from its anchor on."""
        queries = self.rotate(self.q_norm(self._heads(self.q_proj(x))), positions)
        queries = queries.to(context.keys.dtype)
        usual = _QUERIES_PER_GROUP["cpu" if x.is_cpu else "accelerator"]
        size = max((self.queries_per_group or usual) // x.shape[1], 1)
        groups = zip(queries.split(size), *(part.split(size) for part in own), strict=True)
        mixed = [
            self._attend_group(group, KeysValues(*group_own), anchors, number * size, context)
            for number, (group, *group_own) in enumerate(groups)
        ]
        out: Tensor = self.o_proj(torch.cat(mixed).flatten(-2))
        return out

    def _heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self.head_dim))

    def _attend_group(
        self, queries: Tensor, own: KeysValues, anchors: Anchors, first: int, context: KeysValues
    ) -> Tensor:
        drafts = slice(first, first + len(queries))
        start, end = anchors.contexts[first][0], anchors.contexts[drafts.stop - 1][1]
        if self.window:
            start = max(start, anchors.contexts[first][1] - self.window)

        def attend() -> Tensor:
            group = Anchors(anchors.rows[drafts], anchors.positions[drafts])
            mask = self._visible(group, range(start, end), queries.shape[1], own.keys.shape[1])
            seen = KeysValues(*(part[start:end] for part in context))
            seen = seen.followed_by(KeysValues(*(part.flatten(0, 1) for part in own)))
            with sdpa_kernel(self.kernels):
                return _masked_attention(queries.flatten(0, 1), seen, mask).view_as(queries)

        if torch.is_grad_enabled() and end - start > _MOST_KEYS_KEPT_FOR_BACKWARD:
            recomputed: Tensor = checkpoint(attend, use_reentrant=False, preserve_rng_state=False)
            return recomputed
        return attend()

    def _visible(self, anchors: Anchors, context: range, queries: int, own: int) -> Tensor:
        """[A * queries, context rows + A * own]"""
        device = anchors.rows.device
        # All places are relative to the draft's anchor.
        query_at = torch.arange(own - queries, own, device=device)[:, None]
        own_at = torch.arange(own, device=device)
        context_at = torch.arange(context.start, context.stop, device=device)
        context_at = context_at - anchors.rows[:, None, None]

        sees_context = (context_at < 0) & (context_at >= -anchors.positions[:, None, None])
        sees_context = sees_context.expand(-1, queries, -1)
        sees_own = own_at <= (query_at if self.causal else torch.full_like(query_at, own))
        if self.window:
            sees_context = sees_context & (query_at - context_at < self.window)
            sees_own &= (query_at - own_at).abs() < self.window
        same_draft = torch.eye(len(anchors), dtype=torch.bool, device=device)
        sees_own = (same_draft[:, None, :, None] & sees_own[:, None]).flatten(2)
        return torch.cat([sees_context, sees_own], dim=2).flatten(0, 1)


@contextmanager
def attending(drafter: nn.Module, *, queries_per_group: int, fused: bool = True) -> Iterator[None]:
    """For a while, attend in groups of another size, and perhaps without fused kernels."""
    layers = [each for each in drafter.modules() if isinstance(each, Attention)]
    for layer in layers:
        layer.kernels = _KERNELS if fused else [SDPBackend.MATH]
        layer.queries_per_group = queries_per_group
    try:
        yield
    finally:
        for layer in layers:
            layer.kernels, layer.queries_per_group = _KERNELS, 0


def _masked_attention(queries: Tensor, seen: KeysValues, mask: Tensor) -> Tensor:
    """[queries, heads, head_dim] in and out."""
    dtype = torch.float32 if queries.is_cpu else queries.dtype  # On a CPU, that kernel is faster.
    # With a mask, `enable_gqa` would take CUDA off its fused kernels and onto a dense matrix.
    share = queries.shape[1] // seen.keys.shape[1]
    keys, values = (part.repeat_interleave(share, dim=1) for part in seen)
    q, k, v = (part.to(dtype).transpose(0, 1)[None] for part in (queries, keys, values))
    with torch.autocast(queries.device.type, enabled=False):
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
    return mixed[0].transpose(0, 1).to(queries.dtype)
