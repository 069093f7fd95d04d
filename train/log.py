"""What a run records as it goes: metrics.jsonl, a plot of it, and trackers on request."""

import msgspec

from ..core.store import atomic_file, write_error
from .metrics import METRICS, Metrics, read_metrics
from .plot import plot
from .trackers import TrackedRun, Tracking


class MetricsLog:
    def __init__(self, run: TrackedRun, trackers: list[str]) -> None:
        """Forgets the steps that are about to be taken again."""
        self._folder, self._path = run.folder, run.folder / METRICS
        self._entries = [each for each in read_metrics(run.folder) if each.step <= run.steps_done]
        with atomic_file(self._path) as file:
            file.write(msgspec.json.Encoder().encode_lines(self._entries))
        self._trackers = [Tracking(name, run) for name in trackers]

    def has_scored(self, step: int) -> bool:
        return any((each.step, each.split) == (step, "held_out") for each in self._entries)

    def add(self, entry: Metrics) -> None:
        self._entries.append(entry)
        try:
            with self._path.open("ab") as file:
                file.write(msgspec.json.encode(entry) + b"\n")
        except OSError as error:
            raise write_error(self._path, error) from error
        for tracker in self._trackers:
            tracker.add(entry.step, entry.scalars())

    def publish(self) -> None:
        plot(self._entries, self._folder / "metrics.png")

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()
