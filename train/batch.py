"""Samples packed end to end, with no padding.

The turns of a split chat form a tree: a sample has no rows for the history that it shares with the
one before it. Its own rows begin before its first answer, so a draft never crosses a branch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..cache import Packed


@dataclass(frozen=True)
class Batch:
    ids: tuple[str, ...]
    seed: int
    anchors: Tensor  # [A]: the rows to draft from, which are generated tokens that another follows
    input_ids: Tensor  # [T]
    loss_mask: Tensor  # [T], unshifted, and false on each sample's first row
    positions: Tensor  # [T], of each token in its sample
    owners: Tensor  # [T]: the number of each row's sample
    ends: Tensor  # [T]: a row is in the history of those after it, up to this one
    taps: Tensor  # [T, K, H]
    final: Tensor  # [T, H]

    @classmethod
    def of(
        cls, parts: Sequence[Packed], dtype: torch.dtype, seed: int = 0, shared: Sequence[int] = ()
    ) -> Self:
        """`parts` is never empty, though each may be. `shared` is the tokens that each lacks."""

        def joined(tensors: list[Tensor]) -> Tensor:
            return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

        lengths = joined([part.lengths for part in parts]).tolist()
        input_ids = joined([part.input_ids for part in parts])
        layout = _layout(lengths, shared or [0] * len(lengths))
        positions, owners, ends = layout.to(input_ids.device)
        # Nothing predicts a first token. Clearing it also stops drafts at a sample's end.
        loss_mask = joined([part.loss_mask for part in parts]) & (positions > 0)
        return cls(
            ids=tuple(name for part in parts for name in part.ids),
            seed=seed,
            anchors=(loss_mask[:-1] & loss_mask[1:]).nonzero()[:, 0],
            input_ids=input_ids,
            loss_mask=loss_mask,
            positions=positions,
            owners=owners,
            ends=ends,
            taps=joined([part.taps.to(dtype) for part in parts]),
            final=joined([part.final.to(dtype) for part in parts]),
        )

    @cached_property
    def roots(self) -> Tensor:
        """[T]: the first row of each one's history."""
        rows = torch.arange(len(self.positions), device=self.positions.device)
        return (rows * (self.positions == 0)).cummax(0).values

    def drawn(self, most: int | None, *, by_sample: bool = True) -> Self:
        """With a uniform draw of its anchors, the same on any device and after any restart."""
        if most is None:
            return self
        draws = torch.Generator().manual_seed(self.seed)
        shuffled = self.anchors[torch.randperm(len(self.anchors), generator=draws)]
        owners, order = (self.owners[shuffled] * by_sample).sort(stable=True)
        places = torch.arange(len(owners), device=owners.device)
        kept = order[places - torch.searchsorted(owners, owners) < most]
        return replace(self, anchors=shuffled[kept].sort().values)

    def pieces(self, count: int, depth: int) -> Iterator[Self]:
        """Shares of the anchors, each with the rows that it needs. Their losses add up to its."""
        if count == 1:
            yield self
            return
        for anchors in filter(len, self.anchors.tensor_split(count)):
            start = int(self.roots[anchors[0]])
            rows = slice(start, int(anchors[-1]) + depth + 1)
            by_row = ("input_ids", "loss_mask", "positions", "owners", "taps", "final")
            cut = {name: getattr(self, name)[rows] for name in by_row}
            yield replace(self, anchors=anchors - start, ends=self.ends[rows] - start, **cut)

    def excerpt(self, rows: int) -> Self:
        """That many of its rows, as two samples in which every token is drafted.

        States that are not finite become zeros: they are the training step's to report.
        """
        at = torch.arange(rows, device=self.input_ids.device)
        taken, lengths = at % len(self.input_ids), at.new_tensor([rows - rows // 3, rows // 3])
        taps, final = (each[taken].nan_to_num(0, 0, 0) for each in (self.taps, self.final))
        packed = Packed([], lengths, self.input_ids[taken], at >= 0, taps, final)
        return self.of([packed], taps.dtype)

    def rows_from(self, anchors: Tensor, depth: int) -> Tensor:
        """[A, depth]: each anchor's row and those after it, held inside the batch."""
        rows = anchors[:, None] + torch.arange(depth, device=anchors.device)
        return rows.clamp(max=len(self.input_ids) - 1)

    def drafted_in_answer(self, anchors: Tensor, depth: int) -> Tensor:
        """[A, depth]: whether the token at anchor + 1 + k is still in the anchor's answer."""
        predicts_supervised = self.loss_mask.roll(-1)
        return predicts_supervised[self.rows_from(anchors, depth)].cumprod(dim=1).bool()


def without_repeats(
    whole: Packed, rows: Tensor, continues: Sequence[bool]
) -> tuple[Packed, list[int]]:
    """What `Cache.packed_once` gave, less each sample's shared history, and how much that is.

    `continues` says which samples are of the same conversation as the one before.
    """
    lengths = whole.lengths.tolist()
    ids, masks = (each.cpu().split(lengths) for each in (whole.input_ids, whole.loss_mask))
    shared = [0] * len(lengths)
    for number in np.flatnonzero(continues):
        most = min(lengths[number - 1 : number + 1])
        is_history = (ids[number][:most] == ids[number - 1][:most]) & ~masks[number][:most]
        # One less: EAGLE-3's context has the token that follows each row, and a draft starts there.
        shared[number] = max(int(is_history.cumprod(0).sum()) - 1, 0)
    by_sample = torch.arange(len(rows)).split(lengths)
    own = torch.cat([places[skip:] for places, skip in zip(by_sample, shared, strict=True)])
    lengths_now = whole.lengths - whole.lengths.new_tensor(shared)
    tokens = whole.input_ids[own], whole.loss_mask[own]
    return Packed(
        whole.ids, lengths_now, *tokens, whole.taps[rows[own]], whole.final[rows[own]]
    ), shared


def _layout(lengths: list[int], shared: Sequence[int]) -> Tensor:
    """Each row's position, owner and end."""
    layout = positions, owners, ends = np.empty((3, sum(lengths)), np.int64)
    path, stop = np.arange(0), 0
    for number, (length, skipped) in enumerate(zip(lengths, shared, strict=True)):
        own = np.arange(stop, stop := stop + length)
        path = np.concatenate([path[:skipped], own])
        positions[own], owners[own], ends[path] = skipped + np.arange(length), number, stop
    return torch.from_numpy(layout)
