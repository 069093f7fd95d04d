"""`eval`: measures a drafter by speculating with it."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import torch

from ...core.console import Progress, warn
from ...core.devices import explaining_out_of_memory, name_of, pick_device
from ...core.errors import DraftcacheError, UsageError
from ...core.store import Location
from ...prep.options import SelectOptions
from ...prep.row_stream import Sources, open_rows
from ...prep.rows import Rejected
from ...prep.templates.chat import ChatTemplate
from ..options import EvalOptions
from .calibration import Calibration
from .decode import Greedy, Rule, Sampling, Speculator, retrace
from .pair import Pair, load_pair, open_pair
from .prompts import Dialogue, held_out_dialogues, source_dialogues

_HELD_OUT_SAMPLES = 50


class EvalSummary(msgspec.Struct, frozen=True, kw_only=True):
    acceptance_length: float
    """Tokens gained by one pass of the verifier: 1 + accepted drafts / rounds, as vLLM counts."""
    acceptance_by_position: tuple[float, ...]
    """The share of rounds that were accepted up to each drafted token."""
    acceptance_by_category: dict[str, float]
    confidence: Calibration | None
    """None for a drafter that has no confidence head."""
    matches_verifier: bool | None
    """Whether greedy output is the verifier's own, near-ties apart. None above temperature 0."""
    made_for_verifier: bool | None
    """Whether the drafter was trained for this very verifier. None if it doesn't say."""
    near_ties: int
    """Tokens where 16-bit rounding chose between two all but equal logits."""
    faults: tuple[str, ...]
    prompts: int
    refused: int
    """Conversations that were left out, from the first prompt that the template refused."""
    rounds: int
    generated_tokens: int
    tokens_per_second: float
    tokens_per_second_without_drafter: float
    compute_dtype: str


def evaluate(
    drafter: Location,
    prompts: Sources | None = None,
    options: EvalOptions | None = None,
    *,
    selection: SelectOptions | None = None,
) -> EvalSummary:
    """Decode with a run or a checkpoint, on these prompts or on the run's held-out ones."""
    options = options or EvalOptions()
    selection = selection or SelectOptions()
    if isinstance(prompts, list | tuple) and not prompts:
        prompts = None
    if (options.chat_template or options.template_args) and prompts is None:
        raise UsageError(
            "Held-out prompts are stored as the run's own template rendered them.",
            "Give --prompts, or leave out --chat-template and --template-arg.",
        )
    device = pick_device(options.device)
    with explaining_out_of_memory("Free some memory, or make more GPUs visible."):
        # All that is quick to find out comes first, so that a mistake shows before weights load.
        pair = open_pair(drafter, options)
        dialogues = _dialogues(pair, prompts, selection)
        verifier, module = load_pair(pair, options, device)
    rule: Rule = Greedy()
    if options.temperature:
        generator = torch.Generator(verifier.device).manual_seed(options.sampling_seed)
        rule = Sampling(options.temperature, generator)
    count, stops = options.draft_tokens or module.depth, pair.template.stop_token_ids
    with (
        Progress("Decoding", len(dialogues), "conversations") as progress,
        explaining_out_of_memory(
            "Use shorter prompts, free some memory, or make more GPUs visible."
        ),
    ):
        trial = _Trial(Speculator(verifier, module, rule, count, stops), options.max_new_tokens)
        for dialogue in dialogues:
            trial.run(dialogue, strict=selection.strict)
            progress.advance(detail=f"acceptance length {_length(trial.accepted):.2f}")
    return trial.summary(pair.saved.was_made_for(pair.verifier))


def _dialogues(pair: Pair, prompts: Sources | None, selection: SelectOptions) -> list[Dialogue]:
    if prompts is not None:
        template = ChatTemplate(pair.tokenizer, pair.template)
        return source_dialogues(open_rows(prompts, selection), template, pair.tokenizer)
    remedy = "Give a file or a data set with --prompts."
    if selection != SelectOptions(limit=selection.limit):
        raise UsageError(
            "Of the options that select rows, held-out prompts take only --limit.", remedy
        )
    samples = pair.run.held_out() if pair.run else []
    if not samples:
        raise UsageError("This drafter comes with no held-out prompts.", remedy)
    return held_out_dialogues(samples, selection.limit or _HELD_OUT_SAMPLES)


@dataclass
class _Trial:
    """Answers each prompt twice, with the drafter and without, and keeps count."""

    speculator: Speculator
    max_new_tokens: int
    accepted: list[int] = field(default_factory=list)
    by_category: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    forecasts: list[tuple[float, bool]] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    near_ties: int = 0
    prompts: int = 0
    refused: int = 0
    tokens: int = 0
    seconds_with: float = 0.0
    seconds_without: float = 0.0

    def __post_init__(self) -> None:
        self.speculator.answer([0], 2)  # A first pass is slow, and would count against the drafter.

    def run(self, dialogue: Dialogue, *, strict: bool) -> None:
        try:
            dialogue.run(lambda prompt: self._ask(dialogue, prompt))
        except Rejected as refusal:
            if strict:
                raise DraftcacheError(
                    f"{dialogue.name!r} can't be asked. {refusal.cause}",
                    "Mend that row, or leave --strict out to skip it.",
                ) from refusal
            self.refused += 1
            warn(f"The rest of {dialogue.name!r} is left out. {refusal.cause}")

    def _ask(self, dialogue: Dialogue, prompt: list[int]) -> list[int]:
        started = time.perf_counter()
        answer = self.speculator.answer(prompt, self.max_new_tokens)
        speculated = time.perf_counter()
        disagreements = retrace(self.speculator.verifier, prompt, answer.tokens)
        self.seconds_with += speculated - started
        self.seconds_without += time.perf_counter() - speculated
        self.prompts += 1
        self.tokens += len(answer.tokens)
        self.accepted += answer.accepted
        self.forecasts += answer.forecasts
        if dialogue.category is not None and answer.accepted:
            self.by_category[dialogue.category] += answer.accepted
        if isinstance(self.speculator.rule, Greedy):
            self.near_ties += sum(each.is_near_tie for each in disagreements)
            self.faults += (
                f"{dialogue.name!r}, token {each.position}: {each.gap:.3g} below the top logit"
                for each in disagreements
                if not each.is_near_tie
            )
        return answer.tokens

    def summary(self, made_for_verifier: bool | None) -> EvalSummary:
        rounds = len(self.accepted)
        if not rounds:
            raise DraftcacheError(
                f"Nothing was drafted: none of {self.prompts:,} answers went past its first token.",
                "Use prompts that the verifier answers at some length.",
            )
        return EvalSummary(
            acceptance_length=_length(self.accepted),
            acceptance_by_position=tuple(
                sum(count > position for count in self.accepted) / rounds
                for position in range(self.speculator.draft_tokens)
            ),
            acceptance_by_category={
                category: _length(counts) for category, counts in sorted(self.by_category.items())
            },
            confidence=Calibration.of(self.forecasts) if self.forecasts else None,
            matches_verifier=not self.faults if isinstance(self.speculator.rule, Greedy) else None,
            made_for_verifier=made_for_verifier,
            near_ties=self.near_ties,
            faults=tuple(self.faults),
            prompts=self.prompts,
            refused=self.refused,
            rounds=rounds,
            generated_tokens=self.tokens,
            tokens_per_second=self.tokens / self.seconds_with,
            tokens_per_second_without_drafter=self.tokens / self.seconds_without,
            compute_dtype=name_of(self.speculator.verifier.dtype),
        )


def _length(accepted: Sequence[int]) -> float:
    return 1 + sum(accepted) / max(len(accepted), 1)
