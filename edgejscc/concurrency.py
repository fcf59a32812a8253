"""Thread helpers that overlap inference with I/O and the link layer."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar, cast

Item = TypeVar("Item")


@contextmanager
def map_ordered(
    jobs: Iterable[Callable[[], Item]], worker_count: int, lookahead: int
) -> Iterator[Iterator[Callable[[], Item]]]:
    """Run `jobs` in a thread pool, and iterate over their outcomes in submission order.

    On exit, running jobs are awaited, so their inputs may be closed, and the others are canceled.

    Args:
        jobs: Consumed lazily.
        worker_count: The number of threads.
        lookahead: The number of jobs submitted beyond the current one.

    Yields:
        An iterator of functions. Each waits for its job, and returns its result or raises.
    """
    pool = ThreadPoolExecutor(worker_count)
    pending: deque[Future[Item]] = deque()

    def iterate_results() -> Iterator[Callable[[], Item]]:
        remaining_jobs = iter(jobs)
        while True:
            next_jobs = itertools.islice(remaining_jobs, lookahead + 1 - len(pending))
            pending.extend(map(pool.submit, next_jobs))
            if not pending:
                return
            yield pending[0].result
            pending.popleft()

    try:
        yield iterate_results()
    finally:
        # A second Ctrl-C during a join makes Python abandon the thread, and abort at exit.
        pool.shutdown(wait=False, cancel_futures=True)
        wait([future for future in pending if not future.cancelled()])


@contextmanager
def run_in_background(job: Callable[[], Item]) -> Iterator[Callable[[], Item]]:
    """Start `job` in another thread, and yield a function that waits for its result."""
    with map_ordered([job], 1, lookahead=0) as results:
        yield next(results)


@contextmanager
def prefetch(items: Iterable[Item], enabled: bool = True) -> Iterator[Iterator[Item]]:
    """Iterate over `items`, producing one item ahead in another thread if `enabled`.

    `items` must not contain None, which is the sentinel for their end.
    """
    source = iter(items)
    if not enabled:
        yield source
        return
    with map_ordered(itertools.repeat(lambda: next(source, None)), 1, lookahead=1) as results:
        produced = (result() for result in results)
        yield cast(Iterator[Item], itertools.takewhile(lambda item: item is not None, produced))
