"""Finds the messages in a row, by that row's own layout."""

import re
from typing import Any

from ..conversation import Message
from .messages import SPEAKERS, TEXTS, read_message
from .values import Fields, Unusable, as_json, brief, fields_of, first, fold, is_blank, unwrapped

MESSAGE_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "instruction", "question")
_READING_ORDER = ("instruction", "prompt", "question")
_INPUTS = ("input", "context")
_ANSWERS = ("output", "response", "completion", "answer")
SYSTEM_PROMPTS = ("system", "system_prompt")
LAYOUT_FIELDS = (*MESSAGE_LISTS, "turns", *_QUESTIONS, *_INPUTS, "history", *_ANSWERS)
_END_TOKEN = re.compile(r"</?\|?\w+\|?>\Z")


def find_messages(row: Fields, field: str | None, repairs: set[str]) -> list[Any]:
    """The row's messages, as yet unchecked. What is left out of them is named in `repairs`."""
    if field:
        return _named_messages(row, field)
    for name in MESSAGE_LISTS:
        if _is_meant_as_list(messages := unwrapped(row.get(name))):
            return _as_list(messages)
    if _is_meant_as_list(turns := unwrapped(row.get("turns"))):
        return _turns(turns)
    if (question := first(row, _QUESTIONS)) is not None:
        return _exchange(row, question, repairs)
    if (misfit := first(row, (*MESSAGE_LISTS, "turns"))) is not None:
        return _as_list(misfit)  # It says what is wrong with the field.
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


def _is_meant_as_list(value: Any) -> bool:
    """As against an id or a count. Broken messages must not give way to a `prompt` beside them."""
    if isinstance(value, str):
        return value.lstrip().startswith(("[", "{"))
    return isinstance(value, list | dict) and bool(value)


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


def _exchange(row: Fields, question: Any, repairs: set[str]) -> list[Any]:
    """A prompt and perhaps its answer, with Alpaca's `input` and `history` or Dolly's `context`."""
    asked = {name: row[name] for name in _QUESTIONS if _says_something(row.get(name))}
    if isinstance(question, str) and not _is_messages(unwrapped(question)):
        texts = {name: text for name, text in asked.items() if isinstance(text, str)}
        question = _as_one_text(row, texts, repairs)
        left_out = len(texts) < len(asked)
    else:
        said = as_json(unwrapped(question)) if len(asked) > 1 else ""
        others = (value for value in asked.values() if value is not question)
        left_out = any(as_json(value).strip('"') not in said for value in others)
    if left_out:
        repairs.add("second question left out")
    messages = [*_history(row.get("history")), *_as_messages("user", question)]
    if (answer := first(row, _ANSWERS)) is not None:
        messages += _as_messages("assistant", answer)
    return messages


def _says_something(value: Any) -> bool:
    if isinstance(value, str):
        return not is_blank(value)
    return isinstance(value, list | dict) and bool(value)


def _as_one_text(row: Fields, texts: dict[str, str], repairs: set[str]) -> str:
    """Every text that asks, and then the inputs, each said once."""
    prompt = texts.get("prompt", "")
    quoted = [text for text in texts.values() if text != prompt and text in prompt]
    if quoted and _ends_in_answer(prompt.partition(quoted[0])[2], first(row, _ANSWERS)):
        repairs.add("prompt with its answer left out")
        texts, quoted = {name: text for name, text in texts.items() if text != prompt}, []
    asking = dict.fromkeys(texts[name] for name in _READING_ORDER if name in texts)
    parts = [
        text for text in asking if not any(text != other and text in other for other in asking)
    ]
    given = (row[name] for name in _INPUTS if row.get(name) not in (None, [], {}, *asking))
    inputs = (each if isinstance(each, str) else as_json(each) for each in given)
    # A prompt that was formatted from the other fields holds the inputs already.
    parts += (text for text in inputs if not (quoted and text in prompt))
    return "\n\n".join(text for text in parts if not is_blank(text))


def _ends_in_answer(text: str, answer: Any) -> bool:
    if not isinstance(answer, str) or is_blank(answer):
        return False
    endings = (text.rstrip(), _END_TOKEN.sub("", text.rstrip()).rstrip())
    return any(each.endswith(answer.strip()) for each in endings)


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
    return list(listed) if _is_messages(listed) else [{"role": role, "content": value}]


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and looks_like_message(value[0])
