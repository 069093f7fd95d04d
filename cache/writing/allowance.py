"""How many samples may fail before the fault is taken to lie with the engine."""

from collections.abc import Sequence

from ...core.console import warn
from ...core.errors import DraftcacheError
from ..manifest import shard_record
from ..records import SetAside

# A run may set aside a few samples, and this share of the cache's.
_FEW, _SHARE = 4, 0.01
# So that a dead engine can't use up a large cache's share. Sound samples earn it back.
_BURST = 100


class TooManyFailures(DraftcacheError):
    """The fault lies with the engine, not with a few samples."""


class Allowance:
    """One for a whole run, however many workers it has."""

    def __init__(self, samples: int) -> None:
        self._left = _FEW + _SHARE * samples
        self._burst: float = _BURST

    @property
    def tolerance(self) -> int:
        """How many may be set aside in the next shard."""
        return int(min(self._left, self._burst))

    def settle(self, shard: int, samples: int, set_aside: Sequence[SetAside]) -> None:
        """Count a finished shard. Those that ran side by side can fail too often between them."""
        stop_if_many(set_aside, self.tolerance)
        self._left -= len(set_aside)
        self._burst = min(self._burst - len(set_aside) + _SHARE * samples, _BURST)
        for sample in set_aside:
            warn(f"In {shard_record(shard)}, sample {sample.id!r} is set aside: {sample.reason}.")


def stop_if_many(set_aside: Sequence[SetAside], tolerance: int) -> None:
    if len(set_aside) > tolerance:
        raise TooManyFailures(
            f"Too many samples have failed. The last was {set_aside[-1].id!r}: "
            f"{set_aside[-1].reason}.",
            "Check the engine and the device, then run the same command again. "
            "If float16 overflows, use --compute-dtype bfloat16 or float32. "
            "If long samples don't fit, prepare the data with a lower --max-length.",
        )
