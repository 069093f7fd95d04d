"""Keeps what is costly to build from a cache while its `Store` lives, and out of pickles."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from ..core.store import Store

Built = TypeVar("Built")

_built: WeakKeyDictionary[Store, dict[Hashable, Any]] = WeakKeyDictionary()
_building = threading.Lock()
# A DataLoader worker must not inherit the lock from a thread that it lacks.
os.register_at_fork(
    before=_building.acquire, after_in_parent=_building.release, after_in_child=_building.release
)


def once_for(store: Store, key: Hashable, build: Callable[[], Built]) -> Built:
    with _building:
        known = _built.setdefault(store, {})
        if key not in known:
            known[key] = build()
        found: Built = known[key]
        return found
