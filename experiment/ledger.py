"""What each step was last run with, so that an edit is judged before any work."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from ..core.errors import DamageError
from ..core.records import Record, fingerprint
from ..core.store import Store

LEDGER = "experiment.json"
_CONTENT = "content:"


class Entry(msgspec.Struct, frozen=True):
    settings: dict[str, Any]
    """By the file's keys."""
    upstream: str
    """A fingerprint of the settings of all the steps that lead to it."""
    finished: bool
    outcome: str | None = None
    """A fingerprint of what it read and wrote, for a step that is passed over while that stays."""


class Ledger(Record, frozen=True, kw_only=True):
    KIND: ClassVar[str] = "experiment"

    steps: dict[str, Entry] = msgspec.field(default_factory=dict)

    @classmethod
    def read(cls, store: Store) -> "Ledger":
        if not store.exists(LEDGER):
            return cls()
        try:
            return cls.from_bytes(store.read(LEDGER), store.describe(LEDGER))
        except DamageError as error:
            remedy = (
                "Delete it, and run the command with --overwrite. Work that still fits is kept."
            )
            raise DamageError(error.cause, remedy) from error

    def enter(self, store: Store, step: str, entry: Entry) -> None:
        if self.steps.get(step) != entry:
            self.steps[step] = entry
            store.write(LEDGER, self.to_bytes())


def content(value: object) -> str | None:
    """Stands for what a path holds, or for a value that may be a secret."""
    return _CONTENT + fingerprint(value)[:32] if value else None


def edit_in_words(key: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    if any(str(each.get(key)).startswith(_CONTENT) for each in (then, now)):
        return f"{key} has changed, or what it names has"
    was, is_now = (repr(each[key]) if key in each else "not given" for each in (then, now))
    return f"{key} was {was}, and is {is_now}"
