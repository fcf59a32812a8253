import functools
import threading

import pytest

from edgejscc.concurrency import map_ordered, prefetch


def test_map_ordered_preserves_order_of_results_and_errors():
    second_done = threading.Event()
    jobs = [functools.partial(second_done.wait, 10), second_done.set, lambda: 1 / 0, lambda: "last"]
    with map_ordered(jobs, 2, lookahead=2) as results:
        assert [next(results)(), next(results)()] == [True, None]
        with pytest.raises(ZeroDivisionError):
            next(results)()
        assert [result() for result in results] == ["last"]


def test_prefetch_reads_one_item_ahead_and_stops_on_exit():
    produced = []

    def generate_items():
        for number in range(100):
            produced.append(number)
            yield number

    items = generate_items()
    with prefetch(items) as prefetched:
        assert [next(prefetched), next(prefetched)] == [0, 1]
    assert len(produced) <= 3 and not items.gi_running
    with prefetch(items) as prefetched:
        assert list(prefetched)[-1] == 99
