"""Find the processes of some trees and end them. As a script, do so when the parent dies.

It imports nothing of tfmulti, and psutil only once there is work, so that it starts in no time.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

MARKS = "TFMULTI_TREES"  # the trees that a process belongs to, outermost first
_KILL_PATIENCE = 30.0  # a process can be stuck in a driver, where even SIGKILL has to wait


def members(marks: Set[str], roots: Set[int]) -> list["psutil.Process"]:
    """The live processes that bear a mark, are a root or in its group, or descend from those.

    Each comes before its children.
    """
    import psutil

    found, children = [], dict[int, list[psutil.Process]]()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            children.setdefault(process.ppid(), []).append(process)
            if {pid, os.getpgid(pid)} & roots or marks & set(
                process.environ().get(MARKS, "").split()
            ):
                found.append(process)
    below = set(_descendants(found, children))
    tops = [process for process in found if process not in below]
    return list(filter(_alive, [*tops, *_descendants(tops, children)]))


def _descendants(
    processes: Iterable["psutil.Process"], children: Mapping[int, Sequence["psutil.Process"]]
) -> list["psutil.Process"]:
    unvisited = dict(children)
    found = [child for process in processes for child in unvisited.pop(process.pid, ())]
    for process in found:  # grows as it goes
        found.extend(unvisited.pop(process.pid, ()))
    return found


def _alive(process: "psutil.Process") -> bool:
    import psutil

    try:
        # A process counts as a zombie from the end of its main thread, and has its files,
        # claims among them, until the end of its last.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False


def end(marks: Set[str], roots: Set[int], grace: float) -> None:
    """Send SIGTERM, and SIGKILL to what is left after `grace` seconds.

    Parents get each signal first. A shell that saw its child end would start its next command.
    """
    import psutil

    left = members(marks, roots)
    for number, patience in ((signal.SIGTERM, grace), (signal.SIGKILL, _KILL_PATIENCE)):
        deadline = time.monotonic() + patience
        signalled: set[psutil.Process] = set()
        while left and time.monotonic() < deadline:
            for process in left:
                if process not in signalled:
                    signalled.add(process)
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(number)
                        process.resume()  # a suspended process acts on no signal
            time.sleep(0.02)
            # Look again only at the end: what a job starts while it cleans up gets to finish.
            left = list(filter(_alive, left)) or members(marks, roots)
        if left:
            # One that only its dead parent tied to the tree is now known by its own pid.
            left = members(marks, {*roots, *(process.pid for process in left)})


def _watch(mark: str, grace: float) -> None:
    """The parent writes a pid to add a root, and its negative to drop it."""
    roots: set[int] = set()
    for root in map(int, sys.stdin):
        if root > 0:
            roots.add(root)
        else:
            roots.discard(-root)
    end({mark}, roots, grace)


if __name__ == "__main__":
    sys.path[:] = sys.argv[3:]  # the parent's, to find psutil
    _watch(sys.argv[1], float(sys.argv[2]))
