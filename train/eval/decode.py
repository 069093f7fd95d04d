"""Speculative decoding, the rules that accept a draft, and plain decoding to check it by."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..drafters.base import Drafter
from .verifier import Verifier

# A 16-bit verifier's logits move by a few roundings with the number of tokens that it reads.
_ROUNDINGS_IN_A_TIE = 3


class Greedy:
    def choose(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def draft(self, logits: Tensor) -> Tensor:
        return self.choose(logits)

    def accept(self, drafted: Tensor, logits: Tensor) -> Tensor:
        """The accepted drafts, then one token of the verifier's. logits: [drafted + 1, V]."""
        best = logits.argmax(-1)
        return best[: _leading(drafted == best[:-1]) + 1]


class Sampling:
    """Rejection sampling: whatever is drafted, the output has the verifier's distribution."""

    def __init__(self, temperature: float, generator: torch.Generator) -> None:
        self._temperature, self._generator = max(temperature, 1e-30), generator  # float32's range.
        self._drafted_from: list[Tensor] = []

    def choose(self, logits: Tensor) -> Tensor:
        return self._draw(self._probabilities(logits))

    def draft(self, logits: Tensor) -> Tensor:
        self._drafted_from.append(self._probabilities(logits))
        return self._draw(self._drafted_from[-1])

    def accept(self, drafted: Tensor, logits: Tensor) -> Tensor:
        p, q = self._probabilities(logits), torch.cat(self._drafted_from)
        self._drafted_from.clear()
        at = torch.arange(len(drafted), device=drafted.device), drafted
        luck = torch.rand(len(drafted), generator=self._generator, device=drafted.device)
        accepted = _leading(luck * q[at] < p[at])
        last = p[accepted]
        if accepted < len(drafted):
            unmet = (last - q[accepted]).clamp(min=0)
            last = unmet if unmet.any() else last  # It is empty only through rounding.
        return torch.cat([drafted[:accepted], self._draw(last[None])])

    def _probabilities(self, logits: Tensor) -> Tensor:
        return ((logits - logits.amax(-1, keepdim=True)) / self._temperature).softmax(-1)

    def _draw(self, weights: Tensor) -> Tensor:
        return torch.multinomial(weights, 1, generator=self._generator)[:, 0]


Rule = Greedy | Sampling


def _leading(flags: Tensor) -> int:
    return int(flags.cumprod(0).sum())


class Answer(NamedTuple):
    tokens: list[int]
    accepted: list[int]
    """For each round, how many drafted tokens the verifier accepted."""
    forecasts: list[tuple[float, bool]]
    """For each drafted token that got its turn: the drafter's confidence, and whether it passed."""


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
        context = drafter.context_kv(taps, torch.cat([prompt_ids[1:], anchor]), positions)

        tokens, accepted, forecasts = anchor.tolist(), [], list[tuple[float, bool]]()
        while len(tokens) < max_new_tokens and tokens[-1] not in self.stop_tokens:
            drafted, confidence = drafter.propose(
                context, taps[-1:], anchor, self.draft_tokens, rule.draft
            )
            logits, taps = verifier.verify(torch.cat([anchor, drafted]))
            gained = rule.accept(drafted, logits)

            # Both caches keep the anchor and the accepted drafts. The next anchor is not yet read.
            kept = len(gained)
            verifier.rollback(keep=kept)
            taps, anchor = taps[:kept], gained[-1:]
            positions = positions[-1] + 1 + torch.arange(kept, device=verifier.device)
            added = drafter.context_kv(taps, gained, positions)
            context = [old.followed_by(new) for old, new in zip(context, added, strict=True)]
            tokens += self._up_to_stop(gained.tolist())
            accepted.append(kept - 1)
            if confidence is not None:
                forecasts += ((c, at < kept - 1) for at, c in enumerate(confidence[:kept].tolist()))
        return Answer(tokens[:max_new_tokens], accepted, forecasts)

    def _up_to_stop(self, tokens: list[int]) -> list[int]:
        stops = (at + 1 for at, token in enumerate(tokens) if token in self.stop_tokens)
        return tokens[: next(stops, None)]


class Disagreement(NamedTuple):
    position: int
    gap: float
    """How far the answer's token lies below the verifier's top logit."""
    is_near_tie: bool


@torch.inference_mode()
def retrace(verifier: Verifier, prompt: Sequence[int], answer: Sequence[int]) -> list[Disagreement]:
    """Generate a token at a time, and find where greedy decoding would leave this answer.

    It then follows the answer all the same, so that a near-tie hides no later fault.
    """
    verifier.reset()
    unread, found = prompt, []
    for position, token in enumerate(answer):
        logits = verifier.read(torch.tensor(unread, device=verifier.device)).logits[0]
        if int(logits.argmax()) != token:
            top = float(logits.max())
            gap = top - float(logits[token])
            # An offset can bring the top logit near zero, and leave its noise as it was.
            rounding = torch.finfo(verifier.dtype).eps * max(abs(top), top - float(logits.median()))
            is_near_tie = verifier.dtype.itemsize == 2 and gap <= _ROUNDINGS_IN_A_TIE * rounding
            found.append(Disagreement(position, gap, is_near_tie))
        unread = [token]
    return found
