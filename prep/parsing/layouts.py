"""Finds the messages in a row, by that row's own layout."""

from typing import Any

from .messages import SPEAKERS, TEXTS
from .values import Fields, Unusable, brief, fields_of, first, fold, is_blank, unwrapped

MESSAGE_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "instruction", "question")
_ANSWERS = ("output", "response", "completion", "answer")
_SYSTEM_PROMPTS = ("system", "system_prompt")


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


def find_system_prompt(row: Fields) -> str | None:
    """One that stands beside the messages."""
    prompt = first(row, _SYSTEM_PROMPTS)
    return prompt if isinstance(prompt, str) and not is_blank(prompt) else None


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
    """A prompt and perhaps its answer, with Alpaca's `input` and `history`."""
    given = row.get("input", "")
    if type(given) in (int, float):
        given = str(given)
    if isinstance(question, str) and isinstance(given, str) and given != question:
        question = "\n\n".join(text for text in (question, given) if not is_blank(text))
    messages = [*_history(row.get("history")), *_as_messages("user", question)]
    if (answer := first(row, _ANSWERS)) is not None:
        messages += _as_messages("assistant", answer)
    return messages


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
