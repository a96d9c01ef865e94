"""Run a module in a fresh process that may crash or hang, and hear from it as it goes.

The child writes one JSON object a line with `tell`. Its own output is kept apart.
"""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from tfmulti.hardware.clusters import cluster
from tfmulti.jobs.process_trees import Trees

# A decoded JSON object. Each command knows the keys that its own child writes.
Facts: TypeAlias = dict[str, Any]

_CHANNEL = "TFMULTI_EVENTS"
_TAIL_BYTES, _TAIL_LINES = 8000, 15


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a child told, and how it ended."""

    told: Facts  # all its objects merged, the later over the earlier
    failure: str  # as in "crashed with SIGSEGV"; empty if it exited with 0
    output: str  # its last lines
    hung: bool = False


def tell(**facts: object) -> None:
    """In the child: report to the parent."""
    with open(os.environ[_CHANNEL], "a", encoding="utf-8") as channel:
        channel.write(json.dumps(facts) + "\n")


def run(
    module: str,
    arguments: Sequence[str],
    *,
    timeout: float,
    env: Mapping[str, str],
    heard: Callable[[Facts], None] = lambda _: None,
    pass_fds: Sequence[int] = (),
) -> Outcome:
    """The child is ended once it has told nothing for `timeout` seconds."""
    told: Facts = {}
    with tempfile.TemporaryDirectory(prefix="tfmulti-") as folder:
        events, log = Path(folder, "events"), Path(folder, "output")
        with events.open("w+b") as channel, log.open("w+b") as output, Trees(grace=0) as trees:
            process = trees.start(
                [sys.executable, "-u", "-m", module, *arguments],
                env={**cluster.alone(env), _CHANNEL: str(events)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=pass_fds,
            )
            status, pending, deadline = None, b"", time.monotonic() + timeout
            while status is None and time.monotonic() < deadline:
                time.sleep(0.1)
                status = process.poll()
                *lines, pending = (pending + channel.read()).split(b"\n")
                for facts in map(json.loads, lines):
                    deadline = time.monotonic() + timeout
                    told.update(facts)
                    heard(facts)
            trees.end([process])
            output.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
            tail = output.read().decode(errors="replace").strip().splitlines()[-_TAIL_LINES:]
    return Outcome(told, _failure(status, timeout), "\n".join(tail), hung=status is None)


def _failure(status: int | None, timeout: float) -> str:
    if status is None:
        return f"hung, with no progress in {timeout:g} s"
    if status < 0:
        return f"crashed with signal {-status} ({signal.strsignal(-status)})"
    return f"exited with code {status}" if status else ""
