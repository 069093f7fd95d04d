"""What a layout is, and what several of them share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from ...rows import Rejected
from ..messages import TEXTS, looks_like_message, usual_role
from ..values import Fields, brief, fields_of, first, is_blank, unwrapped

ANSWERS = ("output", "response", "completion", "answer")
ANSWERS_BESIDE = (*ANSWERS, "generated_message", "generation", "reply", "solution", "chosen")


class Tokens(msgspec.Struct, frozen=True, omit_defaults=True):
    """A row that was tokenised elsewhere."""

    input_ids: list[int]
    loss_mask: list[int]
    cuts: list[int] = []
    """Where each sample after the first starts, in a packed row."""


class Layout(NamedTuple):
    read: Callable[[Fields, set[str]], list[Any] | Tokens | None]
    """Takes a row, and a set in which to name its repairs. None if the row is not in this layout.

    It gives the messages unchecked, in any spelling that `read_message` knows, or raises
    `Rejected`. Tools or a system prompt that it finds elsewhere, it sets in the row under their
    usual names.
    """
    fields: tuple[str, ...]
    """All that it looks at, in lower case. A table's other columns may go unread."""
    list_fields: tuple[str, ...] = ()
    """Those whose very name says that they hold the messages."""


def is_meant_as_list(value: Any) -> bool:
    """As against an id or a count. Broken messages must not give way to a `prompt` beside them."""
    if isinstance(value, str):
        return value.lstrip().startswith(("[", "{"))
    return isinstance(value, list | dict) and bool(value)


def as_list(value: Any) -> list[Any]:
    messages = unwrapped(value)
    if not isinstance(messages, list):
        raise Rejected("no messages", f"The messages are not a list, but {brief(value)}.")
    if not messages:
        raise Rejected("no messages", "The list of messages is empty.")
    return messages


def as_messages(role: str, value: Any) -> list[Any]:
    """A prompt is text, a message or a list of messages; so is an answer."""
    if isinstance(value, dict) and looks_like_message(value):
        return [value | {"role": role}]
    listed = unwrapped(value)
    return list(listed) if is_messages(listed) else [{"role": role, "content": value}]


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and looks_like_message(value[0])


def answer_beside(row: Fields) -> Any:
    """Text or messages that answer a conversation which ends on a question. None if none do."""
    for name in ANSWERS_BESIDE:
        if not (value := row.get(name)):
            continue
        is_text = isinstance(value, str) and not is_blank(value)
        if is_text or looks_like_message(value) or is_messages(value):
            return value
    return None


def with_answer(messages: list[Any], answer: Any) -> list[Any]:
    """An answer may come with its whole conversation, as in preference data."""
    following = as_messages("assistant", answer)
    opener = usual_role(following[0]) if len(following) > 1 else None
    may_repeat = opener in ("system", "user") and usual_role(messages[-1]) != "assistant"
    if may_repeat and _text(messages[-1]) in map(_text, following[:-1]):
        has_own_system = opener == "user" and usual_role(messages[0]) == "system"
        return [*messages[:has_own_system], *following]
    return [*messages, *following]


def _text(message: Any) -> Any:
    text = first(fields_of(message), TEXTS) if isinstance(message, dict) else message
    return text.strip() if isinstance(text, str) else text
