"""Samples packed end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..cache import Packed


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
    def of(cls, parts: Sequence[Packed], dtype: torch.dtype, seed: int = 0) -> Self:
        """`parts` has one entry a cache, and so never none, though they may all be empty."""

        def joined(tensors: list[Tensor]) -> Tensor:
            return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

        lengths = joined([part.lengths for part in parts])
        input_ids = joined([part.input_ids for part in parts])
        starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
        positions = torch.arange(len(input_ids), device=input_ids.device) - starts
        return cls(
            ids=tuple(name for part in parts for name in part.ids),
            input_ids=input_ids,
            # Nothing predicts a first token. Clearing it also stops drafts at a sample's end.
            loss_mask=joined([part.loss_mask for part in parts]) & (positions > 0),
            positions=positions,
            taps=joined([part.taps.to(dtype) for part in parts]),
            final=joined([part.final.to(dtype) for part in parts]),
            seed=seed,
        )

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
