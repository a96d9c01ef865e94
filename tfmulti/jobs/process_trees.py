"""Start commands, and end them together with every process that they started.

    with Trees() as trees:
        process = trees.start(["python", "train.py"], stdout=log)
        ...
    # Nothing of it is left, and nothing would be if this process were killed with SIGKILL.

A process belongs to a tree by its process group, by its ancestors, or by a mark in its
environment, which survives `setsid` and the death of its parent.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tfmulti.errors import Error
from tfmulti.jobs import watchdog
from tfmulti.log import logger

Process = subprocess.Popen[Any]


class Trees:
    """Every tree that is still there when the block is left, however that happens, is ended."""

    def __init__(self, grace: float = 5.0) -> None:
        """`grace` is the seconds between SIGTERM and SIGKILL."""
        if sys.platform == "win32":
            raise Error("Starting jobs needs Linux. On Windows, use WSL.")
        self._grace = grace
        self._mark = os.urandom(8).hex()
        self._marks: dict[Process, str] = {}
        self._started = 0
        self._watchdog = _start_watchdog(self._mark, grace)

    def __enter__(self) -> "Trees":
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.end(list(self._marks))
        finally:
            if self._watchdog:
                if not self._marks:  # else ending them was interrupted, and it takes over
                    self._watchdog.kill()
                self._watchdog.communicate()

    def start(
        self, command: Sequence[str], *, env: Mapping[str, str] | None = None, **options: Any
    ) -> Process:
        """Start a tree. `options` are those of `subprocess.Popen`.

        It gets a session of its own, out of reach of Ctrl-C, unless `start_new_session` is False.
        """
        self._started += 1
        mark = f"{self._mark}.{self._started}"
        environment = dict(os.environ if env is None else env)
        outer = os.environ.get(watchdog.MARKS, "").split()
        environment[watchdog.MARKS] = " ".join([*outer, self._mark, mark])
        options.setdefault("start_new_session", True)
        process = subprocess.Popen(command, env=environment, **options)
        self._marks[process] = mark
        self._tell(process.pid)
        return process

    def end(self, processes: Iterable[Process], *, grace: float | None = None) -> None:
        """End what is left of these trees, and return once it is gone."""
        ending = [process for process in processes if process in self._marks]
        if ending:
            watchdog.end(
                {self._marks[process] for process in ending},
                {process.pid for process in ending},
                self._grace if grace is None else grace,
            )
        for process in ending:
            process.wait()
            self.forget(process)

    def forget(self, process: Process) -> None:
        """Leave what remains of this tree running when the block is left."""
        del self._marks[process]
        self._tell(-process.pid)

    def _tell(self, root: int) -> None:
        if self._watchdog and self._watchdog.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._watchdog.stdin.write(b"%d\n" % root)


def _start_watchdog(mark: str, grace: float) -> Process | None:
    try:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, mark, str(grace), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # so that what kills this process's group spares it
        )
    except OSError as error:
        logger.warning("No watchdog, so jobs would outlive a `kill -9` of tfmulti: %s", error)
        return None
