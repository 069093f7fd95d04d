import itertools
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftcache.core.parallel import batched_by, detached_threads, ordered_map, processes, threads


def slow_square(number):
    time.sleep(0.002 * (number % 3))
    return number**2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("pool", [threads, detached_threads, processes])
def test_results_keep_their_order_and_an_endless_input_is_read_only_a_little_ahead(pool):
    numbers = itertools.count()
    results = ordered_map(slow_square, numbers, 2, ahead=5, pool=pool)
    assert list(itertools.islice(results, 20)) == [n**2 for n in range(20)]
    results.close()
    assert next(numbers) == 25


def test_detached_threads_show_a_failure_that_comes_behind_a_call_that_hangs():
    released = threading.Event()
    with pytest.raises(ZeroDivisionError):
        list(ordered_map(lambda n: 1 / n and released.wait(), [1, 0], 2, pool=detached_threads))
    released.set()


@given(st.lists(st.integers(1, 20)), st.integers(1, 30), st.integers(1, 5), st.booleans())
def test_batches_are_as_full_as_the_budget_allows(sizes, budget, most, padded):
    def fits(batch):
        return len(batch) <= most and (max(batch) * len(batch) if padded else sum(batch)) <= budget

    batches = list(batched_by(sizes, int, budget, most=most, padded=padded))
    assert list(itertools.chain(*batches)) == sizes
    assert all(fits(batch) or len(batch) == 1 for batch in batches)
    assert not any(fits([*batch, later[0]]) for batch, later in itertools.pairwise(batches))


def test_a_map_that_is_abandoned_waits_for_no_thread():
    released, finished = threading.Event(), []

    def work(number):
        finished.append(number and released.wait(30))

    results = ordered_map(work, range(3), 2)
    next(results)
    results.close()
    assert finished == [0]
    released.set()
