"""Compiles a chat template in transformers' own sandbox, with its filters."""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, cast

import jinja2
from jinja2 import meta, nodes

from ...core.errors import DraftcacheError

ANOTHER_TEMPLATE = "Give another template with --chat-template FILE."
RESERVED_NAMES = (
    *("messages", "tools", "add_generation_prompt"),
    *("conversation", "chat_template", "tokenize"),  # `apply_chat_template` takes these itself.
)

_DICT_ATTRIBUTES = frozenset(dir(dict))


@lru_cache(maxsize=8)
def compile_template(text: str) -> jinja2.Template:
    try:
        template = _sandbox().from_string(text)
    except jinja2.TemplateSyntaxError as error:
        raise DraftcacheError(
            f"The chat template is not valid Jinja: {error.message} (line {error.lineno}).",
            ANOTHER_TEMPLATE,
        ) from error
    template.globals = dict(template.globals)  # Each render copies them, and a chain is slow to.
    return template


@cache
def _sandbox() -> jinja2.Environment:
    """A copy of transformers', with the same verdicts. Reaching them took half of a render."""
    # The public `render_jinja_template` copies and edits the messages, and hides the syntax tree.
    try:
        from transformers.utils.chat_template_utils import _compile_jinja_template
    except ImportError as error:
        raise DraftcacheError(
            f"This transformers has no template compiler that draftcache knows: {error}.",
            "Upgrade draftcache, or install the transformers that its constraints.txt names.",
        ) from error
    sandbox, verdicts = _compile_jinja_template("").environment.overlay(), {}
    is_safe, look_up = sandbox.is_safe_attribute, sandbox.getattr

    def remembered(holder: Any, name: str, value: Any) -> Any:
        key = type(holder), name  # The sandbox judges by these alone.
        if key not in verdicts:
            verdicts[key] = is_safe(holder, name, value)
        return verdicts[key]

    def key_or_attribute(holder: Any, name: str) -> Any:
        if type(holder) is dict and name not in _DICT_ATTRIBUTES:
            return holder[name] if name in holder else sandbox.undefined(obj=holder, name=name)
        return look_up(holder, name)

    sandbox.is_safe_attribute, sandbox.getattr = remembered, key_or_attribute
    return cast(jinja2.Environment, sandbox)


def variables_of(text: str) -> set[str]:
    """The names that a template may read from outside."""
    return meta.find_undeclared_variables(_syntax(text))


def compared_texts(text: str) -> set[str]:
    """The strings that a template compares, hands to a method, or names for later use."""
    operands = _operands(_syntax(text))
    values = (node.value for node in operands if isinstance(node, nodes.Const))
    return {value for value in values if isinstance(value, str)}


@lru_cache(maxsize=8)
def _syntax(text: str) -> nodes.Template:
    return compile_template(text).environment.parse(text)


def _operands(syntax: nodes.Template) -> Iterator[nodes.Node]:
    for comparison in syntax.find_all(nodes.Compare):
        yield comparison.expr
        yield from (operand.expr for operand in comparison.ops)
    for call in syntax.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr):
            yield from call.args
    for assignment in syntax.find_all(nodes.Assign):
        yield assignment.node
