"""A stage's settings: each one's type, default and help stand together, once."""

import os
from functools import cache
from pathlib import Path
from typing import Any, get_args

import msgspec

from .errors import UsageError


def option(
    description: str, *, flag: str | None = None, metavar: str | None = None, **limits: Any
) -> msgspec.Meta:
    """Annotate a field of `Options`. The limits are msgspec's: `ge`, `gt`, `le`, `lt`."""
    return msgspec.Meta(description=description, extra={"flag": flag, "metavar": metavar}, **limits)


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """Checked on construction, so Python callers meet the same errors as the command line."""

    def __post_init__(self) -> None:
        for field in _fields(type(self)):
            given = getattr(self, field.name)
            plain = os.fspath(given) if isinstance(given, os.PathLike) else given
            try:
                value = msgspec.convert(plain, field.type, dec_hook=lambda _, text: Path(text))
            except msgspec.ValidationError as error:
                raise UsageError(
                    f"{flag_of(field)} can't be {given!r}: {error}.",
                    meta_of(field).description or "",
                ) from error
            msgspec.structs.force_setattr(self, field.name, value)


@cache
def _fields(options: type[Options]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(options)


def meta_of(field: msgspec.structs.FieldInfo) -> msgspec.Meta:
    meta: msgspec.Meta = get_args(field.type)[-1]
    return meta


def flag_of(field: msgspec.structs.FieldInfo) -> str:
    return (meta_of(field).extra or {}).get("flag") or f"--{field.name.replace('_', '-')}"
