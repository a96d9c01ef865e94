"""Read an iterator ahead on another thread."""

import collections
import concurrent.futures
from collections.abc import Iterator
from typing import TypeVar

AHEAD = 2  # batches on their way to the devices

Item = TypeVar("Item")


def read_ahead(
    source: Iterator[Item], thread: concurrent.futures.Executor, depth: int = AHEAD
) -> Iterator[Item]:
    """Yield `source`'s items while `thread` reads the next `depth`. No read is cancelled."""
    coming = collections.deque(thread.submit(next, source, None) for _ in range(depth))
    while True:
        coming.append(thread.submit(next, source, None))
        if (item := coming.popleft().result()) is None:
            return
        yield item
