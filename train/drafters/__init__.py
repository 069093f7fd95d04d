"""The drafters by name. A new one is a module beside this file, and an entry in the table."""

import importlib
from typing import TYPE_CHECKING, Any

from ...core.errors import DraftcacheError

if TYPE_CHECKING:
    from .base import Drafter

# Module to class, as text, so that listing the names needs no torch.
DRAFTERS = {"eagle3": "Eagle3", "dflash": "DFlash"}
DEFAULT_DRAFTER = "eagle3"


def drafter_class(name: str) -> "type[Drafter[Any]]":
    if name not in DRAFTERS:
        raise DraftcacheError(f"This draftcache has no {name!r} drafter.", "Upgrade draftcache.")
    module = importlib.import_module(f".{name}", __package__)
    found: type[Drafter[Any]] = getattr(module, DRAFTERS[name])
    return found
