"""Makes an assistant's message of what a server returned or a model wrote."""

import json
import re
from typing import Any

from msgspec.structs import replace

from ..conversation import Message
from ..parsing.messages import read_message
from ..templates.dialect import END_THINK, THINK

_HERMES_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)


def answer_from_fields(fields: dict[str, Any], *, cut: bool) -> Message:
    """Read as a source's answer would be. Raises `Unusable` on a call that names no function."""
    fields = fields | {"role": "assistant", "finish_reason": "length" if cut else None}
    if cut:
        fields |= {"tool_calls": None, "function_call": None}  # They may be half written.
    answer = read_message(fields, {"assistant": "assistant"}) or Message("assistant", "")
    # Where the prompt opens the think block, a server with no reasoning parser returns the rest.
    before, closed, _ = answer.content.partition(f"\n{END_THINK}")
    if closed and THINK not in before and not answer.reasoning_content:
        return replace(answer, **_split_reasoning(answer.content))
    return answer


def fields_from_text(text: str, prompt: str, *, has_tools: bool) -> dict[str, Any]:
    """For models that don't say how to parse them. Markup that is not known stays in the text."""
    fields: dict[str, Any] = {"content": text}
    if prompt.rstrip().endswith(THINK):
        fields = _split_reasoning(text)
    thoughts, closed, said = fields["content"].rpartition(END_THINK)
    if has_tools and (calls := _hermes_calls(said)):
        fields |= {"content": thoughts + closed + _HERMES_CALL.sub("", said), "tool_calls": calls}
    return fields


def is_still_reasoning(answer: Message) -> bool:
    text = answer.content.strip()
    return bool(answer.finish_reason) and (
        not text or (text.startswith(THINK) and END_THINK not in text)
    )


def _split_reasoning(text: str) -> dict[str, Any]:
    reasoning, _, content = text.partition(END_THINK)
    reasoning = reasoning.strip("\n") if reasoning.strip() else ""
    return {"reasoning_content": reasoning or None, "content": content.lstrip("\n")}


def _hermes_calls(text: str) -> list[Any]:
    try:
        calls = [json.loads(call) for call in _HERMES_CALL.findall(text)]
    except (ValueError, RecursionError):
        return []
    return calls if all(isinstance(call, dict) and "name" in call for call in calls) else []
