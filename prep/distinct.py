"""The two steps that depend on the rows before: distinct ids, and --dedupe."""

import sqlite3
import weakref

import xxhash

from ..core.errors import DraftcacheError
from .accounting import Rejection
from .rows import Place


class Distinct:
    """Call it in row order, from one process."""

    def __init__(self, *, dedupe: bool = False) -> None:
        self._ids = _Sightings()
        self._digests = _Sightings() if dedupe else None

    def repeat(self, place: Place, digest: str) -> Rejection | None:
        """A rejection, if repeats are dropped and this conversation came before."""
        if self._digests and self._digests.add(digest) > 1:
            return Rejection(place, "duplicate", "An earlier row holds the same conversation.")
        return None

    def id_for(self, wanted: str) -> str:
        """`wanted` the first time, and then `wanted~2`, `wanted~3` and so on."""
        while (count := self._ids.add(wanted)) > 1:
            wanted = f"{wanted}~{count}"
        return wanted


class _Sightings:
    """How often each text has come. It overflows to a temporary file, so memory stays flat."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("PRAGMA journal_mode = OFF")
        self._db.execute("CREATE TABLE seen (key BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID")
        weakref.finalize(self, self._db.close)

    def add(self, text: str) -> int:
        key = (xxhash.xxh3_128_digest(text.encode()),)
        try:
            if self._db.execute("INSERT OR IGNORE INTO seen VALUES (?, 1)", key).rowcount:
                return 1
            self._db.execute("UPDATE seen SET count = count + 1 WHERE key = ?", key)
            return int(self._db.execute("SELECT count FROM seen WHERE key = ?", key).fetchone()[0])
        except sqlite3.OperationalError as error:
            raise DraftcacheError(
                f"Could not write a temporary file: {error}.",
                "Set TMPDIR to a folder with free space.",
            ) from error
