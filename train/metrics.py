"""What a run records as it goes: metrics.jsonl, a plot of it, and TensorBoard logs on request."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Literal, Self

import msgspec

from ..core.errors import import_extra
from ..core.store import atomic_file, write_error
from .losses import Score

_POSITIONS_SHOWN = 4


class Metrics(msgspec.Struct, frozen=True, kw_only=True):
    step: int
    split: Literal["train", "held_out"]
    loss: float
    accuracy: tuple[float, ...]
    """By draft position: the chance of the verifier's top token, given it at all before."""
    acceptance_length: float
    """What those accuracies imply, on the data's own text. `eval` measures the real one."""
    learning_rate: float | None = None
    gradient_norm: float | None = None

    @classmethod
    def of(
        cls,
        score: Score,
        step: int,
        split: Literal["train", "held_out"],
        learning_rate: float | None = None,
        gradient_norm: float | None = None,
    ) -> Self:
        accuracy = (score.correct / score.total.clamp(min=1)).tolist()
        return cls(
            step=step,
            split=split,
            loss=float(score.loss / score.weight),
            accuracy=tuple(accuracy),
            acceptance_length=1 + sum(accumulate(accuracy, mul)),
            learning_rate=learning_rate,
            gradient_norm=gradient_norm,
        )

    def __str__(self) -> str:
        accuracy = " ".join(f"{each:.0%}" for each in self.accuracy[:_POSITIONS_SHOWN])
        length = self.acceptance_length
        return f"loss {self.loss:.3f}, accuracy {accuracy}, implied acceptance length {length:.2f}"


def read_metrics(folder: Path) -> list[Metrics]:
    path, entries = folder / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(msgspec.DecodeError):  # A kill can cut the last line.
            entries.append(msgspec.json.decode(line, type=Metrics))
    return entries


class MetricsLog:
    def __init__(self, folder: Path, steps_done: int, *, tensorboard: bool) -> None:
        """Forgets the steps after `steps_done`, which are about to be taken again."""
        self._folder, self._path = folder, folder / "metrics.jsonl"
        self._entries = [entry for entry in read_metrics(folder) if entry.step <= steps_done]
        with atomic_file(self._path) as file:
            file.write(msgspec.json.Encoder().encode_lines(self._entries))
        self._board = None
        if tensorboard:
            writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self._board = writer(folder / "tensorboard", purge_step=steps_done + 1)

    def add(self, entry: Metrics) -> None:
        self._entries.append(entry)
        try:
            with self._path.open("ab") as file:
                file.write(msgspec.json.encode(entry) + b"\n")
        except OSError as error:
            raise write_error(self._path, error) from error
        if self._board:
            scalars = {"loss": entry.loss, "acceptance_length": entry.acceptance_length}
            scalars |= {f"accuracy_{at}": value for at, value in enumerate(entry.accuracy, 1)}
            for name, value in scalars.items():
                self._board.add_scalar(f"{entry.split}/{name}", value, entry.step)

    def publish(self) -> None:
        """Bring the plot and TensorBoard up to date."""
        _plot(self._entries, self._folder / "metrics.png")
        if self._board:
            self._board.flush()

    def close(self) -> None:
        if self._board:
            self._board.close()


def _plot(entries: Sequence[Metrics], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    loss, accuracy, length = figure.subplots(1, 3)
    for split, style, alpha in (("train", "-", 0.5), ("held_out", "o--", 1.0)):
        rows = [entry for entry in entries if entry.split == split]
        steps, name = [row.step for row in rows], split.replace("_", " ")
        loss.plot(steps, [row.loss for row in rows], style, alpha=alpha, label=name)
        length.plot(steps, [row.acceptance_length for row in rows], style, alpha=alpha, label=name)
        by_position = zip(*(row.accuracy[:_POSITIONS_SHOWN] for row in rows), strict=True)
        for at, values in enumerate(by_position):
            label = f"position {at + 1}" if split == "train" else None
            accuracy.plot(steps, values, style, color=f"C{at + 2}", alpha=alpha, label=label)
    titles = ("Loss", "Accuracy (dots: held out)", "Implied acceptance length")
    for axes, title in zip((loss, accuracy, length), titles, strict=True):
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    with atomic_file(path) as file:
        figure.savefig(file, format="png", dpi=110)
