"""Messages under a less usual name, which counts only if it does hold them."""

from typing import Any

from ..answers import is_messages
from ..values import Fields, fields_of, unwrapped
from .base import Layout, as_list, lift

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
            if name == "contents" and isinstance(config := unwrapped(row.get("config")), dict):
                lift(row, fields_of(config))  # Gemini's tools and system prompt.
            return as_list(listed)
    return None


LAYOUT = Layout(_read, (*_NAMES, "config"))
