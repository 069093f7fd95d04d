"""Runs a chat template as transformers does, in Jinja's sandbox, but on a fixed day."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, TypeAlias

from jinja2 import nodes

from ...core.errors import UsageError
from ..rows import Rejected
from .jinja import ANOTHER_TEMPLATE, SET_BY_EACH_CONVERSATION, compile_template
from .spec import TemplateSpec

TemplateMessage: TypeAlias = dict[str, Any]
"""A message in the form that one template reads."""
Tools: TypeAlias = list[dict[str, Any]] | None


class Renderer:
    """`usual_tools` are for a template that can't run without some, when it is probed."""

    def __init__(
        self, text: str, spec: TemplateSpec, special_tokens: Mapping[str, Any], usual_tools: Tools
    ) -> None:
        if taken := [name for name in SET_BY_EACH_CONVERSATION if name in spec.arguments]:
            raise UsageError(
                f"--template-arg can't set {taken[0]}.", "It is set from each conversation."
            )
        self._template = compile_template(text)
        self._syntax = self._template.environment.parse(text)
        self.text, self._usual_tools = text, usual_tools
        self._variables = {
            **special_tokens,
            "documents": None,
            "strftime_now": datetime.fromisoformat(spec.date).strftime,
            **spec.arguments,
        }

    def prompt(self, messages: list[TemplateMessage], tools: Tools = None) -> str:
        """What a server gives the model, to have it answer these messages."""
        return self._render(messages, tools, add_generation_prompt=True)

    def transcript(self, messages: list[TemplateMessage], tools: Tools = None) -> str:
        return self._render(messages, tools, add_generation_prompt=False)

    def watched_phrases(self) -> set[str]:
        """The marks that the template looks for in a text, such as `/no_think` or `</think>`."""
        texts = [node.value for node in _operands(self._syntax) if isinstance(node, nodes.Const)]
        # Roles and field names are plain words. Separators have no letters.
        return {
            text
            for text in texts
            if isinstance(text, str) and not text.isidentifier() and any(map(str.isalpha, text))
        }

    def _render(
        self, messages: list[TemplateMessage], tools: Tools, add_generation_prompt: bool
    ) -> str:
        try:
            return self._template.render(
                self._variables,
                messages=messages,
                tools=tools or self._usual_tools,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Rejected(
                "the template raised an error",
                f"The chat template raised an error: {str(error).rstrip('.')}.",
                ANOTHER_TEMPLATE,
            ) from error


def _operands(syntax: nodes.Template) -> Iterator[nodes.Node]:
    """Whatever is compared, handed to a method, or named for later use."""
    for comparison in syntax.find_all(nodes.Compare):
        yield comparison.expr
        yield from (operand.expr for operand in comparison.ops)
    for call in syntax.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr):
            yield from call.args
    for assignment in syntax.find_all(nodes.Assign):
        yield assignment.node
