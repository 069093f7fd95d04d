"""Draft, verify, keep what was right."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..drafters.base import Context, Drafter
from .acceptance import Rule
from .verifier import Verifier


class Answer(NamedTuple):
    tokens: list[int]
    accepted: list[int]
    """For each round, how many drafted tokens the verifier accepted."""


@dataclass(frozen=True)
class Speculator:
    verifier: Verifier
    drafter: Drafter[Any]
    rule: Rule
    draft_tokens: int
    stop_tokens: Collection[int]

    @torch.inference_mode()
    def answer(self, prompt: Sequence[int], max_new_tokens: int) -> Answer:
        verifier, rule = self.verifier, self.rule
        verifier.reset()
        prompt_ids = torch.tensor(prompt, device=verifier.device)
        logits, taps = verifier.read(prompt_ids)
        anchor = rule.choose(logits)
        context = self._remember(None, taps, torch.cat([prompt_ids[1:], anchor]))

        tokens, accepted = anchor.tolist(), []
        while len(tokens) < max_new_tokens and tokens[-1] not in self.stop_tokens:
            drafted = self.drafter.propose(
                context, taps[-1:], anchor, self.draft_tokens, rule.draft
            )
            logits, taps = verifier.try_out(torch.cat([anchor, drafted]))
            settled = rule.settle(drafted, logits)
            # Both caches now hold the accepted rows alone. The last settled token is not yet read.
            verifier.keep(len(settled))
            taps, anchor = taps[: len(settled)], settled[-1:]
            context = self._remember(context, taps, settled)
            tokens += self._up_to_stop(settled.tolist())
            accepted.append(len(settled) - 1)
        return Answer(tokens[:max_new_tokens], accepted)

    def _remember(self, context: Context | None, taps: Tensor, following: Tensor) -> Context:
        start = len(context[0].keys) if context else 0
        positions = torch.arange(start, start + len(taps), device=taps.device)
        added = self.drafter.remember(taps, following, positions)
        if context is None:
            return added
        return [old.followed_by(new) for old, new in zip(context, added, strict=True)]

    def _up_to_stop(self, tokens: list[int]) -> list[int]:
        stops = (at + 1 for at, token in enumerate(tokens) if token in self.stop_tokens)
        return tokens[: next(stops, None)]
