"""The field that --messages-field names. It takes the place of the table of layouts."""

from typing import Any

from ...rows import Rejected
from ..messages import SYSTEM_PROMPTS, TEMPLATE_FIELDS, TOOL_FIELDS, usual_role
from ..values import Fields, brief, fields_of, fold, unwrapped
from . import exchange
from .base import ANSWERS_BESIDE, as_list, as_messages
from .turns import as_questions

PREFERENCES = ("chosen", "rejected")


def read_named_field(row: Fields, field: str, repairs: set[str]) -> list[Any]:
    holder: Fields = {}
    value: Any = row
    for name in [fold(field)] if fold(field) in row else map(fold, field.split(".")):
        holder = fields_of(value) if isinstance(value, dict) else {}
        value = unwrapped(holder.get(name))
    if value is None:
        raise Rejected(
            "no messages",
            f"The row has no field {brief(field)}, but {brief(list(row))}.",
            "Check --messages-field.",
        )
    # What stands beside nested messages belongs to them, as in the body of a request.
    for beside in holder.keys() & {
        *TOOL_FIELDS,
        *TEMPLATE_FIELDS,
        *SYSTEM_PROMPTS,
        *ANSWERS_BESIDE,
    }:
        row[beside] = row.get(beside) or holder[beside]
    if name in ANSWERS_BESIDE:
        del row[name]  # It is no answer to itself.
    if name in PREFERENCES and (messages := _after_prompt(holder, holder[name], repairs)):
        return messages
    if isinstance(value, str) and not value.lstrip().startswith("[{"):
        return [{"role": "user", "content": value}]
    return as_questions(value) if fold(field) == "turns" else as_list(value)


def _after_prompt(row: Fields, answer: Any, repairs: set[str]) -> list[Any] | None:
    """None unless this is an answer alone, and the row has its prompt."""
    if usual_role(as_messages("assistant", answer)[0]) != "assistant":
        return None
    prompt = {name: value for name, value in row.items() if name not in ANSWERS_BESIDE}
    return exchange.read(prompt | {"answer": answer}, repairs)
