"""Draft, verify, keep what was right."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..drafters.base import Drafter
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
        verifier, drafter, rule = self.verifier, self.drafter, self.rule
        verifier.reset()
        prompt_ids = torch.tensor(prompt, device=verifier.device)
        logits, taps = verifier.read(prompt_ids)
        anchor = rule.choose(logits)
        positions = torch.arange(len(prompt), device=verifier.device)
        context = drafter.remember(taps, torch.cat([prompt_ids[1:], anchor]), positions)

        tokens, accepted = anchor.tolist(), []
        while len(tokens) < max_new_tokens and tokens[-1] not in self.stop_tokens:
            drafted = drafter.propose(context, taps[-1:], anchor, self.draft_tokens, rule.draft)
            logits, taps = verifier.try_out(torch.cat([anchor, drafted]))
            settled = rule.settle(drafted, logits)

            # Both caches keep the anchor and the accepted drafts. The next anchor is not yet read.
            kept = len(settled)
            verifier.keep(kept)
            taps, anchor = taps[:kept], settled[-1:]
            positions = positions[-1] + 1 + torch.arange(kept, device=verifier.device)
            added = drafter.remember(taps, settled, positions)
            context = [old.followed_by(new) for old, new in zip(context, added, strict=True)]
            tokens += self._up_to_stop(settled.tolist())
            accepted.append(kept - 1)
        return Answer(tokens[:max_new_tokens], accepted)

    def _up_to_stop(self, tokens: list[int]) -> list[int]:
        stops = (at + 1 for at, token in enumerate(tokens) if token in self.stop_tokens)
        return tokens[: next(stops, None)]
