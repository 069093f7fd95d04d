"""Tells which stage wrote a path, for the commands that take any stage's output."""

from typing import Literal

from ..core.errors import DraftcacheError
from ..core.manifest import kind_of
from ..core.store import Store

Kind = Literal["selection", "prepared", "cache", "run"]
_FOLDERS: tuple[Kind, ...] = ("prepared", "cache", "run")


def kind_at(path: str) -> Kind:
    store = Store(path)
    if store.folder and store.folder.is_file():
        return "selection"
    found = kind_of(store)
    for kind in _FOLDERS:
        if kind == found:
            return kind
    raise DraftcacheError(
        f"{store} holds draftcache's {found} output, which this command doesn't read.",
        "Give a selection, prepared data, a cache or a run.",
    )
