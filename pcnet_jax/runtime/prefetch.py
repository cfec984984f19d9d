"""Ordered maps over thread pools. Threads suffice, because Pillow and NumPy release the GIL."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor

_PARALLEL_MAP_THREAD_COUNT = 4


def prefetch_map[In, Out](
    function: Callable[[In], Out], items: Iterable[In], prefetch_count: int, pool: Executor | None = None
) -> Iterator[Future[Out]]:
    """Yields the future of `function(item)` for each item, in order.

    Args:
        function: runs in `pool`.
        items: consumed lazily.
        prefetch_count: how many items are submitted ahead of the one yielded, which bounds the memory.
        pool: by default, a new one of `prefetch_count` threads that is never joined: the garbage collector may close an
            abandoned iterator in any thread, where a join can deadlock. To wait for the work to stop, pass a pool and
            shut it down.
    """
    pool = pool or ThreadPoolExecutor(prefetch_count)
    pending: collections.deque[Future[Out]] = collections.deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > prefetch_count:
            yield pending.popleft()
    yield from pending


def parallel_map[In, Out](function: Callable[[In], Out], items: Iterable[In]) -> list[Out]:
    """Returns `function(item)` for each item, in order, computed in a few threads."""
    with ThreadPoolExecutor(_PARALLEL_MAP_THREAD_COUNT) as pool:
        return [future.result() for future in prefetch_map(function, items, _PARALLEL_MAP_THREAD_COUNT, pool)]
