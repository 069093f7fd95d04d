"""A signal asks training to stop at the end of the step, so that it can be saved first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from ..core.errors import DraftcacheError


@dataclass
class StopRequest:
    number: int = 0
    """The signal's, or 0 while none has come."""


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()

    def ask(number: int, _: FrameType | None) -> None:
        if number == request.number == signal.SIGINT:
            raise KeyboardInterrupt  # Pressed twice: whoever it is won't wait.
        request.number = number

    is_main = threading.current_thread() is threading.main_thread()
    heard = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1) if is_main else ()
    before = {number: signal.signal(number, ask) for number in heard}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def stopped_by(number: int, step: int) -> BaseException:
    if number == signal.SIGINT:
        return KeyboardInterrupt()
    return DraftcacheError(
        f"{signal.Signals(number).name} stopped the run after step {step:,}, which is saved.",
        "Run the same command to go on.",
    )
