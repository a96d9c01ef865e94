"""Notice a worker that has gone or keeps the others waiting, and end the wait with its name.

One thread exchanges a few numbers with all workers several times a second. Another looks at how
long this worker has been waiting, and aborts its collectives when that is hopeless.
"""

import atexit
import concurrent.futures
import contextlib
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfmulti.compat import workers
from tfmulti.errors import Error
from tfmulti.log import logger
from tfmulti.multiworker import transport

BEAT = 0.25  # seconds
_OVERDUE = 2.0  # seconds without a beat, after which the peers' servers are asked
_FAREWELL = 3.0  # seconds that a worker stays for the others to finish their last step
_VERDICT = re.compile(r"<tfmulti>(.*?)</tfmulti>", re.DOTALL)  # TensorFlow passes an abort on
_ADJUST = "To wait longer, pass tfmulti.scope(peer_timeout=SECONDS) or set TFMULTI_PEER_TIMEOUT."


class _Beat(NamedTuple):
    waiting: int = 0
    leaving: int = 0  # 1 once the others are done, 2 now
    meetings: int = 0
    saves: int = 0  # since the last meeting


class Watch:
    """This worker's view of the others."""

    def __init__(self, addresses: Sequence[str], worker: int, timeout: float) -> None:
        self.timeout = timeout
        self._addresses = addresses
        self._worker = worker
        self._others = [each for each in range(len(addresses)) if each != worker]
        self._waits: dict[object, float] = {}
        self._position = (0, 0)
        self._leaving = 0
        self._heard = [_Beat()] * len(addresses)
        self._heard_at = time.monotonic()
        self._verdict: str | None = None
        self._left = threading.Event()
        self._beats = threading.Thread(target=self._beat, name="tfmulti-beat", daemon=True)
        self._guard = threading.Thread(target=self._look, name="tfmulti-watch", daemon=True)

    def start(self) -> None:
        """Wait until every worker's server is up."""
        began, missing, told = time.monotonic(), self._others, False
        while missing := [i for i, state in self._probe(missing).items() if state != "up"]:
            waited = time.monotonic() - began
            if waited > self.timeout:
                raise Error(
                    f"Waited {self.timeout:g} s for {self.names(missing)}, which never came. Check "
                    f"its log, and that its port can be reached from here. {_ADJUST}"
                )
            if waited > 10 and not told:
                logger.info("Waiting up to %g s for %s.", self.timeout, self.names(missing))
                told = True
            time.sleep(0.1)
        self._beats.start()
        self._guard.start()
        atexit.register(self._leave, os.getpid())

    def names(self, which: Sequence[int], joiner: str = " and ") -> str:
        """Workers by number and address."""
        return joiner.join(f"worker {each} ({self._addresses[each]})" for each in which)

    @contextlib.contextmanager
    def waiting(self, *, meeting: bool = True) -> Iterator[None]:
        """Around anything that needs the others. A `meeting` is a place in the program's order."""
        token = object()
        if meeting:
            self._position = (self._position[0] + 1, 0)
        self._waits[token] = time.monotonic()
        try:
            yield
        except tf.errors.OpError as error:
            if not self._verdict:
                passed_on = _VERDICT.search(error.message)
                self._verdict = passed_on[1] if passed_on else self._lost()
            if self._verdict:
                raise Error(self._verdict) from None
            raise
        finally:
            del self._waits[token]

    def saved(self) -> None:
        """Hold a worker until the chief has made this save, or has gone past it.

        The chief waits for nobody, so a script may also save on the chief alone.
        """
        self._position = (self._position[0], self._position[1] + 1)
        with self.waiting(meeting=False):
            while self._worker and self._beats.is_alive() and not self._heard[0].leaving:
                if self._heard[0][2:] >= self._position:
                    break
                time.sleep(0.02)
        if self._verdict and self._worker:  # the chief may still save what it has
            raise Error(self._verdict)

    def _beat(self) -> None:
        channel = transport.Channel(transport.BEATS, self._worker, len(self._addresses))
        with contextlib.suppress(tf.errors.OpError):  # whoever waits next finds out why
            while True:
                own = _Beat(bool(self._waits), self._leaving, *self._position)
                rows = channel.gather(np.array(own, np.int64)).tolist()
                self._heard, self._heard_at = [_Beat(*row) for row in rows], time.monotonic()
                if max(b.leaving for b in self._heard) > any(b.waiting for b in self._heard):
                    return
                time.sleep(BEAT)

    def _look(self) -> None:
        while not self._left.wait(BEAT):
            now = time.monotonic()
            waited = now - min(list(self._waits.values()), default=now)
            if min(waited, now - self._heard_at) > _OVERDUE:
                self._verdict = self._verdict or self._lost()
            if waited > self.timeout and self._waits:
                self._verdict = self._verdict or self._stuck()
            if self._verdict:
                pending = set(self._waits)
                workers.abort(f"<tfmulti>{self._verdict}</tfmulti>")
                if not self._left.wait(10) and pending & set(self._waits):
                    logger.error("%s", self._verdict)
                    os._exit(1)  # the step cannot be interrupted, and would hold its cards for ever
                return

    def _probe(self, which: Sequence[int]) -> dict[int, str]:
        try:
            with concurrent.futures.ThreadPoolExecutor(32) as pool:
                return dict(
                    zip(which, pool.map(workers.probe, which, [2] * len(which)), strict=True)
                )
        except RuntimeError:  # no threads can start once the program is ending
            return {each: workers.probe(each, 2) for each in which}

    def _lost(self) -> str | None:
        gone = [each for each, state in self._probe(self._others).items() if state == "gone"]
        if not gone:
            return None
        if any(self._heard[each].leaving for each in gone):
            return (
                f"The program ended on {self.names(gone)}, and the others need it here. If its "
                "log shows no error, it skipped this call: every worker must make every call "
                "that trains, evaluates or predicts."
            )
        return f"Lost {self.names(gone)}: it was killed, it crashed or its network is down."

    def _stuck(self) -> str:
        late = [each for each in self._others if not self._heard[each].waiting]
        if time.monotonic() - self._heard_at > min(_OVERDUE, self.timeout / 2):
            late = [i for i, state in self._probe(self._others).items() if state != "up"] or late
        if late:
            return f"Waited {self.timeout:g} s for {self.names(late)}, which is stuck. {_ADJUST}"
        return (
            f"Waited {self.timeout:g} s for {self.names(self._others, ' or ')}. It is stuck inside "
            f"a step, or the workers have taken different paths through the program. {_ADJUST}"
        )

    def _leave(self, process: int) -> None:
        """Let the others finish with us, and have no thread inside TensorFlow when Python ends."""
        if process != os.getpid():
            return
        for self._leaving in (1, 2):
            self._beats.join(_FAREWELL)
        self._left.set()
        if self._beats.is_alive():
            workers.abort("This worker has ended.")
        self._beats.join(_FAREWELL)
        self._guard.join(_FAREWELL)
        time.sleep(BEAT)  # for our last answers to go out
