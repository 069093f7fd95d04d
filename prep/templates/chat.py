"""A tokenizer and its chat template: prompts as a server builds them, and exact loss masks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...core.errors import DraftcacheError
from ..conversation import Message
from ..tokenizer import Tokenizer
from . import probes
from .dialect import END_THINK, THINK, Dialect, learn_dialect
from .encoding import Encoder
from .endings import learn_endings
from .rendering import Renderer, Tools
from .spec import TemplateSpec
from .threads import Thread, Threader
from .turns import Turns

SPLIT_BY_TEMPLATE = "split where the template rewrites history"
SPLIT_BY_TOKENIZER = "split where an answer's edge merges with the prompt"
SYSTEM_DROPPED = "a system prompt that the template can't show"
TOOLS_DROPPED = "tool definitions that the template can't show"


@dataclass
class Sample:
    input_ids: list[int] = field(default_factory=list)
    loss_mask: bytearray = field(default_factory=bytearray)

    def extend(self, ids: list[int], *, supervised: bool) -> None:
        self.input_ids += ids
        self.loss_mask += bytes([supervised]) * len(ids)


class ChatTemplate:
    """Both methods raise `Refusal` for a conversation that the template can't express."""

    def __init__(self, tokenizer: Tokenizer, spec: TemplateSpec) -> None:
        if spec.text is None:
            raise no_template_error()
        self._plain = _Masker(spec.text, tokenizer, spec)
        self._with_tools = (
            _Masker(spec.tool_text, tokenizer, spec) if spec.tool_text else self._plain
        )
        self._spec = spec

    def prompt_ids(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        """What a server gives the model, to have it answer these messages."""
        return (self._with_tools if tools else self._plain).prompt_ids(messages, tools or None)

    def samples(
        self, messages: Sequence[Message], tools: Tools = None
    ) -> tuple[list[Sample], set[str]]:
        """Samples that supervise each answer once, and the names of the repairs that it took."""
        return (self._with_tools if tools else self._plain).samples(messages, tools or None)

    def warnings(self) -> list[str]:
        """Whatever suggests that the template and its arguments don't belong to this model."""
        known = self._plain.render.variables() | self._with_tools.render.variables()
        found = [
            f"The chat template never reads {name}, so that --template-arg changes nothing."
            for name in self._spec.arguments
            if name not in known
        ]
        if not self._plain.ends_on_a_stop_token:
            found.append(
                f"The chat template ends an answer with {self._plain.terminator!r}, which is "
                "supervised, but is not among the model's stop tokens."
            )
        return found


def no_template_error() -> DraftcacheError:
    return DraftcacheError(
        "The model's tokenizer has no chat template.",
        "Give one with --chat-template FILE, or use the model's instruction-tuned version.",
    )


class _Masker:
    """All that is learnt from one Jinja source."""

    def __init__(self, text: str, tokenizer: Tokenizer, spec: TemplateSpec) -> None:
        self.render = Renderer(text, spec, tokenizer.special_tokens_map)
        self._dialect = learn_dialect(self.render)
        stops = [str(tokenizer.convert_ids_to_tokens(token)) for token in spec.stop_token_ids]
        tags = [token for token in tokenizer.get_added_vocab() if token.strip()]
        endings = learn_endings(self.render, self._dialect, stops, [*tags, *stops])
        self.terminator = endings.text.generated
        self.ends_on_a_stop_token = self.terminator.endswith(tuple(stops))
        self._threader = Threader(Turns(self.render, self._dialect, endings))
        (probe,) = self._threader.threads([probes.ASKS, probes.ANSWERS], None)
        self._encoder = Encoder(tokenizer, probe.text)
        start, ordinary = probe.answers[0][0], probe.text.replace(probes.ANSWER, "the")
        self._always_merges = self._encoder.continuations(ordinary)(start, len(ordinary)) is None

    def prompt_ids(self, messages: Sequence[Message], tools: Tools) -> list[int]:
        written = [self._dialect.write(message) for message in self._admit(messages)]
        return self._encoder.encode(self.render.prompt(written, tools))

    def samples(self, messages: Sequence[Message], tools: Tools) -> tuple[list[Sample], set[str]]:
        threads = self._threader.threads(self._admit(messages), tools)
        samples = [sample for thread in threads for sample in self._tokenize(thread)]
        repairs = {repair for thread in threads for repair in thread.repairs}
        if len(threads) > 1:
            repairs.add(SPLIT_BY_TEMPLATE)
        if len(samples) > len(threads):
            repairs.add(SPLIT_BY_TOKENIZER)
        if tools and not self._dialect.shows_tools:
            repairs.add(TOOLS_DROPPED)
        if not self._dialect.shows_system and any(each.role == "system" for each in messages):
            repairs.add(SYSTEM_DROPPED)
        return samples, repairs

    def _admit(self, messages: Sequence[Message]) -> list[Message]:
        for message in messages:
            self._dialect.check(message)
        return [_with_reasoning_apart(message, self._dialect) for message in messages]

    def _tokenize(self, thread: Thread) -> Iterator[Sample]:
        """An answer follows the very ids of its prompt, even if the two would merge as one text.

        A server tokenizes the next prompt afresh, merge and all, so a new sample starts there.
        Where every answer merges, that would split every conversation, so the ids run on instead.
        """
        continuation = self._encoder.continuations(thread.text)
        sample, done, merged = Sample(), 0, False
        for start, stop in thread.answers:
            gap = continuation(done, start)
            if (merged or gap is None) and not self._always_merges:
                yield sample
                sample, gap = Sample(), self._encoder.encode(thread.text[:start])
            elif gap is None:
                gap = self._encoder.fragment(thread.text[done:start])
            answer = continuation(start, stop)
            merged = answer is None
            if answer is None:
                answer = self._encoder.fragment(thread.text[start:stop])
            sample.extend(gap, supervised=False)
            sample.extend(answer, supervised=True)
            done = stop
        yield sample


def _with_reasoning_apart(message: Message, dialect: Dialect) -> Message:
    """Move an inline think block to `reasoning_content`, unless to the template it is mere text."""
    if message.role != "assistant" or message.reasoning_content:
        return message
    if dialect.reasoning in ("inline", "unknown"):
        return message
    reasoning, closed, text = message.content.partition(END_THINK)
    # Where the prompt opens the block, a model's own output has only the closing tag.
    opened = reasoning.lstrip().startswith(THINK) or (
        closed and dialect.reasoning == "after prompt"
    )
    if not (opened and (closed or message.finish_reason)):
        return message
    reasoning = reasoning.lstrip().removeprefix(THINK).strip("\n")
    return replace(
        message,
        content=text.lstrip("\n"),
        reasoning_content=reasoning if reasoning.strip() else None,
    )
