"""A prompt and perhaps its answer, with Alpaca's `input` and `history` or Dolly's `context`."""

import re
from typing import Any

from ..values import Fields, as_json, first, is_blank, unwrapped
from .base import ANSWERS, Layout, as_list, as_messages, is_messages, with_answer

_QUESTIONS = ("prompt", "instruction", "question")
_READING_ORDER = ("instruction", "prompt", "question")
_INPUTS = ("input", "context")
_END_TOKEN = re.compile(r"</?\|?\w+\|?>\Z")


def read(row: Fields, repairs: set[str]) -> list[Any] | None:
    if (question := first(row, _QUESTIONS)) is None:
        return None
    asked = {name: row[name] for name in _QUESTIONS if _says_something(row.get(name))}
    if isinstance(question, str) and not is_messages(unwrapped(question)):
        texts = {name: text for name, text in asked.items() if isinstance(text, str)}
        question = _as_one_text(row, texts, repairs)
        left_out = len(texts) < len(asked)
    else:
        said = as_json(unwrapped(question)) if len(asked) > 1 else ""
        others = (value for value in asked.values() if value is not question)
        left_out = any(as_json(value).strip('"') not in said for value in others)
    if left_out:
        repairs.add("second question left out")
    messages = [*_history(row.get("history")), *as_messages("user", question)]
    if (answer := first(row, ANSWERS)) is not None:
        return with_answer(messages, answer)
    return messages


def _says_something(value: Any) -> bool:
    if isinstance(value, str):
        return not is_blank(value)
    return isinstance(value, list | dict) and bool(value)


def _as_one_text(row: Fields, texts: dict[str, str], repairs: set[str]) -> str:
    """Every text that asks, and then the inputs, each said once."""
    prompt = texts.get("prompt", "")
    quoted = [text for text in texts.values() if text != prompt and text in prompt]
    if quoted and _ends_in_answer(prompt.partition(quoted[0])[2], first(row, ANSWERS)):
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
    for pair in as_list(history):
        if isinstance(pair, list) and len(pair) == 2:
            messages += as_messages("user", pair[0]) + as_messages("assistant", pair[1])
        else:
            messages.append(pair)
    return messages


LAYOUT = Layout(read, (*_QUESTIONS, *_INPUTS, "history", *ANSWERS))
