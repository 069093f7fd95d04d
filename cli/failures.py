"""How a failure or Ctrl-C reaches the user: a cause, a remedy and an exit status."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import currentframe
from types import FrameType
from typing import NoReturn

import click

from ..core.errors import DraftcacheError, UsageError

_SECONDS_BETWEEN_LOOKS = 0.005


@contextmanager
def explaining_failures() -> Iterator[None]:
    try:
        with _interrupts_outside_imports():
            yield
    except DraftcacheError as error:
        _fail(error)
    except KeyboardInterrupt:
        _fail(
            DraftcacheError("Interrupted.", "Finished work is kept: run the same command to go on.")
        )
    except (BrokenPipeError, click.ClickException, click.exceptions.Exit):
        raise  # click's own to show. It ends quietly when a pager closes.
    except Exception as error:
        from ..core.exhaustion import out_of_memory_error, out_of_room_error

        if explained := out_of_room_error(error) or out_of_memory_error(error):
            _fail(explained)
        if isinstance(error, OSError):
            remedy = "Check the path and its permissions, then run the command again."
            _fail(DraftcacheError(f"{error}.", remedy))
        raise


def _fail(error: DraftcacheError) -> NoReturn:
    from ..core.console import console, printable

    console.print(printable(f"Error: {error.cause}"), style="red")
    console.print(printable(error.remedy))
    raise click.exceptions.Exit(2 if isinstance(error, UsageError) else 1)


@contextmanager
def _interrupts_outside_imports() -> Iterator[None]:
    """Hold Ctrl-C back until the import under way is over, unless it is pressed again.

    Libraries take any failure of an optional import for a missing package, and carry on: torch
    does while it loads numpy, and mpmath while it looks for gmpy.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    callers = _import_depth(currentframe())
    on_alarm, is_held = signal.getsignal(signal.SIGALRM), False

    def stop() -> NoReturn:
        nonlocal is_held
        if is_held:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, on_alarm)
            is_held = False
        raise KeyboardInterrupt

    def look_again(_: int, frame: FrameType | None) -> None:
        if _import_depth(frame) <= callers:
            stop()

    def interrupt(_: int, frame: FrameType | None) -> None:
        nonlocal is_held
        if is_held or _import_depth(frame) <= callers:
            stop()
        is_held = True
        signal.signal(signal.SIGALRM, look_again)
        signal.setitimer(signal.ITIMER_REAL, _SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_LOOKS)

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if is_held:
            stop()


def _import_depth(frame: FrameType | None) -> int:
    depth = 0
    while frame:
        depth += frame.f_code.co_filename.startswith("<frozen importlib")
        frame = frame.f_back
    return depth
