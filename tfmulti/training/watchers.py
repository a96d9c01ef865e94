"""Let `Monitor` and `bench` see the calls of every `tfmulti.step` on their thread."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from tfmulti import lifetimes
from tfmulti.aliases import Function
from tfmulti.devices.group import Group
from tfmulti.partition.summary import Summary

Result = TypeVar("Result")


class Watched(Protocol):
    """What a watcher can ask of a step."""

    @property
    def functions(self) -> list[Function]: ...
    @property
    def summaries(self) -> list[Summary]: ...
    def group(self) -> Group | None: ...


class Watcher:
    """A subclass overrides what it wants to be told of."""

    def before_scope(self) -> None:
        """A step is about to run, and no scope has opened yet."""

    def fetching(self) -> contextlib.AbstractContextManager[None]:
        """Around the wait for a batch."""
        return contextlib.nullcontext()

    def run(self, step: Watched, batch: object, call: Callable[[], Result]) -> Result:
        """Returns `call()`, which runs `step` on `batch` as often as it is called."""
        return call()


_watchers: contextvars.ContextVar[tuple[Watcher, ...]] = contextvars.ContextVar("all", default=())


def watching(watcher: Watcher) -> contextlib.AbstractContextManager[None]:
    return lifetimes.holding(_watchers, (*_watchers.get(), watcher))


def unwatched() -> contextlib.AbstractContextManager[None]:
    return lifetimes.holding(_watchers, ())


def before_scope() -> None:
    for watcher in _watchers.get():
        watcher.before_scope()


@contextlib.contextmanager
def fetching() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for watcher in _watchers.get():
            stack.enter_context(watcher.fetching())
        yield


def run(step: Watched, batch: object, call: Callable[[], Result]) -> Result:
    """`call()`, through every watcher."""
    for watcher in _watchers.get():
        call = functools.partial(watcher.run, step, batch, call)
    return call()
