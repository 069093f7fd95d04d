"""Messages under a less usual name, which counts only if it does hold them."""

from typing import Any

from ..answers import is_messages
from ..values import Fields, unwrapped
from .base import Layout, as_list

_ALWAYS_TALK = ("dialog", "dialogue", "chat", "chat_messages", "contents")
_NAMES = (*_ALWAYS_TALK, "trajectory", "history", "data", "chosen")


def _read(row: Fields, _: set[str]) -> list[Any] | None:
    for name in _NAMES:
        listed = unwrapped(row.get(name))
        is_ultrachats = name == "data" and isinstance(listed, list)
        if is_ultrachats and listed and all(isinstance(each, str) for each in listed):
            return as_list(listed)
        if is_messages(listed) or (name in _ALWAYS_TALK and listed and isinstance(listed, list)):
            del row[name]  # It is no answer to itself.
            return as_list(listed)
    return None


LAYOUT = Layout(_read, _NAMES)
