"""The prompts that `eval` asks: held-out samples, or the conversations of any source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest

from ...core.console import Progress, note, warn
from ...core.errors import DraftcacheError
from ...core.records import checksum
from ...prep.conversation import Conversation, Message
from ...prep.row_stream import RowStream
from ...prep.rows import Rejected, Tally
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


def ask_all(
    dialogues: Sequence[Dialogue],
    ask: Callable[[Dialogue, list[int]], list[int]],
    title: str,
    *,
    strict: bool,
) -> int:
    """Returns how many were cut short by the template."""
    refused = 0
    with Progress(title, len(dialogues), "conversations") as progress:
        for dialogue in progress.track(dialogues):
            try:
                dialogue.run(partial(ask, dialogue))
            except Rejected as refusal:
                if strict:
                    raise DraftcacheError(
                        f"{dialogue.name!r} can't be asked. {refusal.cause}",
                        "Mend that row, or leave --strict out to skip it.",
                    ) from refusal
                refused += 1
                warn(f"The rest of {dialogue.name!r} is left out. {refusal.cause}")
    return refused


def held_out_dialogues(samples: Sequence[HeldOut], most: int) -> list[Dialogue]:
    """One from each conversation, and only then a second."""

    def key_of(sample: HeldOut) -> int | str:
        return sample.id.partition("#")[0] if sample.group is None else sample.group

    def dialogue(sample: HeldOut) -> Dialogue:
        def run(ask: Ask) -> None:
            for start in sample.answer_starts:
                ask(sample.input_ids[:start])

        return Dialogue(min(each.id for each in by_conversation[key_of(sample)]), None, run)

    by_conversation: dict[int | str, list[HeldOut]] = {}
    for sample in samples:
        by_conversation.setdefault(key_of(sample), []).append(sample)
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
