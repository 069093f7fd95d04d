"""One answer at a time: the prompt that a server would build, and what the model would write.

Nothing here searches a conversation's text, so no text can pass for a header or a terminator.
"""

import os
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
    answer: str
    repairs: frozenset[str] = frozenset()


class Turns:
    def __init__(self, render: Renderer, dialect: Dialect, endings: Endings) -> None:
        self.render, self.dialect, self._endings = render, dialect, endings
        self._stand_in = dialect.write(probes.ANSWERS)
        history = [dialect.write(probes.ASKS)]
        prompt, preamble = render.prompt(history), self._preamble(history, None)
        # What the model writes ahead of its text, such as a space or a channel's name.
        self._lead = preamble.removeprefix(prompt) if preamble.startswith(prompt) else ""

    def turn(self, history: list[Written], answer: Message, tools: Tools) -> Turn:
        if answer.finish_reason and not answer.tool_calls:
            return self._unfinished(history, answer, tools)
        prompt = self.render.prompt(history, tools)
        transcript = self.render.transcript([*history, self.dialect.write(answer)], tools)
        ending = self._endings.of(answer, transcript)
        transcript = transcript.removesuffix(ending.written)
        reasoning = answer.reasoning_content
        repairs = set()
        if reasoning and self.dialect.reasoning == "after prompt":
            text = self._think_block(prompt, reasoning) + self._cut(transcript, history, tools)[1]
        elif transcript.startswith(prompt):
            text = transcript[len(prompt) :]
        else:
            context, text = self._cut(transcript, history, tools)
            if self.dialect.opens_reasoning(prompt):
                # The text can't follow this prompt, or the drafter would learn it as reasoning.
                prompt = context
                repairs.add(NO_REASONING)
        if reasoning and reasoning.strip() not in text:
            repairs.add(REASONING_DROPPED)
        if answer.content.strip() not in text:
            repairs.add(TEXT_CHANGED)
        stop = "" if answer.finish_reason else ending.generated
        return Turn(prompt, text + stop, frozenset(repairs))

    def _unfinished(self, history: list[Written], answer: Message, tools: Tools) -> Turn:
        """An answer that a token limit cut off ends on its last word, even inside its reasoning."""
        field = "content" if answer.content else "reasoning_content"
        marked = {field: (getattr(answer, field) or "") + probes.ANSWER}
        turn = self.turn(history, replace(answer, finish_reason=None, **marked), tools)
        return turn._replace(answer=turn.answer.rpartition(probes.ANSWER)[0])

    def _preamble(self, history: list[Written], tools: Tools) -> str:
        """A transcript, up to where the next answer's text would start."""
        transcript = self.render.transcript([*history, self._stand_in], tools)
        return transcript.rpartition(probes.ANSWER)[0]

    def _cut(self, transcript: str, history: list[Written], tools: Tools) -> tuple[str, str]:
        """Part the last answer from its context, in a transcript that strays from the prompt."""
        context = self._preamble(history, tools).removesuffix(self._lead)
        if not (context and transcript.startswith(context.rstrip())):
            raise Refusal(
                "the answer's start can't be found",
                "The chat template opens this answer unlike the others, so its mask is not known.",
            )
        context = os.path.commonprefix([context, transcript])
        return context, transcript[len(context) :]

    def _think_block(self, prompt: str, reasoning: str) -> str:
        if not (self.dialect.reasoning_opener and self.dialect.opens_reasoning(prompt)):
            return f"{THINK}\n{reasoning}\n{END_THINK}\n\n"
        closer = self.dialect.reasoning_opener.replace("<", "</")
        return f"{reasoning}\n{closer}\n\n" if prompt.endswith("\n") else reasoning + closer
