"""Continues a batch of prompts with `generate`, without carrying finished ones for long."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..model_loading import Model

# Roughly how many prompt tokens a model reads in the time that it writes one.
_READING_ADVANTAGE = 4


def continuations(
    model: Model,
    prompts: Sequence[list[int]],
    limit: int,
    stops: Sequence[int],
    sampling: dict[str, Any],
    each_step: Callable[[], None],
) -> list[list[int]]:
    """Each prompt's new tokens, up to and including the first stop token.

    `generate` runs every row until the longest is done. Not all kinds of cache can drop rows, so
    when that has cost more than reading the unfinished rows again, they start a new batch.
    """
    written: list[list[int]] = [[] for _ in prompts]
    active = list(range(len(prompts)))
    while active and (room := limit - len(written[active[0]])):
        ids, real = _left_padded([prompts[row] + written[row] for row in active])
        out = model.generate(
            input_ids=ids.to(model.device),
            attention_mask=real.to(model.device),
            max_new_tokens=room,
            eos_token_id=list(stops) or None,
            pad_token_id=stops[0] if stops else 0,
            stopping_criteria=[_Regroup(stops, each_step)],
            **sampling,
        )
        for row, tokens in zip(active, out[:, ids.shape[1] :].tolist(), strict=True):
            ends = (place + 1 for place, token in enumerate(tokens) if token in stops)
            written[row] += tokens[: next(ends, None)]
        active = [row for row in active if written[row][-1] not in stops]
    return written


class _Regroup:
    """A stopping criterion for the batch as a whole."""

    def __init__(self, stops: Sequence[int], each_step: Callable[[], None]) -> None:
        self._stops, self._each_step = stops, each_step
        self._wasted = 0

    def __call__(self, ids: Tensor, _: object, **__: object) -> Tensor:
        self._each_step()
        rows, length = ids.shape
        finished = sum(token in self._stops for token in ids[:, -1].tolist())
        self._wasted += finished
        pays = self._wasted * _READING_ADVANTAGE > (rows - finished) * length
        return torch.full([rows], pays, device=ids.device)


def _left_padded(rows: list[list[int]]) -> tuple[Tensor, Tensor]:
    """Padding repeats a row's first token, so that a repetition penalty finds nothing new."""
    gaps = [max(map(len, rows)) - len(row) for row in rows]
    ids = torch.tensor([row[:1] * gap + row for row, gap in zip(rows, gaps, strict=True)])
    return ids, (torch.arange(ids.shape[1]) >= torch.tensor(gaps)[:, None]).long()
