"""Let a `Monitor` see the calls of every `tfmulti.step` on its thread."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from tfmulti.devices.group import Group

Runner = Callable[..., Any]


class Watcher(Protocol):
    def fetching(self) -> contextlib.AbstractContextManager[None]:
        """Around the wait for a batch."""

    def run(self, name: str, group: Group | None, runner: Runner, *batch: Any) -> Any:
        """Returns `runner(*batch)`."""


_watcher: contextvars.ContextVar[Watcher | None] = contextvars.ContextVar("watcher", default=None)


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def fetching() -> contextlib.AbstractContextManager[None]:
    watcher = _watcher.get()
    return watcher.fetching() if watcher else contextlib.nullcontext()


def watched(name: str, group: Group | None, runner: Runner) -> Runner:
    """`runner`, through whichever watcher there is at the time of each call."""

    def run(*batch: Any) -> Any:
        watcher = _watcher.get()
        return watcher.run(name, group, runner, *batch) if watcher else runner(*batch)

    return run
