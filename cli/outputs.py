"""Tells which stage wrote a path, for the commands that take any stage's output."""

from collections.abc import Collection

from ..core.errors import DraftcacheError
from ..core.manifest import KINDS, kind_of
from ..core.store import Store


def kind_at(path: str, known: Collection[str]) -> str:
    store = Store(path)
    kind = "selection" if store.folder and store.folder.is_file() else kind_of(store)
    if kind not in known:
        raise DraftcacheError(
            f"{store} holds {KINDS.get(kind, kind)}, which this command doesn't read.",
            f"Give {' or '.join(KINDS[each] for each in known)}.",
        )
    return kind
