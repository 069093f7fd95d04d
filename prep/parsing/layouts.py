"""Finds the messages in a row, by that row's own layout."""

from typing import Any

from ..conversation import Message
from .messages import SPEAKERS, TEXTS, read_message
from .values import Fields, Unusable, as_json, brief, fields_of, first, fold, is_blank, unwrapped

MESSAGE_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "instruction", "question")
_INPUTS = ("input", "context")
_ANSWERS = ("output", "response", "completion", "answer")
SYSTEM_PROMPTS = ("system", "system_prompt")
LAYOUT_FIELDS = (*MESSAGE_LISTS, "turns", *_QUESTIONS, *_INPUTS, "history", *_ANSWERS)


def find_messages(row: Fields, field: str | None) -> list[Any]:
    """The row's messages, as yet unchecked."""
    if field:
        return _named_messages(row, field)
    if (messages := first(row, MESSAGE_LISTS)) is not None:
        return _as_list(messages)
    if "turns" in row:
        return _turns(row["turns"])
    if (question := first(row, _QUESTIONS)) is not None:
        return _exchange(row, question)
    raise Unusable(
        "no messages",
        f"No known field holds messages; the row has {brief(list(row))}. "
        "Name the right one with --messages-field.",
    )


def looks_like_message(value: Any) -> bool:
    """A row may have a `role` or a `from` too, as in role-play data."""
    names = set(map(fold, value)) if isinstance(value, dict) else set()
    speaks = names & set(SPEAKERS) and names & {*TEXTS, "tool_calls"}
    return bool(speaks) and names.isdisjoint(MESSAGE_LISTS)


def find_system_message(row: Fields) -> Message | None:
    """One that stands beside the messages, as text or as parts."""
    if not (prompt := first(row, SYSTEM_PROMPTS)):
        return None
    message = read_message({"role": "system", "content": prompt}, {"system": "system"})
    return message if message and not is_blank(message.content) else None


def _named_messages(row: Fields, field: str) -> list[Any]:
    value: Any = row
    for name in [field] if fold(field) in row else field.split("."):
        value = fields_of(value).get(fold(name)) if isinstance(value, dict) else None
        value = unwrapped(value)
    if value is None:
        raise Unusable(
            "no messages",
            f"The row has no field {brief(field)}, but {brief(list(row))}. Check --messages-field.",
        )
    if isinstance(value, str) and not value.lstrip().startswith("[{"):
        return [{"role": "user", "content": value}]
    return _turns(value) if fold(field) == "turns" else _as_list(value)


def _as_list(value: Any) -> list[Any]:
    messages = unwrapped(value)
    if not isinstance(messages, list):
        raise Unusable("no messages", f"The messages are not a list, but {brief(value)}.")
    if not messages:
        raise Unusable("no messages", "The list of messages is empty.")
    return messages


def _turns(turns: Any) -> list[Any]:
    """Questions to ask one after another."""
    return [
        turn if isinstance(turn, dict) else {"role": "user", "content": turn, "follow_up": True}
        for turn in _as_list(turns)
    ]


def _exchange(row: Fields, question: Any) -> list[Any]:
    """A prompt and perhaps its answer, with Alpaca's `input` and `history` or Dolly's `context`."""
    if isinstance(question, str):
        question = _with_inputs(question, row)
    messages = [*_history(row.get("history")), *_as_messages("user", question)]
    if (answer := first(row, _ANSWERS)) is not None:
        messages += _as_messages("assistant", answer)
    return messages


def _with_inputs(question: str, row: Fields) -> str:
    given = (row[name] for name in _INPUTS if row.get(name) not in (None, [], {}, question))
    texts = [question, *(each if isinstance(each, str) else as_json(each) for each in given)]
    return "\n\n".join(text for text in texts if not is_blank(text))


def _history(history: Any) -> list[Any]:
    if not unwrapped(history):
        return []
    messages = []
    for pair in _as_list(history):
        if isinstance(pair, list) and len(pair) == 2:
            messages += _as_messages("user", pair[0]) + _as_messages("assistant", pair[1])
        else:
            messages.append(pair)
    return messages


def _as_messages(role: str, value: Any) -> list[Any]:
    """A prompt is text, or a list of messages; so is an answer."""
    listed = unwrapped(value)
    if isinstance(listed, list) and listed and looks_like_message(listed[0]):
        return listed
    return [{"role": role, "content": value}]
