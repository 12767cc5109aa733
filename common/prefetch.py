"""Prefetching: working on the next items of a stream while the caller is still using earlier items."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def prefetch_map(
    function: Callable[[T], R], items: Iterable[T], threads: int, ahead: int | None = None
) -> Generator[R, None, None]:
    """Yield `function(item)` for each item, in order, while a thread pool works on the items that follow.

    Args:
        function: Runs on the pool's threads. If it raises, the exception reaches the caller in place of that
            item's result and ends the stream. To skip failures, return them instead of raising them.
        items: Consumed lazily, on the caller's thread.
        threads: The size of the pool.
        ahead: How many items may be in progress beyond the current one. This bounds memory. Defaults to `threads`.

    Closing the generator cancels the calls that have not started. It does not wait for the running ones, because
    they may be waiting for a server that does not answer.
    """
    pool = ThreadPoolExecutor(threads)
    try:
        futures = (pool.submit(function, item) for item in items)
        for future in drawn_ahead(futures, threads if ahead is None else ahead):
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def drawn_ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Yield `items` in order, but always take `count` more items from the iterable than have been yielded.

    Use this to prefetch from an iterator that starts background work whenever an item is taken from it.
    """
    waiting: deque[T] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of up to `size` items. Python 3.11 does not have `itertools.batched`."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
