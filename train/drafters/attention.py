"""The attention that every drafter uses, in training and in decoding alike.

A draft grows from an *anchor*, the newest token that the verifier has produced. Its queries see
the *context* (the rows of its own history before the anchor) and the draft's *own* keys, under one
softmax. They never see another draft.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from ..batch import Batch
from .config import DrafterConfig
from .layers import RMSNorm, Rotary, linear

# Drafts attend in groups, so that the mask is never the whole sequence by the whole sequence.
# Small groups waste little on masked keys; large ones keep a GPU busy.
QUERIES_PER_GROUP = {"cpu": 96, "accelerator": 1024}
MOST_KEYS_KEPT_FOR_BACKWARD = 4096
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
    roots: Tensor  # [A], the first row of each one's history
    context_positions: Tensor  # [T]
    context_ends: Tensor  # [T], as a batch's `ends`

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def within(cls, batch: Batch, rows: Tensor) -> Self:
        return cls(rows, batch.positions[rows], batch.roots[rows], batch.positions, batch.ends)

    @classmethod
    def after(cls, context: KeysValues) -> Self:
        """The one anchor of decoding, which follows all of the context."""
        count = len(context.keys)
        rows = torch.arange(count + 1, device=context.keys.device)
        return cls(rows[-1:], rows[-1:], rows[:1], rows, torch.full_like(rows, count + 1))

    def context_of(self, drafts: slice, window: int | None) -> slice:
        """The rows that hold all that these drafts can see."""
        rows, positions, roots = (each[drafts] for each in self._on_the_host)
        skipped = (positions - window).clip(min=0) if window else 0
        return slice(int((roots + skipped).min()), int(rows[-1]))

    @cached_property
    def _on_the_host(self) -> NDArray[np.int64]:
        """For slicing without waiting on a GPU."""
        return torch.stack([self.rows, self.positions, self.roots]).cpu().numpy()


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
        out: Tensor = self.o_proj(self.mix(x, positions, anchors, context, own))
        return out

    def mix(
        self, x: Tensor, positions: Tensor, anchors: Anchors, context: KeysValues, own: KeysValues
    ) -> Tensor:
        """What the heads gather, side by side."""
        queries = self.rotate(self.q_norm(self._heads(self.q_proj(x))), positions)
        queries = queries.to(context.keys.dtype)
        usual = QUERIES_PER_GROUP["cpu" if x.is_cpu else "accelerator"]
        size = max((self.queries_per_group or usual) // x.shape[1], 1)
        groups = zip(queries.split(size), *(part.split(size) for part in own), strict=True)
        mixed = [
            self._attend_group(group, KeysValues(*group_own), anchors, number * size, context)
            for number, (group, *group_own) in enumerate(groups)
        ]
        return torch.cat(mixed).flatten(-2)

    def _heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self.head_dim))

    def _attend_group(
        self, queries: Tensor, own: KeysValues, anchors: Anchors, first: int, context: KeysValues
    ) -> Tensor:
        drafts = slice(first, first + len(queries))
        rows = anchors.context_of(drafts, self.window)

        def attend() -> Tensor:
            mask = self._visible(anchors, drafts, rows, queries.shape[1], own.keys.shape[1])
            seen = KeysValues(*(part[rows] for part in context))
            seen = seen.followed_by(KeysValues(*(part.flatten(0, 1) for part in own)))
            with sdpa_kernel(self.kernels):
                return _masked_attention(queries.flatten(0, 1), seen, mask).view_as(queries)

        if torch.is_grad_enabled() and rows.stop - rows.start > MOST_KEYS_KEPT_FOR_BACKWARD:
            recomputed: Tensor = checkpoint(attend, use_reentrant=False, preserve_rng_state=False)
            return recomputed
        return attend()

    def _visible(
        self, anchors: Anchors, drafts: slice, context: slice, queries: int, own: int
    ) -> Tensor:
        """[drafts * queries, context rows + drafts * own]"""
        device, anchor_rows = anchors.rows.device, anchors.rows[drafts, None, None]
        # All places are relative to the draft's anchor.
        query_at = torch.arange(own - queries, own, device=device)[:, None]
        own_at = torch.arange(own, device=device)

        is_earlier = torch.arange(context.start, context.stop, device=device) < anchor_rows
        sees_context = is_earlier & (anchor_rows < anchors.context_ends[context])
        sees_context = sees_context.expand(-1, queries, -1)
        sees_own = own_at <= (query_at if self.causal else torch.full_like(query_at, own))
        if self.window:
            context_at = anchors.context_positions[context] - anchors.positions[drafts, None, None]
            sees_context = sees_context & (query_at - context_at < self.window)
            sees_own &= (query_at - own_at).abs() < self.window
        same_draft = torch.eye(len(anchor_rows), dtype=torch.bool, device=device)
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
