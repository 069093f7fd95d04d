"""A prompt and perhaps its answer, with Alpaca's `input` and `history` or Dolly's `context`."""

import re
from string import ascii_uppercase
from typing import Any

from ...rows import Rejected
from ..answers import AMBIGUOUS_ANSWER, ANSWERS, SETTLED, answer_beside, is_messages, with_answer
from ..values import Fields, as_json, brief, first, is_blank, label, unwrapped
from .base import Layout, as_list, as_prompt
from .transcript import from_transcript, refuse_rendered

QUESTIONS = ("prompt", "instruction", "question", "problem")
_READING_ORDER = ("instruction", "prompt", "question", "problem")
_INPUTS = ("input", "context", "passage")
_HISTORIES = ("history", "chat_history")
_CHOICES = ("choices", "options")
_NO_TEXT = {"role": "assistant", "content": ""}
_END_TOKEN = re.compile(r"</?\|?\w+\|?>\Z")


def read(row: Fields, repairs: set[str]) -> list[Any] | None:
    if (question := first(row, QUESTIONS)) is None:
        return None
    asked = {name: row[name] for name in QUESTIONS if name in row and _says_something(row[name])}
    if isinstance(question, str) and not is_messages(unwrapped(question)):
        texts = {name: text for name, text in asked.items() if isinstance(text, str)}
        question = _as_one_text(row, texts, repairs)
        refuse_rendered(next(iter(texts), "prompt"), question)
        awaits_turn = question.rstrip().endswith("Assistant:")
        question = (awaits_turn and from_transcript(question)) or question + _choices(row, question)
        left_out = len(texts) < len(asked)
    else:
        said = as_json(unwrapped(question)) if len(asked) > 1 else ""
        others = (value for value in asked.values() if value is not question)
        left_out = any(as_json(value).strip('"') not in said for value in others)
    if left_out:
        repairs.add("second question left out")
    name = next(iter(asked), "prompt")
    messages = [*_history(first(row, _HISTORIES)), *as_prompt(name, question)]
    if SETTLED in row or first(row, ANSWERS) is None:
        return messages
    return with_answer(messages, answer_beside(row, repairs) or [_NO_TEXT])


def _says_something(value: Any) -> bool:
    if isinstance(value, str):
        return not is_blank(value)
    return isinstance(value, list | dict) and bool(value)


def _as_one_text(row: Fields, texts: dict[str, str], repairs: set[str]) -> str:
    """Every text that asks, and then the inputs, each said once."""
    if len(texts) == 1 and row.get("input", "") == "" and row.keys().isdisjoint(_INPUTS[1:]):
        return next(iter(texts.values()))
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


def _choices(row: Fields, question: str) -> str:
    """Those of a multiple-choice question, unless its text lists them already."""
    if row.keys().isdisjoint((*_CHOICES, "a")):
        return ""
    given = unwrapped(first(row, _CHOICES))
    if isinstance(given, dict) and all(isinstance(given.get(n), list) for n in ("label", "text")):
        given = dict(zip(map(str, given["label"]), given["text"], strict=False))
    elif isinstance(given, list):
        given = dict(zip(ascii_uppercase, given, strict=False))
    elif given is None and "a" in row and "b" in row:
        given = {mark: row[mark.lower()] for mark in ascii_uppercase if mark.lower() in row}
    # Ollama's `options` are settings, and no choices.
    if not isinstance(given, dict) or any(len(mark) > 1 for mark in given):
        return ""
    texts = {mark: text for mark, value in given.items() if (text := label(value))}
    if SETTLED not in row and texts and type(answer := row.get("answer")) in (int, float):
        raise Rejected(
            AMBIGUOUS_ANSWER,
            f'"answer" is {brief(answer)}, which may number a choice from 0 or from 1.',
            "Name the field that holds the answer's text with --answer-field.",
        )
    if all(text in question for text in texts.values()):
        return ""
    return "\n" + "".join(f"\n{mark}. {text}" for mark, text in texts.items())


def _history(history: Any) -> list[Any]:
    if not history or not unwrapped(history):
        return []
    messages = []
    for pair in as_list(history):
        if isinstance(pair, list) and len(pair) == 2:
            messages += [*as_prompt("history", pair[0]), {"role": "assistant", "content": pair[1]}]
        else:
            messages.append(pair)
    return messages


LAYOUT = Layout(read, (*QUESTIONS, *_INPUTS, *_HISTORIES, *_CHOICES, *"abcde"))
