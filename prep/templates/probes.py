"""Made-up messages, whose words can be found again in whatever a template makes of them."""

import json
from typing import Any

from ..conversation import Message

SYSTEM = "Zq7system"
QUESTION = "Zq7question"
FOLLOW_UP = "Zq7followup"
ANSWER = "Zq7answer"
REASONING = "Zq7reasoning"
ARGUMENT = "Zq7argument"
RESULT = "Zq7result"
DESCRIPTION = "Zq7description"

TOOLS: list[dict[str, Any]] = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": DESCRIPTION,
            "parameters": {
                "type": "object",
                "properties": {"word": {"type": "string", "description": "A word."}},
                "required": ["word"],
            },
        },
    }
]

_CALL_ID = "call00001"  # Some templates insist on nine letters and digits.
_CALL = {
    "type": "function",
    "id": _CALL_ID,
    "function": {"name": "look_up", "arguments": json.dumps({"word": ARGUMENT})},
}

INSTRUCTS = Message("system", SYSTEM)
ASKS = Message("user", QUESTION)
ASKS_AGAIN = Message("user", FOLLOW_UP)
ANSWERS = Message("assistant", ANSWER)
REASONS = Message("assistant", ANSWER, reasoning_content=REASONING)
CALLS = Message("assistant", "", tool_calls=[_CALL])
CALLS_TWICE = Message("assistant", "", tool_calls=[_CALL, _CALL | {"id": "call00002"}])
REASONS_AND_CALLS = Message("assistant", "", reasoning_content=REASONING, tool_calls=[_CALL])
REASONS_SAYS_AND_CALLS = Message("assistant", ANSWER, REASONING, tool_calls=[_CALL])
RETURNS = Message("tool", RESULT, tool_call_id=_CALL_ID, name="look_up")
