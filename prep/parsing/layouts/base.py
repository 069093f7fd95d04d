"""What a layout is, and what several of them share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from ...rows import Rejected
from ..messages import looks_like_message
from ..values import Fields, brief, unwrapped


class Tokens(msgspec.Struct, frozen=True):
    """A row that was tokenised elsewhere."""

    input_ids: list[int]
    loss_mask: list[int]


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
    """A prompt is text, or a list of messages; so is an answer."""
    listed = unwrapped(value)
    return list(listed) if is_messages(listed) else [{"role": role, "content": value}]


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and looks_like_message(value[0])
