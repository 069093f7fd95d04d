"""One answer at a time: the prompt that a server would build, and what the model would write.

Boundaries come from comparing renders, so no text can pass for a header or a terminator.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from ...core.errors import DraftcacheError
from ..conversation import Message
from ..rows import Rejected
from . import probes
from .capabilities import END_THINK, THINK, TemplateCapabilities
from .jinja import ANOTHER_TEMPLATE
from .render import Renderer, TemplateMessage, Tools

NO_REASONING = "no reasoning where the prompt asks for it"
REASONING_DROPPED = "reasoning that the template can't show"
TEXT_CHANGED = "answer text that the template changes"


class Ending(NamedTuple):
    written: str
    """What closes a transcript, such as `<|im_end|>` and a newline."""
    generated: str
    """What the model emits in its place, up to and including the stop token."""


@dataclass(frozen=True)
class Endings:
    text: Ending
    call: Ending

    def of(self, answer: Message, transcript: str) -> Ending:
        # An answer with both calls and text ends as whichever the template puts last.
        for ending in (self.call, self.text) if answer.tool_calls else (self.text,):
            if transcript.endswith(ending.written):
                return ending
        raise Rejected(
            "the answer's end can't be found",
            "The chat template ends this answer unlike the others, so its mask is not known.",
            ANOTHER_TEMPLATE,
        )


def learn_endings(
    render: Renderer, capabilities: TemplateCapabilities, stops: list[str], tags: list[str]
) -> Endings:
    """`stops` are the tokens that a server stops on, EOS first. `tags` are all added tokens."""
    ask, answer, ask_again = map(
        capabilities.write, (probes.ASKS, probes.ANSWERS, probes.ASKS_AGAIN)
    )
    last = render.transcript([ask, answer]).rpartition(probes.ANSWER)[2]
    followed = ""
    with suppress(Rejected):  # A template may take a single exchange and no more.
        followed = _between(
            render.prompt([ask, answer, ask_again]), probes.ANSWER, probes.FOLLOW_UP
        )
    terminator = _terminator(last, followed, stops, tags)
    text = Ending(last, terminator or _missing_stop(followed, stops))
    if capabilities.most_calls == 0:
        return Endings(text, text)

    call, result = map(capabilities.write, (probes.CALLS, probes.RETURNS))
    last = render.transcript([ask, call], probes.TOOLS).rpartition(probes.ARGUMENT)[2]
    if terminator and last.endswith(text.written):
        return Endings(text, text)
    if stop := _first(last, stops):
        return Endings(text, Ending(last[last.index(stop) :], stop))
    spaces = last[len(last.rstrip()) :]
    if terminator:  # Calls have a terminator of their own, then, which stays as it is written.
        return Endings(text, Ending(spaces, ""))
    with suppress(Rejected):
        prompt = render.prompt([ask, call, result], probes.TOOLS)
        followed = _between(prompt, probes.ARGUMENT, probes.RESULT).removeprefix(last.rstrip())
    return Endings(text, Ending(spaces, _missing_stop(followed, stops)))


def _terminator(last: str, followed: str, stops: list[str], tags: list[str]) -> str:
    """The model's share of `last`, given what follows an answer when the conversation goes on."""
    if (stop := _first(last, stops)) and followed.startswith(_through(last, stop)):
        return _through(last, stop)
    if not followed.startswith(last.rstrip()) and (tag := _first(last, tags)):
        return _through(last, tag)  # What comes after it closes the transcript, not the answer.
    return last.rstrip()


def _missing_stop(followed: str, stops: list[str]) -> str:
    """With no terminator, the model opens the next turn if a server stops on that, or emits EOS."""
    if not stops:
        raise DraftcacheError(
            "The chat template ends an answer with nothing, and the tokenizer has no EOS token.",
            ANOTHER_TEMPLATE,
        )
    opener = _first(followed, stops)
    if opener and followed.lstrip().startswith(opener):
        return _through(followed, opener)
    return stops[0]


def _first(text: str, tokens: Iterable[str]) -> str | None:
    found = [token for token in tokens if token in text]
    return min(found, key=lambda token: (text.index(token), -len(token)), default=None)


def _through(text: str, token: str) -> str:
    return text[: text.index(token) + len(token)]


def _between(text: str, start: str, stop: str) -> str:
    return text.rpartition(start)[2].partition(stop)[0]


class Turn(NamedTuple):
    prompt: str
    text: str
    stop: str
    """The end of the answer, up to and including its stop token."""
    repairs: frozenset[str]


