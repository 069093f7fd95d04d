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
from ...verifier.tokenizer import Tokenizer, rendering_code
from .jinja import RESERVED_NAMES, variables_of
from .python import names_in, runs_jinja


class TemplateSpec(msgspec.Struct, frozen=True, kw_only=True):
    text: str | None
    """The Jinja source. None where the model has none, and the rows came with their own ids.
    Empty where `code` does all the rendering."""
    tool_text: str | None = None
    """The source for conversations with tools, where the model keeps a second template."""
    code: str | msgspec.UnsetType = msgspec.UNSET
    """The tokenizer's Python source, where that renders conversations. It is only ever read.
    While unset it is in no manifest and no fingerprint."""
    arguments: dict[str, Any] = {}
    date: str = "2026-01-01"
    """The day that a template sees when it reads the clock."""
    stop_token_ids: tuple[int, ...] = ()
    """The tokens at which a server ends an answer."""

    def has_text_of(self, other: "TemplateSpec") -> bool:
        """Whether it is the same source, whatever its arguments."""
        return (self.text, self.tool_text, self.code) == (other.text, other.tool_text, other.code)

    def variables(self) -> set[str]:
        """The arguments that it may read."""
        texts = filter(None, (self.text, self.tool_text))
        names = set().union(*map(variables_of, texts), names_in(self.code or ""))
        return names.difference(RESERVED_NAMES)


def template_spec(
    tokenizer: Tokenizer,
    model: ModelFiles,
    *,
    chat_template: Path | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> TemplateSpec:
    """The model's own template, unless `chat_template` names a file to use instead."""
    # Models that also take images may keep the template with their processor.
    found = tokenizer.chat_template or model.json("chat_template.json").get("chat_template")
    code = rendering_code(model)
    own = TemplateSpec(
        **_texts(found or ("" if code else None)),
        code=code or msgspec.UNSET,
        stop_token_ids=_stop_token_ids(tokenizer, model),
    )
    return overridden(own, chat_template, arguments or {})


def overridden(
    spec: TemplateSpec, chat_template: Path | None, arguments: Mapping[str, Any]
) -> TemplateSpec:
    """With that file's template if there is one, and these arguments added to its own."""
    if chat_template:
        code = spec.code if spec.code and runs_jinja(spec.code) else msgspec.UNSET
        spec = msgspec.structs.replace(spec, **_texts(_read(chat_template)), code=code)
    return _with_arguments(spec, arguments)


def _with_arguments(spec: TemplateSpec, typed: Mapping[str, Any]) -> TemplateSpec:
    """Only what a user has just typed is checked: stored arguments stand, read or not."""
    if not typed:
        return spec
    refuse_reserved(typed)
    read = spec.variables()
    if unread := [name for name in typed if name not in read]:
        raise UsageError(
            f"The chat template never reads {unread[0]}, so that --template-arg would do nothing.",
            f"It reads: {', '.join(sorted(read))}." if read else "It takes none: leave it out.",
        )
    return msgspec.structs.replace(spec, arguments={**spec.arguments, **typed})


def refuse_reserved(arguments: Mapping[str, Any]) -> None:
    if taken := [name for name in RESERVED_NAMES if name in arguments]:
        raise UsageError(f"--template-arg can't set {taken[0]}.", "It is set for each prompt.")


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
    listed = model.base().json("generation_config.json").get("eos_token_id")
    if listed is None:
        listed = model.base().json("config.json").get("eos_token_id")
    if listed is None:
        listed = model.config().get("eos_token_id")
    ids = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return tuple(dict.fromkeys(i for i in ids if isinstance(i, int) and 0 <= i < len(tokenizer)))
