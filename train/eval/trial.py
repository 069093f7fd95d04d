"""Answers each prompt twice, with the drafter and without, and keeps count."""

import time
from dataclasses import dataclass, field

from msgspec.structs import asdict

from ...core.devices import name_of
from ...core.errors import DraftcacheError
from .acceptance import Acceptance, Rounds
from .calibration import Calibration
from .decode import Greedy, Speculator, retrace
from .prompts import Dialogue
from .summary import EvalSummary


@dataclass
class Trial:
    speculator: Speculator
    max_new_tokens: int
    answers: list[Rounds] = field(default_factory=list)
    forecasts: list[tuple[float, bool]] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    near_ties: int = 0
    tokens: int = 0
    seconds_with: float = 0.0
    seconds_without: float = 0.0

    def __post_init__(self) -> None:
        self.speculator.answer([0], 2)  # A first pass is slow, and would count against the drafter.

    def ask(self, dialogue: Dialogue, prompt: list[int]) -> list[int]:
        started = time.perf_counter()
        answer = self.speculator.answer(prompt, self.max_new_tokens)
        speculated = time.perf_counter()
        disagreements = retrace(self.speculator.verifier, prompt, answer.tokens)
        self.seconds_with += speculated - started
        self.seconds_without += time.perf_counter() - speculated
        self.tokens += len(answer.tokens)
        depth = self.speculator.draft_tokens
        self.answers.append(Rounds.of(dialogue.name, dialogue.category, answer.accepted, depth))
        self.forecasts += answer.forecasts
        if isinstance(self.speculator.rule, Greedy):
            self.near_ties += sum(each.is_near_tie for each in disagreements)
            self.faults += (
                f"{dialogue.name!r}, token {each.position}: {each.gap:.3g} below the top logit"
                for each in disagreements
                if not each.is_near_tie
            )
        return answer.tokens

    def summary(self, made_for_verifier: bool | None, refused: int) -> EvalSummary:
        if not any(each.count for each in self.answers):
            raise DraftcacheError(
                f"Nothing was drafted: none of {len(self.answers):,} answers went past its "
                "first token.",
                "Use prompts that the verifier answers at some length.",
            )
        return EvalSummary(
            **asdict(Acceptance.of(self.answers)),
            confidence=Calibration.of(self.forecasts) if self.forecasts else None,
            matches_verifier=not self.faults if isinstance(self.speculator.rule, Greedy) else None,
            made_for_verifier=made_for_verifier,
            near_ties=self.near_ties,
            faults=tuple(self.faults),
            prompts=len(self.answers),
            refused=refused,
            generated_tokens=self.tokens,
            tokens_per_second=self.tokens / self.seconds_with,
            tokens_per_second_without_drafter=self.tokens / self.seconds_without,
            compute_dtype=name_of(self.speculator.verifier.dtype),
        )
