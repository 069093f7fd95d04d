"""A stage's settings: each one's type, default and help stand together, once."""

import operator
import os
from functools import cache
from pathlib import Path
from typing import Any, get_args

import msgspec

from .errors import UsageError

_LIMITS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "below"),
}


def option(
    description: str, *, flag: str | None = None, metavar: str | None = None, **limits: float
) -> msgspec.Meta:
    """Annotate a field of `Options`. The limits are `ge`, `gt`, `le` and `lt`."""
    extra = {"flag": flag, "metavar": metavar, "limits": limits}
    return msgspec.Meta(description=description, extra=extra)


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """Checked on construction, so Python callers meet the same errors as the command line."""

    def __post_init__(self) -> None:
        for field in _fields(type(self)):
            msgspec.structs.force_setattr(
                self, field.name, _checked(field, getattr(self, field.name))
            )


def _checked(field: msgspec.structs.FieldInfo, given: object) -> Any:
    cause = f"{flag_of(field)} can't be {given!r}."
    plain = os.fspath(given) if isinstance(given, os.PathLike) else given
    try:
        value = msgspec.convert(plain, field.type, dec_hook=lambda _, text: Path(text))
    except msgspec.ValidationError as error:
        raise UsageError(cause, f"{error}.") from error
    for name, limit in (meta_of(field).extra or {})["limits"].items():
        holds, words = _LIMITS[name]
        if value is not None and not holds(value, limit):
            raise UsageError(cause, f"It must be {words} {limit:,}.")
    return value


@cache
def _fields(options: type[Options]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(options)


def meta_of(field: msgspec.structs.FieldInfo) -> msgspec.Meta:
    meta: msgspec.Meta = get_args(field.type)[-1]
    return meta


def flag_of(field: msgspec.structs.FieldInfo) -> str:
    return (meta_of(field).extra or {}).get("flag") or f"--{field.name.replace('_', '-')}"
