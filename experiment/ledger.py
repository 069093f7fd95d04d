"""What each step was last run with, so that an edit is judged before any work."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from ..core.errors import DamageError
from ..core.records import Record, fingerprint
from ..core.store import Store

LEDGER = "experiment.json"
_MAY_HOLD_SECRETS = ("request_args", "engine_args")


class Entry(msgspec.Struct, frozen=True):
    settings: dict[str, Any]
    """By the file's keys."""
    finished: bool
    inputs: str | None = None
    """A fingerprint of what it read."""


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


def as_recorded(settings: Mapping[str, Any]) -> dict[str, Any]:
    hidden = {
        key: fingerprint(value)[:16] if key.endswith(_MAY_HOLD_SECRETS) else value
        for key, value in settings.items()
    }
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(hidden))
    return plain
