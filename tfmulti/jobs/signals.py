"""Take the signals that are meant for the jobs which this process has started."""

import contextlib
import signal
from collections.abc import Callable, Iterable, Iterator


def heeded(numbers: Iterable[int]) -> set[int]:
    """Without those that `nohup` or a shell's `&` ignores, which the jobs must ignore too."""
    return {number for number in numbers if signal.getsignal(number) != signal.SIG_IGN}


@contextlib.contextmanager
def handling(numbers: Iterable[int], handle: Callable[[int], None]) -> Iterator[None]:
    """In the block, each of these signals calls `handle` with its number."""
    before = {number: signal.signal(number, lambda got, _: handle(got)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
