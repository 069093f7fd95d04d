"""A run's curves. Training figures are smoothed, since one step's are mostly noise."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.store import atomic_file
from .metrics import POSITIONS_SHOWN, Metrics

_WINDOWS_IN_A_RUN = 30


def plot(entries: Sequence[Metrics], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    loss, accuracy, length = figure.subplots(1, 3)
    for split, style in (("train", "-"), ("held_out", "o--")):
        rows = [entry for entry in entries if entry.split == split]
        steps, name = [row.step for row in rows], split.replace("_", " ")
        shown = smoothed if split == "train" else np.asarray
        loss.plot(steps, shown([row.loss for row in rows]), style, label=name)
        length.plot(steps, shown([row.acceptance_length for row in rows]), style, label=name)
        by_position = zip(*(row.accuracy[:POSITIONS_SHOWN] for row in rows), strict=True)
        for at, values in enumerate(by_position):
            label = f"position {at + 1}" if split == "train" else None
            accuracy.plot(steps, shown(values), style, color=f"C{at + 2}", label=label)
    titles = ("Loss", "Accuracy (dots: held out)", "Implied acceptance length")
    for axes, title in zip((loss, accuracy, length), titles, strict=True):
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    with atomic_file(path) as file:
        figure.savefig(file, format="png", dpi=110)


def smoothed(values: Sequence[float]) -> NDArray[Any]:
    """A moving mean that is centred, so that it doesn't lag. It narrows toward the steep start."""
    at, sums = np.arange(len(values)), np.cumsum([0.0, *values])
    reach = np.minimum(at // 2, len(values) // _WINDOWS_IN_A_RUN + 1)
    start, stop = at - reach, np.minimum(at + reach + 1, len(values))
    means: NDArray[Any] = (sums[stop] - sums[start]) / (stop - start)
    return means
