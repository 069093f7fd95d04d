"""How well a drafter's confidence foretells acceptance."""

from collections.abc import Sequence
from typing import Self

import msgspec
import numpy as np

_BINS = 10


class Calibration(msgspec.Struct, frozen=True, kw_only=True):
    """Over the drafted tokens that were verified, all before them in their round having passed."""

    tokens: int
    mean_confidence: float
    accepted_share: float
    expected_calibration_error: float
    """The mean gap between those two, within ten equal bins of confidence."""

    @classmethod
    def of(cls, forecasts: Sequence[tuple[float, bool]]) -> Self:
        confidence, accepted = np.array(forecasts, np.float64).T
        bins = (confidence * _BINS).astype(np.int64).clip(max=_BINS - 1)
        gaps = np.abs(np.bincount(bins, confidence - accepted))
        return cls(
            tokens=len(forecasts),
            mean_confidence=float(confidence.mean()),
            accepted_share=float(accepted.mean()),
            expected_calibration_error=float(gaps.sum() / len(forecasts)),
        )
