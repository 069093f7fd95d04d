"""The drafters. A new one is a file here, and a row of the table in `core/drafters.py`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from ...core.drafters import DRAFTERS
from ...core.errors import DraftcacheError

if TYPE_CHECKING:
    from .base import Drafter


def drafter_class(name: str) -> "type[Drafter[Any]]":
    if name not in DRAFTERS:
        raise DraftcacheError(f"This draftcache has no {name!r} drafter.", "Upgrade draftcache.")
    found: type[Drafter[Any]] = resolve_name(DRAFTERS[name].implementation)
    return found
