"""Runs one function over many tasks on several cores, in order and in bounded memory."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from typing import Any, TypeVar

from ..core.errors import DraftcacheError

Task = TypeVar("Task")
Result = TypeVar("Result")

_TASKS_AHEAD = 8  # For each worker: enough to keep it busy while the parent writes a file.
_function: Callable[[Any], Any]


def available_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_in_order(
    function: Callable[[Task], Result], tasks: Iterator[Task], workers: int
) -> Generator[Result, None, None]:
    first = list(islice(tasks, workers * _TASKS_AHEAD))
    workers = min(workers, len(first))
    if workers <= 1:
        yield from map(function, first)
        yield from map(function, tasks)
        return
    # A forked worker starts at once, with the tokenizer loaded.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (function,))
    try:
        pending = deque(pool.submit(_run, task) for task in first)
        while pending:
            yield pending.popleft().result()
            pending.extend(pool.submit(_run, task) for task in islice(tasks, 1))
    except BrokenProcessPool as error:
        raise DraftcacheError(
            "A worker process died, perhaps for lack of memory.",
            "Run the command again with fewer --workers; finished work is kept.",
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C too, and ends the pool.
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(task: Any) -> Any:
    return _function(task)
