"""The fields that the user names. They take the place of the table of layouts."""

from typing import Any

from ...rows import Rejected
from ..answers import ANSWERS_BESIDE, REPLIES, is_messages, read_answer
from ..messages import usual_role
from ..values import Fields, brief, fields_of, fold, label, names_of, unwrapped
from . import exchange, tokenised
from .base import Tokens, as_list, as_prompt, lift
from .other_names import take_instructions
from .transcript import from_transcript, refuse_rendered
from .turns import as_questions

PREFERENCES = ("chosen", "rejected")


def read_messages_field(row: Fields, field: str, repairs: set[str]) -> list[Any] | Tokens:
    holder, name = _take(row, field, "--messages-field")
    value = unwrapped(holder[name])
    if name == "input_ids":
        return tokenised.read_tokens(holder, repairs)
    if name == "input":
        take_instructions(row)
    if isinstance(value, str) and (messages := from_transcript(value)):
        return messages
    if name in PREFERENCES and (messages := _after_prompt(holder, holder[name], repairs)):
        return messages
    if isinstance(value, str) and not value.lstrip().startswith("[{"):
        refuse_rendered(field, value)
        return [{"role": "user", "content": value}]
    return as_questions(value) if fold(field) == "turns" else as_list(value)


def read_prompt_field(row: Fields, field: str) -> list[Any]:
    holder, name = _take(row, field, "--prompt-field")
    return as_prompt(field, label(holder[name]) or holder[name])


def read_answer_field(row: Fields, field: str) -> list[Any]:
    holder, name = _find(row, field, "--answer-field")
    if holder[name] in ([], {}):
        return [{"role": "assistant", "content": ""}]
    beside = {each: value for each, value in row.items() if value is not holder[name]}
    return read_answer(beside, fold(field), holder[name], is_named=True)


def _take(row: Fields, field: str, flag: str) -> tuple[Fields, str]:
    holder, name = _find(row, field, flag)
    lift(row, holder := dict(holder))
    if name in (*ANSWERS_BESIDE, *REPLIES) and row.get(name) is holder[name]:
        del row[name]  # It is no answer to itself.
    return holder, name


def _find(row: Fields, field: str, flag: str) -> tuple[Fields, str]:
    """The object that holds it, and its name there. A number picks an item of a list."""
    holder: Fields = {}
    value: Any = row
    for name in [fold(field)] if fold(field) in row else map(fold, field.split(".")):
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        holder = row if value is row else fields_of(value) if isinstance(value, dict) else {}
        if (value := unwrapped(holder.get(name))) is None:
            raise Rejected(
                "no answer" if flag == "--answer-field" else "no messages",
                f"The row has no field {brief(field)}, but {names_of(holder or row)}.",
                f"Check {flag}.",
            )
    return holder, name


def _after_prompt(row: Fields, answer: Any, repairs: set[str]) -> list[Any] | None:
    """None unless this is an answer alone, and the row has its prompt."""
    if is_messages(listed := unwrapped(answer)) and usual_role(listed[0]) != "assistant":
        return None
    prompt = {name: value for name, value in row.items() if name not in ANSWERS_BESIDE}
    return exchange.read(prompt | {"answer": answer}, repairs)
