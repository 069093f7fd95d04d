"""`eval`: measures a drafter by speculating with it."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch

from ...core.console import Progress, warn
from ...core.devices import compute_dtype, explaining_out_of_memory, name_of, pick_device
from ...core.errors import DraftcacheError, UsageError
from ...core.store import Location
from ...prep.options import SelectOptions
from ...prep.row_stream import Sources, open_rows
from ...prep.rows import Rejected
from ...prep.templates.chat import ChatTemplate
from ...prep.templates.spec import overridden, template_spec
from ...verifier.describe import describe_verifier
from ...verifier.files import ModelNotFound, resolve_model
from ...verifier.info import VerifierInfo
from ...verifier.loading import load_model
from ...verifier.read_weights import weights_of_model
from ...verifier.tokenizer import load_tokenizer, tokenizer_from_files
from ..drafters import drafter_class
from ..drafters.base import Drafter
from ..formats.load import named_verifier, open_drafter, open_run
from ..options import EvalOptions
from ..run.folder import Run
from .decode import Greedy, Rule, Sampling, Speculator, retrace
from .prompts import Dialogue, held_out_dialogues, source_dialogues
from .verifier import Verifier

_HELD_OUT_SAMPLES = 50


class EvalSummary(msgspec.Struct, frozen=True, kw_only=True):
    acceptance_length: float
    """Tokens gained by one pass of the verifier: 1 + accepted drafts / rounds, as vLLM counts."""
    acceptance_by_position: tuple[float, ...]
    """The share of rounds that were accepted up to each drafted token."""
    acceptance_by_category: dict[str, float]
    matches_verifier: bool | None
    """Whether greedy output is the verifier's own, near-ties apart. None above temperature 0."""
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
    if (options.chat_template or options.template_args) and not prompts:
        raise UsageError(
            "Held-out prompts are stored as the run's own template rendered them.",
            "Give --prompts, or leave out --chat-template and --template-arg.",
        )
    pairing = Pairing(drafter, options)
    dialogues = _dialogues(pairing, prompts, selection)
    verifier, module = pairing.load()
    rule: Rule = Greedy()
    if options.temperature:
        generator = torch.Generator(verifier.device).manual_seed(options.sampling_seed)
        rule = Sampling(options.temperature, generator)
    count, stops = options.draft_tokens or module.depth, pairing.template.stop_token_ids
    trial = _Trial(Speculator(verifier, module, rule, count, stops), options.max_new_tokens)
    with (
        Progress("Decoding", len(dialogues), "conversations") as progress,
        explaining_out_of_memory("Use shorter prompts, or make more GPUs visible."),
    ):
        for dialogue in dialogues:
            trial.run(dialogue, strict=selection.strict)
            progress.advance(detail=f"acceptance length {_length(trial.accepted):.2f}")
    return trial.summary()


class Pairing:
    """All that is quick to find out comes first, so that a mistake shows before weights load."""

    def __init__(self, location: Location, options: EvalOptions) -> None:
        self._options = options
        self._device = pick_device(options.device)
        self.run = open_run(location)
        trust = options.trust_remote_code
        if self.run:
            self.info = _verifier_of(self.run, options)
            self.tokenizer = tokenizer_from_files(
                self.run.verifier_files(), trust_remote_code=trust
            )
            self.template = self.run.manifest.template
        else:
            model = resolve_model(_verifier_named(location, options))
            self.info = describe_verifier(model, trust)[0]
            self.tokenizer = load_tokenizer(model, trust_remote_code=trust)
            self.template = template_spec(self.tokenizer, model)
        self.template = overridden(self.template, options.chat_template, options.template_args)
        self.saved = open_drafter(location, self.info)

    def load(self) -> tuple[Verifier, Drafter[Any]]:
        device, saved = self._device, self.saved
        precision = self._options.compute_dtype or ("float32" if device.type == "cpu" else None)
        dtype = compute_dtype(device, self.info.dtype, asked=precision)
        trust = self._options.trust_remote_code
        model = load_model(self.info.files, device, dtype, trust)
        verifier = Verifier(model, saved.config.taps)
        shared = None if self.run else weights_of_model(model, self.info, trust)
        drafter = drafter_class(saved.drafter).restored(saved.config, saved.tensors, shared)
        return verifier, drafter.to(verifier.device, dtype).requires_grad_(False)


def _dialogues(
    pairing: Pairing, prompts: Sources | None, selection: SelectOptions
) -> list[Dialogue]:
    if prompts:
        template = ChatTemplate(pairing.tokenizer, pairing.template)
        return source_dialogues(open_rows(prompts, selection), template, pairing.tokenizer)
    remedy = "Give a file or a data set with --prompts."
    if selection != SelectOptions(limit=selection.limit):
        raise UsageError(
            "Of the options that select rows, held-out prompts take only --limit.", remedy
        )
    samples = pairing.run.held_out() if pairing.run else []
    if not samples:
        raise UsageError("This drafter comes with no held-out prompts.", remedy)
    return held_out_dialogues(samples[: selection.limit or _HELD_OUT_SAMPLES])


@dataclass
class _Trial:
    """Answers each prompt twice, with the drafter and without, and keeps count."""

    speculator: Speculator
    max_new_tokens: int
    accepted: list[int] = field(default_factory=list)
    by_category: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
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

    def summary(self) -> EvalSummary:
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
            matches_verifier=not self.faults if isinstance(self.speculator.rule, Greedy) else None,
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


def _verifier_named(location: Location, options: EvalOptions) -> str:
    if model := named_verifier(location) if options.model is None else options.model:
        return model
    raise UsageError(f"{location} doesn't name its verifier.", "Give it with --model.")


def _verifier_of(run: Run, options: EvalOptions) -> VerifierInfo:
    recorded = run.manifest.verifier
    model = resolve_model(options.model) if options.model else recorded.files
    name = model.name
    try:
        found = describe_verifier(model, options.trust_remote_code)[0]
    except ModelNotFound as error:
        remedy = (
            error.remedy if options.model else "If the verifier has moved, give it with --model."
        )
        raise ModelNotFound(error.cause, remedy) from error
    if found.is_same(recorded):
        return found
    if not options.model:
        raise DraftcacheError(
            f"{name} has changed since {run.store} was trained on its states.",
            "Give the verifier with --model: the original, or this one to go on regardless.",
        )
    warn(f"{name} may not be the verifier that {run.store} was trained for: {recorded.model}.")
    return found
