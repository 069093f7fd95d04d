"""The one record type that flows through `prep`."""

from typing import Any, Literal

import msgspec

Role = Literal["system", "user", "assistant", "tool"]


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    """One turn, in OpenAI's form."""

    role: Role
    content: str
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    """Each has `type`, `function` (`name`, and `arguments` as a JSON string) and perhaps `id`."""
    tool_call_id: str | None = None
    name: str | None = None
    weight: Literal[0, 1] = 1
    """0 makes an answer context only."""
    finish_reason: Literal["length"] | None = None
    """Set on an answer that a token limit cut off, so that no stop token follows it."""
    follow_up: bool = False
    """Set on a question to be asked once the question right before it has been answered."""


class Conversation(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    category: str | None = None
    """The row's own, by which `eval` reports."""
    chat_template_kwargs: dict[str, Any] | None = None
    """The row's own template arguments. They win over --template-arg, as a request's would."""
    conversation_id: str | None = None
    """Shared by the steps of one log. It is kept only where it is not the row's id."""


def is_supervised(message: Message) -> bool:
    """An answer that is trained on, as against one that is context only."""
    return message.role == "assistant" and message.weight == 1
