"""Lays a conversation's answers out in as few texts as give each its serving context."""

from dataclasses import dataclass, field
from functools import cache

from ..conversation import Message, is_supervised
from ..rows import Rejected
from . import probes
from .answer_spans import NO_REASONING, Turn, TurnRenderer
from .render import TemplateMessage, Tools


@dataclass
class Transcript:
    """A text in which all that comes before each answer is that answer's prompt."""

    text: str = ""
    answers: list[tuple[int, int]] = field(default_factory=list)
    """Where each starts and stops, in characters."""
    repairs: set[str] = field(default_factory=set)

    def add(self, turn: Turn) -> None:
        self.text = turn.prompt + turn.text + turn.stop
        self.answers.append((len(turn.prompt), len(self.text)))
        self.repairs |= turn.repairs


class MultiTurnRenderer:
    """Renders turn by turn, which takes quadratic time, unless it can prove a shortcut right."""

    def __init__(self, turns: TurnRenderer) -> None:
        self._turns, self._render, self._write = turns, turns.render, turns.capabilities.write
        self._watched = self._render.watched_phrases()
        self._stand_in = turns.turn(turns.opening, probes.ANSWERS, None)
        self._headers = self._learn_headers()
        self._only_appends = cache(self._probe_appending)

    def transcripts(self, messages: list[Message], tools: Tools) -> list[Transcript]:
        written = [self._write(message) for message in messages]
        places = [place for place, message in enumerate(messages) if is_supervised(message)]
        if len(places) > 1 and self._may_append(messages, tools):
            try:
                if transcript := self._at_once(messages, written, places, tools):
                    return [transcript]
            except Rejected:
                pass  # The stand-ins may be at fault. If the row is, it is refused below.
        return self._turn_by_turn(messages, written, places, tools)

    def _turn_by_turn(
        self,
        messages: list[Message],
        written: list[TemplateMessage],
        places: list[int],
        tools: Tools,
    ) -> list[Transcript]:
        transcripts: list[Transcript] = []
        for place in places:
            turn = self._turns.turn(written[:place], messages[place], tools)
            transcript = next(
                (each for each in transcripts if turn.prompt.startswith(each.text)), None
            )
            if transcript is None:
                transcripts.append(transcript := Transcript())
            transcript.add(turn)
        return transcripts

    def _at_once(
        self,
        messages: list[Message],
        written: list[TemplateMessage],
        places: list[int],
        tools: Tools,
    ) -> Transcript | None:
        """Render with a stand-in for each earlier answer, then put the real ones in their place.

        The result counts only if it spells the real prompt of the last answer.
        """
        *earlier, last = places
        outline, stand_in = written[:last], self._write(probes.ANSWERS)
        for place in earlier:
            outline[place] = stand_in
        gaps = self._context(outline, tools).split(self._stand_in.text)
        if len(gaps) != len(places) or not all(gap.endswith(self._headers) for gap in gaps):
            return None
        transcript, pieces, length = Transcript(), [gaps[0]], len(gaps[0])
        for place, gap in zip(earlier, gaps[1:], strict=True):
            turn = self._alone(messages[place], tools)
            if not gap.startswith(turn.stop):
                return None
            pieces += [turn.text, gap]
            transcript.answers.append((length, length + len(turn.text) + len(turn.stop)))
            transcript.repairs |= turn.repairs
            length += len(turn.text) + len(gap)
        turn = self._turns.turn(written[:last], messages[last], tools)
        transcript.add(turn)
        return transcript if turn.prompt == "".join(pieces) else None

    def _context(self, history: list[TemplateMessage], tools: Tools) -> str:
        """What comes before a plain answer: the prompt, unless that asks for reasoning."""
        if NO_REASONING in self._stand_in.repairs:
            return self._turns.turn(history, probes.ANSWERS, tools).prompt
        return self._render.prompt(history, tools)

    def _alone(self, answer: Message, tools: Tools) -> Turn:
        """The answer as the model would write it at the start of a conversation."""
        text = answer.content
        if (
            answer.reasoning_content
            or answer.tool_calls
            or answer.finish_reason
            or text != text.strip()
        ):
            return self._turns.turn(self._turns.opening, answer, tools)
        return self._stand_in._replace(text=self._stand_in.text.replace(probes.ANSWER, text))

    def _may_append(self, messages: list[Message], tools: Tools) -> bool:
        if any(phrase in each.content for phrase in self._watched for each in messages):
            return False
        roles = {message.role for message in messages}
        return self._only_appends("system" in roles, bool(tools), "tool" in roles)

    def _probe_appending(self, system: bool, has_tools: bool, results: bool) -> bool:
        """Whether both methods agree on a made-up conversation of this kind."""
        exchange = [probes.ASKS, *[probes.CALLS, probes.RETURNS] * results, probes.ANSWERS]
        messages = [probes.INSTRUCTS] * system + exchange * 3
        written = [self._write(message) for message in messages]
        places = [place for place, message in enumerate(messages) if is_supervised(message)]
        probe = (messages, written, places, probes.TOOLS if has_tools else None)
        try:
            return [self._at_once(*probe)] == self._turn_by_turn(*probe)
        except Rejected:
            return False

    def _learn_headers(self) -> tuple[str, ...]:
        """How a prompt ends, after a question and after a tool's result."""
        after_question = self._stand_in.prompt.rpartition(probes.QUESTION)[2]
        history = [*self._turns.opening, self._write(probes.CALLS), self._write(probes.RETURNS)]
        try:
            prompt = self._turns.turn(history, probes.ANSWERS, probes.TOOLS).prompt
        except Rejected:
            return (after_question,)
        return after_question, prompt.rpartition(probes.RESULT)[2]
