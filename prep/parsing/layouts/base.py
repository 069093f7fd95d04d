"""What a layout is, and what several of them share."""

from collections.abc import Callable
from itertools import cycle
from typing import Any, NamedTuple

import msgspec

from ...rows import Rejected
from ..answers import ANSWERS_BESIDE, REASONING_BESIDE, REPLIES, is_messages
from ..messages import (
    FLAG_LISTS,
    MEDIA_FIELDS,
    SYSTEM_PROMPTS,
    TEMPLATE_FIELDS,
    VERDICTS,
    looks_like_message,
)
from ..tools import TOOL_FIELDS
from ..values import Fields, brief, unwrapped

BESIDE_MESSAGES = (
    frozenset((*ANSWERS_BESIDE, *REASONING_BESIDE, *SYSTEM_PROMPTS, *TOOL_FIELDS, *TEMPLATE_FIELDS))
    | MEDIA_FIELDS
    | {"finish_reason", *FLAG_LISTS, *VERDICTS, *REPLIES}
)
"""What a row says of its conversation, in any layout."""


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
    if type(messages[0]) is str and len(messages) > 1 and all(map(_is_bare_text, messages)):
        speakers = cycle(("user", "assistant"))
        return [{"role": next(speakers), "content": text} for text in messages]
    return messages


def _is_bare_text(value: Any) -> bool:
    return isinstance(value, str) and not looks_like_message(unwrapped(value))


def as_prompt(name: str, value: Any) -> list[Any]:
    """A prompt is text, parts, a message or a list of messages."""
    if isinstance(value, dict) and looks_like_message(value):
        return [value | {"role": "user"}]
    if is_messages(listed := unwrapped(value)):
        return list(listed)
    if isinstance(value, list) and len(value) > 1 and all(isinstance(each, str) for each in value):
        raise Rejected(
            "ambiguous prompt",
            f"{brief(name)} is a list of {len(value)} texts, which may be several prompts or "
            f"a conversation: {brief(value)}.",
            f"Take the first with --prompt-field {name}.0, or all in turn with "
            f"--messages-field {name}.",
        )
    return [{"role": "user", "content": value}]


def lift(row: Fields, holder: Fields) -> None:
    """What stands beside nested messages belongs to them, as in the body of a request."""
    for name in holder.keys() & BESIDE_MESSAGES.union(["instructions"]):
        row[name] = row.get(name) or holder[name]
