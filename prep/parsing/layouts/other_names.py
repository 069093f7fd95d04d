"""A question under a name that elsewhere means something else, so it counts only when alone."""

from typing import Any

from ..answers import ANSWERS_BESIDE, SETTLED, is_messages
from ..values import Fields, unwrapped
from . import exchange
from .base import Layout

_QUESTIONS = ("query", "input", "inputs", "user", "human", "message")


def _read(row: Fields, repairs: set[str]) -> list[Any] | None:
    if (name := next((each for each in _QUESTIONS if row.get(each)), None)) is None:
        return None
    is_answered = SETTLED in row or not row.keys().isdisjoint(ANSWERS_BESIDE)
    is_request = name == "input" and ("model" in row or is_messages(unwrapped(row[name])))
    if not (is_answered or is_request or name == "query"):
        return None
    if name == "input":
        take_instructions(row)
    return exchange.read(row | {name: None, "question": row[name]}, repairs)


def take_instructions(row: Fields) -> None:
    """The system prompt of OpenAI's Responses API."""
    if isinstance(row.get("instructions"), str):
        row["system"] = row.get("system") or row["instructions"]


LAYOUT = Layout(_read, (*_QUESTIONS, "model", "instructions"))
