"""The prompts that `eval` asks: held-out samples, or the conversations of any source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from ...core.console import note
from ...core.records import checksum
from ...prep.conversation import Conversation, Message
from ...prep.row_stream import RowStream
from ...prep.rows import Tally
from ...prep.templates.chat import ChatTemplate
from ...verifier.tokenizer import Tokenizer
from ..run.base import HeldOut

Ask = Callable[[list[int]], list[int]]
"""Gives the verifier's answer to a prompt."""


@dataclass(frozen=True)
class Dialogue:
    name: str
    category: str | None
    run: Callable[[Ask], None]
    """Asks each of its prompts in turn."""


def held_out_dialogues(samples: Sequence[HeldOut], most: int) -> list[Dialogue]:
    """One from each conversation, and only then a second."""

    def dialogue(sample: HeldOut) -> Dialogue:
        def run(ask: Ask) -> None:
            for start in sample.answer_starts:
                ask(sample.input_ids[:start])

        return Dialogue(sample.id, None, run)

    by_conversation: dict[int | str, list[HeldOut]] = {}
    for sample in samples:
        key = sample.id.partition("#")[0] if sample.group is None else sample.group
        by_conversation.setdefault(key, []).append(sample)
    # By a hash, so that first turns are no likelier than others.
    shuffled = (
        sorted(own, key=lambda x: checksum(x.id.encode())) for own in by_conversation.values()
    )
    rounds = chain.from_iterable(zip_longest(*shuffled))
    return [dialogue(sample) for sample in islice(filter(None, rounds), most)]


def source_dialogues(
    selection: RowStream, template: ChatTemplate, tokenizer: Tokenizer
) -> list[Dialogue]:
    """A prompt wherever an answer is due. The data's answer, or else the verifier's, is history."""

    def dialogue(conversation: Conversation) -> Dialogue:
        def run(ask: Ask) -> None:
            history: list[Message] = []
            for message, following in zip_longest(conversation.messages, conversation.messages[1:]):
                history.append(message)
                next_role = following.role if following else "user"
                if message.role in ("user", "tool") and next_role in ("user", "assistant"):
                    tools, arguments = conversation.tools, conversation.chat_template_kwargs
                    answer = ask(template.prompt_ids(history, tools, arguments))
                    if next_role == "user":
                        text = str(tokenizer.decode(answer, skip_special_tokens=True))
                        history.append(Message("assistant", text))

        return Dialogue(conversation.id, conversation.category, run)

    tally, dialogues = Tally(strict=selection.options.strict), []
    for parsed in selection.conversations(tally):
        assert parsed.conversation is not None
        dialogues.append(dialogue(parsed.conversation))
    tally.require_kept()
    if tally.rejected:
        note("\n".join(tally.counts().lines()))
    return dialogues
