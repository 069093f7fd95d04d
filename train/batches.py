"""Samples packed end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..cache import Sample


@dataclass(frozen=True)
class Layout:
    """The shape and dtype of every batch of a run, an empty one's included."""

    taps: int
    hidden_size: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Batch:
    ids: tuple[str, ...]
    input_ids: Tensor  # [T]
    loss_mask: Tensor  # [T], unshifted, and false on each sample's first token
    positions: Tensor  # [T], from 0 in each sample
    taps: Tensor  # [T, K, H]
    final: Tensor  # [T, H]
    seed: int

    @classmethod
    def of(cls, samples: Sequence[Sample], layout: Layout, seed: int = 0) -> Self:
        def joined(parts: list[Tensor], dtype: torch.dtype, *row: int) -> Tensor:
            return torch.cat([torch.empty(0, *row, dtype=dtype), *(p.to(dtype) for p in parts)])

        positions = joined([torch.arange(len(each.input_ids)) for each in samples], torch.int64)
        return cls(
            ids=tuple(each.id for each in samples),
            input_ids=joined([each.input_ids for each in samples], torch.int64),
            # Nothing predicts a first token. Clearing it also stops drafts at a sample's end.
            loss_mask=joined([each.loss_mask for each in samples], torch.bool) & (positions > 0),
            positions=positions,
            taps=joined([s.taps for s in samples], layout.dtype, layout.taps, layout.hidden_size),
            final=joined([each.final for each in samples], layout.dtype, layout.hidden_size),
            seed=seed,
        )

    def to(self, device: torch.device) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{k: v.to(device) for k, v in values.items() if torch.is_tensor(v)})

    @cached_property
    def anchors(self) -> Tensor:
        """The rows that a server would draft from: generated tokens that another follows."""
        return (self.loss_mask[:-1] & self.loss_mask[1:]).nonzero()[:, 0]

    def some_anchors(self, count: int) -> Tensor:
        """A uniform draw without replacement, the same on any device and after any restart."""
        order = torch.randperm(
            len(self.anchors), generator=torch.Generator().manual_seed(self.seed)
        )
        return self.anchors[order[:count].sort().values.to(self.anchors.device)]

    def rows_from(self, anchors: Tensor, depth: int) -> Tensor:
        """[A, depth]: each anchor's row and those after it, held inside the batch."""
        rows = anchors[:, None] + torch.arange(depth, device=anchors.device)
        return rows.clamp(max=len(self.input_ids) - 1)

    def drafted_in_answer(self, anchors: Tensor, depth: int) -> Tensor:
        """[A, depth]: whether the token at anchor + 1 + k is still in the anchor's answer."""
        predicts_supervised = self.loss_mask.roll(-1)
        return predicts_supervised[self.rows_from(anchors, depth)].cumprod(dim=1).bool()
