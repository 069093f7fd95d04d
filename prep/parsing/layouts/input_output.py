"""An `input` that is the whole prompt, with its answer beside it."""

from typing import Any

from ..values import Fields
from .base import ANSWERS_BESIDE, Layout, answer_beside, as_messages, with_answer


def _read(row: Fields, _: set[str]) -> list[Any] | None:
    if "input" not in row or (answer := answer_beside(row)) is None:
        return None
    return with_answer(as_messages("user", row["input"]), answer)


LAYOUT = Layout(_read, ("input", *ANSWERS_BESIDE))
