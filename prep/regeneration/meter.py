"""Progress, for rows that finish in any order and on any thread."""

import threading

from ...core.console import Progress


class Meter:
    def __init__(self, progress: Progress, resumed: int) -> None:
        """The first `resumed` rows are replayed from the journal, and must not flatter the rate."""
        self._progress, self._replaying = progress, resumed
        self._lock = threading.Lock()

    def count(self, rows: int = 0) -> None:
        """With no rows, this only keeps the display alive."""
        with self._lock:
            replayed = min(rows, self._replaying)
            self._replaying -= replayed
            self._progress.advance(rows - replayed)
