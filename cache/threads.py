"""Work that mostly waits for a store, or for code that lets other threads run."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 8
_RESULTS_HELD = 32


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map`, several at a time."""
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(items), _RESULTS_HELD):
            yield from pool.map(work, items[start : start + _RESULTS_HELD])
