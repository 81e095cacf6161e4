"""Does work on threads, ahead of its consumer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ahead(work: Callable[[T], R], items: Iterable[T], depth: int = 2) -> Iterator[Future[R]]:
    """Futures of work(item), in order, with `depth` more of them under way."""
    with ThreadPoolExecutor(depth) as pool:
        queue: deque[Future[R]] = deque()
        for item in items:
            queue.append(pool.submit(work, item))
            if len(queue) > depth:
                yield queue.popleft()
        yield from queue
