"""Runs a chat template as transformers does, in Jinja's sandbox, but on a fixed day."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, TypeAlias

import jinja2
from jinja2 import meta, nodes

from ...core.errors import DraftcacheError, UsageError
from .spec import TemplateSpec

Written: TypeAlias = dict[str, Any]
"""A message in the form that one template reads."""
Tools: TypeAlias = list[dict[str, Any]] | None

ANOTHER_TEMPLATE = "Give another template with --chat-template FILE."
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


class Refusal(DraftcacheError):
    """A conversation that this template can't express. Rejected rows are counted by `reason`."""

    def __init__(self, reason: str, cause: str, remedy: str = ANOTHER_TEMPLATE) -> None:
        super().__init__(cause, remedy)
        self.args = (reason, cause, remedy)  # What pickle passes back to __init__.
        self.reason = reason


class Renderer:
    """`usual_tools` are for a template that can't run without some, when it is probed."""

    def __init__(
        self, text: str, spec: TemplateSpec, special_tokens: Mapping[str, Any], usual_tools: Tools
    ) -> None:
        if taken := [name for name in _OWN_VARIABLES if name in spec.arguments]:
            raise UsageError(
                f"--template-arg can't set {taken[0]}.", "It is set from each conversation."
            )
        self._template = _compile(text)
        self._syntax = self._template.environment.parse(text)
        self.text, self._usual_tools = text, usual_tools
        self._variables = {
            **special_tokens,
            "documents": None,
            "strftime_now": datetime.fromisoformat(spec.date).strftime,
            **spec.arguments,
        }

    def prompt(self, messages: list[Written], tools: Tools = None) -> str:
        """What a server gives the model, to have it answer these messages."""
        return self._render(messages, tools, add_generation_prompt=True)

    def transcript(self, messages: list[Written], tools: Tools = None) -> str:
        return self._render(messages, tools, add_generation_prompt=False)

    def variables(self) -> set[str]:
        """The names that the template may read from outside."""
        return meta.find_undeclared_variables(self._syntax)

    def watched_phrases(self) -> set[str]:
        """The marks that the template looks for in a text, such as `/no_think` or `</think>`."""
        texts = [node.value for node in _operands(self._syntax) if isinstance(node, nodes.Const)]
        # Roles and field names are plain words. Separators have no letters.
        return {
            text
            for text in texts
            if isinstance(text, str) and not text.isidentifier() and any(map(str.isalpha, text))
        }

    def _render(self, messages: list[Written], tools: Tools, add_generation_prompt: bool) -> str:
        try:
            return self._template.render(
                self._variables,
                messages=messages,
                tools=tools or self._usual_tools,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Refusal(
                "the template raised an error",
                f"The chat template raised an error: {str(error).rstrip('.')}.",
            ) from error


def _compile(text: str) -> jinja2.Template:
    # transformers' own sandbox and filters. apply_chat_template would also edit the messages.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        template: jinja2.Template = _compile_jinja_template(text)
    except jinja2.TemplateSyntaxError as error:
        raise DraftcacheError(
            f"The chat template is not valid Jinja: {error.message} (line {error.lineno}).",
            ANOTHER_TEMPLATE,
        ) from error
    return template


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
