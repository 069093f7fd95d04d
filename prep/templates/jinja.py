"""Compiles a chat template in transformers' own sandbox, with its filters."""

import jinja2
from jinja2 import meta

from ...core.errors import DraftcacheError

ANOTHER_TEMPLATE = "Give another template with --chat-template FILE."
SET_BY_EACH_CONVERSATION = ("messages", "tools", "add_generation_prompt")


def compile_template(text: str) -> jinja2.Template:
    # The public `render_jinja_template` copies and edits the messages, and hides the syntax tree.
    try:
        from transformers.utils.chat_template_utils import _compile_jinja_template
    except ImportError as error:
        raise DraftcacheError(
            f"This transformers has no template compiler that draftcache knows: {error}.",
            "Upgrade draftcache, or install the transformers that its constraints.txt names.",
        ) from error
    try:
        template: jinja2.Template = _compile_jinja_template(text)
    except jinja2.TemplateSyntaxError as error:
        raise DraftcacheError(
            f"The chat template is not valid Jinja: {error.message} (line {error.lineno}).",
            ANOTHER_TEMPLATE,
        ) from error
    return template


def variables_of(text: str) -> set[str]:
    """The names that a template may read from outside."""
    return meta.find_undeclared_variables(compile_template(text).environment.parse(text))
