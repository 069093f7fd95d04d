"""Questions to ask one after another, as in MT-Bench."""

from typing import Any

from ..values import Fields, unwrapped
from .base import Layout, as_list, is_meant_as_list


def _read(row: Fields, _: set[str]) -> list[Any] | None:
    if "turns" not in row:
        return None
    turns = unwrapped(row["turns"])
    return as_questions(turns) if is_meant_as_list(turns) else None


def as_questions(turns: Any) -> list[Any]:
    listed = unwrapped(turns)
    return [
        turn if isinstance(turn, dict) else {"role": "user", "content": turn, "follow_up": True}
        for turn in (listed if isinstance(listed, list) and listed else as_list(turns))
    ]


LAYOUT = Layout(_read, ("turns",), list_fields=("turns",))
