"""Questions to ask one after another, as in MT-Bench."""

from typing import Any

from ..values import Fields, first, unwrapped
from .base import Layout, as_list, is_meant_as_list


def _read(row: Fields, _: set[str]) -> list[Any] | None:
    if "turns" not in row:
        return None
    turns = unwrapped(row["turns"])
    if not is_meant_as_list(turns):
        return None
    questions, answers = as_questions(turns), unwrapped(first(row, ("answers", "responses")))
    are_texts = isinstance(answers, list) and all(isinstance(each, str) for each in answers)
    if not are_texts or len(answers) != len(questions):
        return questions
    replies = ({"role": "assistant", "content": text} for text in answers)
    return [message for pair in zip(questions, replies, strict=True) for message in pair]


def as_questions(turns: Any) -> list[Any]:
    listed = unwrapped(turns)
    return [
        turn if isinstance(turn, dict) else {"role": "user", "content": turn, "follow_up": True}
        for turn in (listed if isinstance(listed, list) and listed else as_list(turns))
    ]


LAYOUT = Layout(_read, ("turns",), list_fields=("turns",))
