"""All that is needed to build the same prompts again, on any day."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ...core.errors import DraftcacheError, UsageError
from ...core.store import expanded
from ...verifier.files import ModelFiles
from ...verifier.tokenizer import Tokenizer
from .jinja import SET_BY_EACH_CONVERSATION, variables_of


class TemplateSpec(msgspec.Struct, frozen=True, kw_only=True):
    text: str | None
    """The Jinja source. None where the model has none, and the rows came with their own ids."""
    tool_text: str | None = None
    """The source for conversations with tools, where the model keeps a second template."""
    arguments: dict[str, Any] = {}
    date: str = "2026-01-01"
    """The day that a template sees when it reads the clock."""
    stop_token_ids: tuple[int, ...] = ()
    """The tokens at which a server ends an answer."""

    def has_text_of(self, other: "TemplateSpec") -> bool:
        """Whether it is the same Jinja, whatever its arguments."""
        return (self.text, self.tool_text) == (other.text, other.tool_text)


def template_spec(
    tokenizer: Tokenizer,
    model: ModelFiles,
    *,
    chat_template: Path | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> TemplateSpec:
    """The model's own template, unless `chat_template` names a file to use instead."""
    found = _read(chat_template) if chat_template else tokenizer.chat_template
    # Models that also take images may keep the template with their processor.
    found = found or model.json("chat_template.json").get("chat_template")
    stops = _stop_token_ids(tokenizer, model)
    return _with_arguments(TemplateSpec(**_texts(found), stop_token_ids=stops), arguments or {})


def overridden(
    spec: TemplateSpec, chat_template: Path | None, arguments: Mapping[str, Any]
) -> TemplateSpec:
    """With that file's template if there is one, and these arguments added to its own."""
    texts = _texts(_read(chat_template)) if chat_template else {}
    return _with_arguments(msgspec.structs.replace(spec, **texts), arguments)


def _with_arguments(spec: TemplateSpec, typed: Mapping[str, Any]) -> TemplateSpec:
    """Only what a user has just typed is checked: stored arguments stand, read or not."""
    if not typed:
        return spec
    read = {name for text in (spec.text, spec.tool_text) if text for name in variables_of(text)}
    if unread := [name for name in typed if name not in read]:
        settable = sorted(read.difference(SET_BY_EACH_CONVERSATION))
        raise UsageError(
            f"The chat template never reads {unread[0]}, so that --template-arg would do nothing.",
            f"It reads: {', '.join(settable)}." if settable else "It takes none: leave it out.",
        )
    return msgspec.structs.replace(spec, arguments={**spec.arguments, **typed})


def _texts(found: Any) -> dict[str, Any]:
    named = found if isinstance(found, dict) else {"default": found}
    return {"text": named.get("default"), "tool_text": named.get("tool_use")}


def _read(path: Path) -> str | dict[str, str]:
    remedy = "Give --chat-template a file that holds a Jinja chat template."
    try:
        text = expanded(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise DraftcacheError(f"Could not read the chat template: {error}.", remedy) from error
    if not text.strip():
        raise DraftcacheError(f"{path} is empty.", remedy)
    try:
        settings = json.loads(text)
    except ValueError:
        return text
    # Run as Jinja, a tokenizer_config.json would wrap every conversation in its own text.
    match settings:
        case {"chat_template": str(source)}:
            return source
        case {"chat_template": list(entries)}:
            with suppress(KeyError, TypeError):
                return {entry["name"]: str(entry["template"]) for entry in entries}
    raise DraftcacheError(f"{path} is JSON, and holds no chat_template.", remedy)


def _stop_token_ids(tokenizer: Tokenizer, model: ModelFiles) -> tuple[int, ...]:
    listed = model.json("generation_config.json").get("eos_token_id")
    if listed is None:
        listed = model.json("config.json").get("eos_token_id")
    if listed is None:
        listed = model.config().get("eos_token_id")
    ids = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return tuple(dict.fromkeys(i for i in ids if isinstance(i, int) and 0 <= i < len(tokenizer)))
