"""How many samples may fail before the fault is taken to lie with the engine."""

from collections.abc import Sequence

from ...core.console import warn
from ...core.errors import DraftcacheError
from ..records import SetAside

# Samples may be set aside at this rate, and this many more in a burst.
_RATE = 0.01
_BURST = 4


class TooManyFailures(DraftcacheError):
    """The fault lies with the engine, not with a few samples."""


class Allowance:
    """One for a whole run, however many workers it has."""

    def __init__(self) -> None:
        self._left: float = _BURST

    def tolerance(self, samples: int) -> int:
        """How many may be set aside in the next shard, which has this many samples."""
        return int(self._earned(samples))

    def settle(self, samples: int, set_aside: Sequence[SetAside]) -> None:
        """Count a finished shard. Those that ran side by side can fail too often between them."""
        stop_if_many(set_aside, self.tolerance(samples))
        self._left = self._earned(samples) - len(set_aside)
        for sample in set_aside:
            warn(f"Sample {sample.id!r} is set aside: {sample.reason}.")

    def _earned(self, samples: int) -> float:
        return min(self._left, _BURST) + _RATE * samples


def stop_if_many(set_aside: Sequence[SetAside], tolerance: int) -> None:
    if len(set_aside) > tolerance:
        raise TooManyFailures(
            f"Too many samples have failed. The last was {set_aside[-1].id!r}: "
            f"{set_aside[-1].reason}.",
            "Check the engine and the device, then run the same command again. "
            "If float16 overflows, use --compute-dtype bfloat16 or float32. "
            "If long samples don't fit, prepare the data with a lower --max-length.",
        )
