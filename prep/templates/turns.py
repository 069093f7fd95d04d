"""One answer at a time: the prompt that a server would build, and what the model would write.

Boundaries come from comparing renders, so no text can pass for a header or a terminator.
"""

from typing import NamedTuple

from msgspec.structs import replace

from ..conversation import Message
from . import probes
from .dialect import END_THINK, THINK, Dialect
from .endings import Endings
from .rendering import Refusal, Renderer, Tools, Written

NO_REASONING = "no reasoning where the prompt asks for it"
REASONING_DROPPED = "reasoning that the template can't show"
TEXT_CHANGED = "answer text that the template changes"


class Turn(NamedTuple):
    prompt: str
    text: str
    stop: str
    """The end of the answer, up to and including its stop token."""
    repairs: frozenset[str]


class Turns:
    def __init__(self, render: Renderer, dialect: Dialect, endings: Endings) -> None:
        self.render, self.dialect, self._endings = render, dialect, endings
        self.opening = [dialect.write(probes.ASKS)]
        prompt, preamble = render.prompt(self.opening), self._preamble(self.opening, None)
        # What the model writes ahead of its text, such as a space or a channel's name.
        self._lead = preamble.removeprefix(prompt) if preamble.startswith(prompt) else ""

    def turn(self, history: list[Written], answer: Message, tools: Tools) -> Turn:
        if answer.finish_reason and not answer.tool_calls:
            return self._unfinished(history, answer, tools)
        prompt = self.render.prompt(history, tools)
        transcript, stop = self._transcript(history, answer, tools)
        reasoning = answer.reasoning_content
        repairs = set()
        if reasoning and self.dialect.reasoning == "after prompt":
            text = self._think_block(prompt, reasoning) + self._text_alone(answer, tools)
        elif transcript.startswith(prompt):
            text = transcript[len(prompt) :]
        else:
            text = self._text_alone(answer, tools)
            if self.dialect.opens_reasoning(prompt) and not reasoning:
                # The text can't follow this prompt, or the drafter would learn it as reasoning.
                context = self._preamble(history, tools).removesuffix(self._lead)
                prompt = context if transcript.startswith(context) else context.rstrip()
                repairs.add(NO_REASONING)
        repairs |= _losses(answer, text)
        return Turn(prompt, text, "" if answer.finish_reason else stop, frozenset(repairs))

    def _unfinished(self, history: list[Written], answer: Message, tools: Tools) -> Turn:
        """An answer that a token limit cut off ends on its last word, even inside its reasoning."""
        field = "content" if answer.content else "reasoning_content"
        marked = {field: (getattr(answer, field) or "") + probes.ANSWER}
        turn = self.turn(history, replace(answer, finish_reason=None, **marked), tools)
        return turn._replace(text=turn.text.rpartition(probes.ANSWER)[0], stop="")

    def _transcript(self, history: list[Written], answer: Message, tools: Tools) -> tuple[str, str]:
        """The conversation up to the answer's ending, and the ending as the model emits it."""
        transcript = self.render.transcript([*history, self.dialect.write(answer)], tools)
        ending = self._endings.of(answer, transcript)
        return transcript.removesuffix(ending.written), ending.generated

    def _preamble(self, history: list[Written], tools: Tools) -> str:
        """A transcript, up to where the next answer's text would start."""
        transcript = self.render.transcript([*history, self.dialect.write(probes.ANSWERS)], tools)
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
        raise Refusal(
            "the answer's start can't be found",
            "The chat template opens this answer unlike the others, so its mask is not known.",
        )

    def _think_block(self, prompt: str, reasoning: str) -> str:
        if not (self.dialect.reasoning_opener and self.dialect.opens_reasoning(prompt)):
            return f"{THINK}\n{reasoning}\n{END_THINK}\n\n"
        closer = self.dialect.reasoning_opener.replace("<", "</")
        return f"{reasoning}\n{closer}\n\n" if prompt.endswith("\n") else reasoning + closer


def _losses(answer: Message, text: str) -> set[str]:
    """What the template left out when it wrote `answer` as `text`."""
    if any(call["function"]["name"] not in text for call in answer.tool_calls or ()):
        raise Refusal("a tool call is missing", "The chat template omits a call in this answer.")
    parts = {REASONING_DROPPED: answer.reasoning_content or "", TEXT_CHANGED: answer.content}
    return {loss for loss, part in parts.items() if part.strip() not in text}