class TurnRenderer:
    def __init__(
        self, render: Renderer, capabilities: TemplateCapabilities, endings: Endings
    ) -> None:
        self.render, self.capabilities, self._endings = render, capabilities, endings
        self.opening = [capabilities.write(probes.ASKS)]
        prompt, preamble = render.prompt(self.opening), self._preamble(self.opening, None)
        # What the model writes ahead of its text, such as a space or a channel's name.
        self._lead = preamble.removeprefix(prompt) if preamble.startswith(prompt) else ""

    def turn(self, history: list[TemplateMessage], answer: Message, tools: Tools) -> Turn:
        if answer.finish_reason and not answer.tool_calls:
            return self._unfinished(history, answer, tools)
        prompt = self.render.prompt(history, tools)
        transcript, stop = self._transcript(history, answer, tools)
        reasoning = answer.reasoning_content
        repairs = set()
        if reasoning and self.capabilities.reasoning == "after prompt":
            text = self._think_block(prompt, reasoning) + self._text_alone(answer, tools)
        elif transcript.startswith(prompt):
            text = transcript[len(prompt) :]
        else:
            text = self._text_alone(answer, tools)
            if self.capabilities.opens_reasoning(prompt) and not reasoning:
                # The text can't follow this prompt, or the drafter would learn it as reasoning.
                context = self._preamble(history, tools).removesuffix(self._lead)
                prompt = context if transcript.startswith(context) else context.rstrip()
                repairs.add(NO_REASONING)
        repairs |= _losses(answer, text)
        return Turn(prompt, text, "" if answer.finish_reason else stop, frozenset(repairs))

    def _unfinished(self, history: list[TemplateMessage], answer: Message, tools: Tools) -> Turn:
        """An answer that a token limit cut off ends on its last word, even inside its reasoning."""
        field = "content" if answer.content else "reasoning_content"
        marked = {field: (getattr(answer, field) or "") + probes.ANSWER}
        turn = self.turn(history, replace(answer, finish_reason=None, **marked), tools)
        return turn._replace(text=turn.text.rpartition(probes.ANSWER)[0], stop="")

    def _transcript(
        self, history: list[TemplateMessage], answer: Message, tools: Tools
    ) -> tuple[str, str]:
        """The conversation up to the answer's ending, and the ending as the model emits it."""
        transcript = self.render.transcript([*history, self.capabilities.write(answer)], tools)
        ending = self._endings.of(answer, transcript)
        return transcript.removesuffix(ending.written), ending.generated

    def _preamble(self, history: list[TemplateMessage], tools: Tools) -> str:
        """A transcript, up to where the next answer's text would start."""
        transcript = self.render.transcript(
            [*history, self.capabilities.write(probes.ANSWERS)], tools
        )
        return transcript.rpartition(probes.ANSWER)[0]

    def _text_alone(self, answer: Message, tools: Tools) -> str:
        """The answer, cut from a one-turn transcript: the real one strays from its prompt."""
        transcript, _ = self._transcript(self.opening, answer, tools)
        prompt, preamble = (
            self.render.prompt(self.opening, tools),
            self._preamble(self.opening, tools),
        )
        context = preamble.removesuffix(self._lead)
        # A space may come before text, and not before a call.
        for start in (prompt, context, context.rstrip()):
            if start and transcript.startswith(start):
                return transcript[len(start) :]
        raise Rejected(
            "the answer's start can't be found",
            "The chat template opens this answer unlike the others, so its mask is not known.",
            ANOTHER_TEMPLATE,
        )

    def _think_block(self, prompt: str, reasoning: str) -> str:
        if not (self.capabilities.reasoning_opener and self.capabilities.opens_reasoning(prompt)):
            return f"{THINK}\n{reasoning}\n{END_THINK}\n\n"
        closer = self.capabilities.reasoning_opener.replace("<", "</")
        return f"{reasoning}\n{closer}\n\n" if prompt.endswith("\n") else reasoning + closer


def _losses(answer: Message, text: str) -> set[str]:
    """What the template left out when it wrote `answer` as `text`."""
    if any(call["function"]["name"] not in text for call in answer.tool_calls or ()):
        raise Rejected(
            "a tool call is missing",
            "The chat template omits a call in this answer.",
            ANOTHER_TEMPLATE,
        )
    parts = {REASONING_DROPPED: answer.reasoning_content or "", TEXT_CHANGED: answer.content}
    return {loss for loss, part in parts.items() if part.strip() not in text}
