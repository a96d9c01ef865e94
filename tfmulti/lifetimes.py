"""Things that last for a block, or until the process ends."""

import atexit
import contextlib
import contextvars
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

Value = TypeVar("Value")


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[Value], value: Value) -> Iterator[None]:
    """The variable has this value in the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def at_exit(function: Callable[[], object]) -> None:
    """Call `function` when this process ends, and not when one of its forks does."""
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and function())


def scratch_folder() -> Path:
    """A new, private folder, which is deleted when this process ends."""
    folder = tempfile.mkdtemp(prefix="tfmulti-")
    at_exit(lambda: shutil.rmtree(folder, ignore_errors=True))
    return Path(folder)
