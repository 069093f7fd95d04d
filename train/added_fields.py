"""Keeps stored settings meaning what they meant, as fields are added and defaults change."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec

from ..core.errors import DraftcacheError

Settings = TypeVar("Settings", bound=msgspec.Struct)


class WhenAbsent(NamedTuple):
    """Annotates a field that was added after a release, with what was done before it.

    For example, `dropout: Annotated[float, WhenAbsent(0.0)] = 0.1`.
    """

    value: Any


def absent_values(kind: type[msgspec.Struct]) -> dict[str, Any]:
    return {
        field.name: mark.value
        for field in msgspec.structs.fields(kind)
        for mark in getattr(field.type, "__metadata__", ())
        if isinstance(mark, WhenAbsent)
    }


def from_stored(kind: type[Settings], stored: Mapping[str, Any]) -> Settings:
    """No default is ever taken: defaults are for new runs."""
    fields = {**absent_values(kind), **stored}
    if odd := fields.keys() ^ set(kind.__struct_fields__):
        raise DraftcacheError(
            f"The run's settings and this draftcache's differ in having {min(odd)}.",
            "Upgrade draftcache, or use the release that trained the run.",
        )
    return msgspec.convert(fields, kind)
