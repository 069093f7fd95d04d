"""The figures of one step, or of one held-out score."""

from contextlib import suppress
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Literal, Self

import msgspec

from .losses import Score

METRICS = "metrics.jsonl"
POSITIONS_SHOWN = 4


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

    def scalars(self) -> dict[str, float]:
        """As trackers name them."""
        named = {f"accuracy_{at}": value for at, value in enumerate(self.accuracy, 1)}
        for name in ("loss", "acceptance_length", "learning_rate", "gradient_norm"):
            if (value := getattr(self, name)) is not None:
                named[name] = value
        return {f"{self.split}/{name}": value for name, value in named.items()}

    def __str__(self) -> str:
        accuracy = " ".join(f"{each:.0%}" for each in self.accuracy[:POSITIONS_SHOWN])
        length = self.acceptance_length
        return f"loss {self.loss:.3f}, accuracy {accuracy}, implied acceptance length {length:.2f}"


def read_metrics(folder: Path) -> list[Metrics]:
    path, entries = folder / METRICS, []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(msgspec.DecodeError):  # A kill can cut the last line.
            entries.append(msgspec.json.decode(line, type=Metrics))
    return entries
