"""The form in which one template wants its messages, found by trying each form on it."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from ...core.errors import DraftcacheError
from ..conversation import Message
from ..rows import Rejected
from . import probes
from .jinja import ANOTHER_TEMPLATE
from .render import Renderer, TemplateMessage, Tools

THINK, END_THINK = "<think>", "</think>"
_OPEN_THINK_TAG = re.compile(r"<[\w:]*think[\w:]*>(?=\s*\Z)")
_LAST_TAG = re.compile(r"(<[^<>]*>|\[[^\[\]]*\])[^<>\[\]]*\Z")
_WITHOUT_TOOLS = (
    "If the model is served with tools, give the template that its server uses with "
    "--chat-template FILE. If it is not, go on without these rows."
)

Reasoning = Literal["field", "inline", "after prompt", "off", "unknown"]


@dataclass(frozen=True)
class TemplateCapabilities:
    content_as_parts: bool = False
    arguments_as_text: bool = False
    null_beside_calls: bool = False
    """Whether the template writes calls only where the content is None."""
    text_beside_reasoned_calls: bool = True
    """Whether the template takes text, reasoning and calls in one answer."""
    most_calls: Literal[0, 1] | None = None
    """How many tool calls the template shows in one answer. None is any number."""
    shows_results: bool = True
    shows_tools: bool = True
    shows_system: bool = True
    reasoning: Reasoning = "field"
    """Where reasoning goes: in a field of the message, in its content, or straight after the
    prompt, where the model reasons but the template never writes it. `off` means that the prompt
    rules reasoning out, and `unknown` that the template has never heard of it."""
    reasoning_opener: str | None = None

    def write(self, message: Message) -> TemplateMessage:
        text, reasoning = message.content, message.reasoning_content
        if reasoning and message.tool_calls and not self.text_beside_reasoned_calls:
            text = ""
        if reasoning and self.reasoning == "inline":
            text = f"{THINK}\n{reasoning}\n{END_THINK}\n\n{text}"
        written: TemplateMessage = {"role": message.role, "content": text}
        if self.content_as_parts:
            written["content"] = [{"type": "text", "text": text}]
        if reasoning and self.reasoning == "field":
            written |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
        if message.tool_calls:
            written["tool_calls"] = [self._write_call(call) for call in message.tool_calls]
            if self.null_beside_calls:
                written["content"] = None
        if message.tool_call_id is not None:
            written["tool_call_id"] = message.tool_call_id
        if message.name is not None:
            written["name"] = message.name
        return written

    def check(self, message: Message) -> None:
        """Refuse a message that the template would drop in silence."""
        if message.tool_calls and self.most_calls == 0:
            raise Rejected(
                "the template has no tool calls",
                "The chat template omits tool calls, so this row's answers can't be written.",
                _WITHOUT_TOOLS,
            )
        if message.tool_calls and self.most_calls == 1 and len(message.tool_calls) > 1:
            raise Rejected(
                "the template has no parallel tool calls",
                "The chat template takes one tool call an answer, and this answer has more.",
                "Give each call an answer of its own, or go on without these rows.",
            )
        if message.role == "tool" and not self.shows_results:
            raise Rejected(
                "the template has no tool results",
                "The chat template omits tool results.",
                _WITHOUT_TOOLS,
            )

    def opens_reasoning(self, prompt: str) -> bool:
        return self.reasoning_opener is not None and prompt.rstrip().endswith(self.reasoning_opener)

    def _write_call(self, call: dict[str, Any]) -> dict[str, Any]:
        if self.arguments_as_text:
            return call
        function = call["function"]
        try:
            arguments = json.loads(function["arguments"] or "{}")
            json.dumps(arguments, ensure_ascii=False).encode()  # No tokenizer takes a surrogate.
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise Rejected(
                "tool arguments are not a JSON object",
                f"The arguments of a call to {function['name']} are not a JSON object.",
                "Mend them in the data: the chat template reads them one by one.",
            )
        return call | {"function": function | {"arguments": arguments}}


def probe_capabilities(render: Renderer) -> TemplateCapabilities:
    capabilities = _learn_calls(render, _learn_content(render))
    with_tools = _try(render, capabilities, [probes.ASKS], probes.TOOLS)
    with_system = _try(render, capabilities, [probes.INSTRUCTS, probes.ASKS])
    with_result = _try(
        render, capabilities, [probes.ASKS, probes.CALLS, probes.RETURNS], probes.TOOLS
    )
    capabilities = replace(
        capabilities,
        shows_tools=probes.DESCRIPTION in with_tools,
        shows_system=probes.SYSTEM in with_system,
        shows_results=probes.RESULT in with_result,
    )
    capabilities = _learn_reasoning(render, capabilities)
    takes_all = _try(
        render, capabilities, [probes.ASKS, probes.REASONS_SAYS_AND_CALLS], probes.TOOLS
    )
    return replace(capabilities, text_beside_reasoned_calls=bool(takes_all))


def _try(
    render: Renderer,
    capabilities: TemplateCapabilities,
    messages: list[Message],
    tools: Tools = None,
) -> str:
    """A transcript if the assistant spoke last, or else a prompt. Empty if the template raises."""
    written = [capabilities.write(message) for message in messages]
    how = render.transcript if messages[-1].role == "assistant" else render.prompt
    try:
        return how(written, tools)
    except Rejected:
        return ""


def _learn_content(render: Renderer) -> TemplateCapabilities:
    exchange = [probes.ASKS, probes.ANSWERS]
    for capabilities in (TemplateCapabilities(), TemplateCapabilities(content_as_parts=True)):
        text = _try(render, capabilities, exchange)
        if probes.QUESTION in text and probes.ANSWER in text.rpartition(probes.QUESTION)[2]:
            return capabilities
    render.transcript([*map(TemplateCapabilities().write, exchange)])  # It may say why.
    raise DraftcacheError(
        "The chat template does not write a question and then its answer.", ANOTHER_TEMPLATE
    )


def _learn_calls(render: Renderer, plain: TemplateCapabilities) -> TemplateCapabilities:
    # Objects come first, since servers parse the arguments before they render.
    for as_text, null in ((False, False), (True, False), (False, True), (True, True)):
        capabilities = replace(plain, arguments_as_text=as_text, null_beside_calls=null)
        text = _try(render, capabilities, [probes.ASKS, probes.CALLS], probes.TOOLS)
        as_python, encoded_twice = f"{{'word': '{probes.ARGUMENT}'}}", f'\\"{probes.ARGUMENT}'
        if probes.ARGUMENT in text and as_python not in text and encoded_twice not in text:
            twice = _try(render, capabilities, [probes.ASKS, probes.CALLS_TWICE], probes.TOOLS)
            parallel = twice.count(probes.ARGUMENT) > text.count(probes.ARGUMENT)
            return replace(capabilities, most_calls=None if parallel else 1)
    return replace(plain, most_calls=0)


def _learn_reasoning(render: Renderer, capabilities: TemplateCapabilities) -> TemplateCapabilities:
    # Some templates write reasoning only beside a tool call.
    for answer, tools in ((probes.REASONS, None), (probes.REASONS_AND_CALLS, probes.TOOLS)):
        prompt = _try(render, capabilities, [probes.ASKS], tools)
        before, shown, _ = _try(render, capabilities, [probes.ASKS, answer], tools).partition(
            probes.REASONING
        )
        if shown and before.startswith(prompt):
            opener = _LAST_TAG.search(before)
            return replace(capabilities, reasoning_opener=opener[0].rstrip() if opener else None)
    prompt = _try(render, capabilities, [probes.ASKS])
    if opener := _OPEN_THINK_TAG.search(prompt):
        return replace(capabilities, reasoning="after prompt", reasoning_opener=opener[0])
    plain = _try(render, capabilities, [probes.ASKS, probes.ANSWERS])
    if END_THINK in prompt.rpartition(probes.QUESTION)[2] or not plain.startswith(prompt):
        return replace(capabilities, reasoning="off")
    inline = replace(capabilities, reasoning="inline")
    if probes.REASONING not in _try(render, inline, [probes.ASKS, probes.REASONS]):
        return replace(capabilities, reasoning="after prompt")  # It strips what the model writes.
    return (
        inline
        if THINK in render.text or END_THINK in render.text
        else replace(capabilities, reasoning="unknown")
    )
