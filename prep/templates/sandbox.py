"""transformers' Jinja sandbox, with the same verdicts reached sooner.

Checking attribute access takes most of a render's time, and a mask takes several renders.
"""

from functools import cache, lru_cache
from typing import Any

from jinja2 import Template, nodes
from jinja2.sandbox import SandboxedEnvironment

_DICT_ATTRIBUTES = frozenset(dir(dict))


@lru_cache(maxsize=8)
def compile_template(text: str) -> tuple[Template, nodes.Template]:
    """The template, and its syntax tree."""
    syntax = _sandbox().parse(text)
    return _sandbox().from_string(syntax), syntax


@cache
def _sandbox() -> SandboxedEnvironment:
    # transformers has no public way to fix a template's clock, so this is one level below its API.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    original: SandboxedEnvironment = _compile_jinja_template("").environment
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(obj: Any, name: str, value: Any) -> bool:
        key = type(obj), name  # Jinja's rules look at nothing else.
        if key not in verdicts:
            verdicts[key] = original.is_safe_attribute(obj, name, value)
        return verdicts[key]

    def get_attribute(obj: Any, name: str) -> Any:
        # `message.role` is a key, which Jinja tries only after an AttributeError.
        if type(obj) is dict and name not in _DICT_ATTRIBUTES:
            return obj[name] if name in obj else quick.undefined(obj=obj, name=name)
        return type(original).getattr(quick, obj, name)

    quick = original.overlay()
    vars(quick).update(is_safe_attribute=is_safe_attribute, getattr=get_attribute)
    return quick
