"""A tokenizer and its chat template: prompts as a server builds them, and exact loss masks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from ...core.errors import DraftcacheError
from ...verifier.tokenizer import Tokenizer
from ..conversation import Message, is_supervised
from ..rows import Rejected
from . import probes
from .answer_spans import TurnRenderer, learn_endings
from .capabilities import END_THINK, THINK, TemplateCapabilities, probe_capabilities
from .jinja import ANOTHER_TEMPLATE
from .multi_turn import MultiTurnRenderer, Transcript
from .render import Renderer, Tools
from .spec import TemplateSpec
from .tokenize import Encoder

SPLIT_BY_TEMPLATE = "split where the template rewrites history"
SPLIT_BY_TOKENIZER = "split where an answer's edge merges with the prompt"
EDGES_KEPT = "earlier answers tokenized apart from their prompts"
SYSTEM_DROPPED = "a system prompt that the template can't show"
TOOLS_DROPPED = "tool definitions that the template can't show"


@dataclass
class MaskedSample:
    input_ids: list[int] = field(default_factory=list)
    loss_mask: bytearray = field(default_factory=bytearray)

    def extend(self, ids: list[int], *, supervised: bool) -> None:
        self.input_ids += ids
        self.loss_mask += bytes([supervised]) * len(ids)


class ChatTemplate:
    """Both methods raise `Rejected` for a conversation that the template can't express."""

    def __init__(self, tokenizer: Tokenizer, spec: TemplateSpec) -> None:
        if spec.text is None:
            raise no_template_error()
        self._tokenizer, self._spec = tokenizer, spec
        tokens = tokenizer.special_tokens_map
        self._renderers = [Renderer(spec.text, spec, tokens, None)]
        if spec.tool_text:
            self._renderers.append(Renderer(spec.tool_text, spec, tokens, probes.TOOLS))
        self._plain = _Masker(self._renderers[0], tokenizer, spec)

    def prompt_ids(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        """What a server gives the model, to have it answer these messages."""
        return (self._with_tools if tools else self._plain).prompt_ids(messages, tools or None)

    def samples(
        self, messages: Sequence[Message], tools: Tools = None
    ) -> tuple[list[MaskedSample], set[str]]:
        """Samples that supervise each answer once, and the names of the repairs that it took."""
        return (self._with_tools if tools else self._plain).samples(messages, tools or None)

    def warnings(self) -> list[str]:
        """Whatever suggests that the template doesn't belong to this model."""
        if self._plain.ends_on_a_stop_token:
            return []
        return [
            f"The chat template ends an answer with {self._plain.terminator!r}, which is "
            "supervised, but is not among the model's stop tokens."
        ]

    @cached_property
    def _with_tools(self) -> "_Masker":
        """Learnt at need, so that an unusable tool template costs only the rows with tools."""
        if not self._spec.tool_text:
            return self._plain
        try:
            return _Masker(self._renderers[-1], self._tokenizer, self._spec)
        except DraftcacheError as error:
            raise Rejected(
                "the template for tools is unusable", error.cause, ANOTHER_TEMPLATE
            ) from error


def no_template_error() -> DraftcacheError:
    return DraftcacheError(
        "The model's tokenizer has no chat template.",
        "Give one with --chat-template FILE, or use the model's instruction-tuned version.",
    )


class _Masker:
    """All that is learnt from one Jinja source."""

    def __init__(self, render: Renderer, tokenizer: Tokenizer, spec: TemplateSpec) -> None:
        self._render, self._capabilities = render, probe_capabilities(render)
        stops = [str(tokenizer.convert_ids_to_tokens(token)) for token in spec.stop_token_ids]
        tags = [token for token in tokenizer.get_added_vocab() if token.strip()]
        endings = learn_endings(render, self._capabilities, stops, [*tags, *stops])
        self.terminator = endings.text.generated
        self.ends_on_a_stop_token = self.terminator.endswith(tuple(stops))
        self._multi_turn = MultiTurnRenderer(TurnRenderer(render, self._capabilities, endings))
        (probe,) = self._multi_turn.transcripts([probes.ASKS, probes.ANSWERS], None)
        self._encoder = Encoder(tokenizer, probe.text)
        start, ordinary = probe.answers[0][0], probe.text.replace(probes.ANSWER, "the")
        self._always_merges = self._encoder.continuations(ordinary)(start, len(ordinary)) is None

    def prompt_ids(self, messages: Sequence[Message], tools: Tools) -> list[int]:
        written = [self._capabilities.write(message) for message in self._admit(messages)]
        return self._encoder.encode(self._render.prompt(written, tools))

    def samples(
        self, messages: Sequence[Message], tools: Tools
    ) -> tuple[list[MaskedSample], set[str]]:
        messages = _through_last_answer(messages)
        transcripts = self._multi_turn.transcripts(self._admit(messages), tools)
        samples = [sample for transcript in transcripts for sample in self._tokenize(transcript)]
        repairs = {repair for transcript in transcripts for repair in transcript.repairs}
        if len(transcripts) > 1:
            repairs.add(SPLIT_BY_TEMPLATE)
        if tools and not self._capabilities.shows_tools:
            repairs.add(TOOLS_DROPPED)
        if self._drops_a_system_message(messages, transcripts):
            repairs.add(SYSTEM_DROPPED)
        return samples, repairs

    def _drops_a_system_message(
        self, messages: Sequence[Message], transcripts: list[Transcript]
    ) -> bool:
        if messages and messages[0].role == "system" and not self._capabilities.shows_system:
            return True
        later = (each.content.strip() for each in messages[1:] if each.role == "system")
        return any(all(text not in transcript.text for transcript in transcripts) for text in later)

    def _admit(self, messages: Sequence[Message]) -> list[Message]:
        for message in messages:
            self._capabilities.check(message)
        return [
            _with_reasoning_apart(each, self._capabilities)
            for each in _with_results_linked(messages)
        ]

    def _tokenize(self, transcript: Transcript) -> Iterator[MaskedSample]:
        """An answer follows the very ids of its prompt, even if the two would merge as one text.

        A server tokenizes the next prompt afresh, merge and all, so a new sample starts there.
        Where every answer merges, that would split every conversation, so the ids run on instead.
        """
        continuation = self._encoder.continuations(transcript.text)
        sample, done, merged = MaskedSample(), 0, False
        for start, stop in transcript.answers:
            gap = continuation(done, start)
            if merged or gap is None:
                transcript.repairs.add(EDGES_KEPT if self._always_merges else SPLIT_BY_TOKENIZER)
            if (merged or gap is None) and not self._always_merges:
                yield sample
                sample, gap = MaskedSample(), self._encoder.encode(transcript.text[:start])
            elif gap is None:
                gap = self._encoder.fragment(transcript.text[done:start])
            answer = continuation(start, stop)
            merged = answer is None
            if answer is None:
                answer = self._encoder.fragment(transcript.text[start:stop])
            sample.extend(gap, supervised=False)
            sample.extend(answer, supervised=True)
            done = stop
        yield sample


def _through_last_answer(messages: Sequence[Message]) -> Sequence[Message]:
    """What comes after it is in no sample, and so is no reason to refuse the row."""
    ends = (place + 1 for place, message in enumerate(messages) if is_supervised(message))
    return messages[: max(ends, default=0)]


def _with_results_linked(messages: Sequence[Message]) -> Iterator[Message]:
    """A server's results name their calls. One that doesn't answers the first call that it can."""
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message.role == "assistant":
            waiting = list(message.tool_calls or ())
        call = next((each for each in waiting if _may_answer(message, each)), None)
        if call:
            waiting.remove(call)
        if call and message.tool_call_id is None:
            yield replace(message, tool_call_id=call.get("id"), name=call["function"]["name"])
        else:
            yield message


def _may_answer(message: Message, call: dict[str, Any]) -> bool:
    return (
        message.role == "tool"
        and message.tool_call_id in (None, call.get("id"))
        and message.name in (None, call["function"]["name"])
    )


def _with_reasoning_apart(message: Message, capabilities: TemplateCapabilities) -> Message:
    """Move an inline think block to `reasoning_content`, unless to the template it is mere text."""
    if message.role != "assistant" or message.reasoning_content:
        return message
    if capabilities.reasoning in ("inline", "unknown"):
        return message
    reasoning, closed, text = message.content.partition(END_THINK)
    # Where the prompt opens the block, a model's own output has only the closing tag.
    opened = reasoning.lstrip().startswith(THINK) or (
        closed and capabilities.reasoning == "after prompt"
    )
    if not (opened and (closed or message.finish_reason)):
        return message
    reasoning = reasoning.lstrip().removeprefix(THINK).strip("\n")
    return replace(
        message,
        content=text.lstrip("\n"),
        reasoning_content=reasoning if reasoning.strip() else None,
    )
