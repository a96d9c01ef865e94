"""Agree on the call of `preempted` at which all workers stop, with no message until one must.

A worker that has a signal tells all, with a heartbeat. Each replies with the last call that it has
answered, and answers no further one until it has all replies. They stop after the latest of those.
"""

import threading
from collections.abc import Sequence
from typing import Any

from tfmulti.multiworker.heartbeat import Watch

_SIGNAL, _REPLY = "a signal", "the last answered call"


class Stopping:
    """This worker's side. A call is known by the barriers before it, and its number since."""

    def __init__(self, watch: Watch, workers: int) -> None:
        self._watch, self._workers = watch, workers
        self._answered = (0, 0)
        self._signal = 0  # the first that any worker has told of
        self._replies: list[tuple[int, int]] = []
        self._lock = threading.Lock()
        watch.listeners.update({_SIGNAL: self._reply, _REPLY: self._note_reply})

    def signal(self, own: int) -> int:
        """The signal to stop for at this call, or 0. `own` is the one that this worker has got."""
        barriers = self._watch.status().barriers
        with self._lock:
            earlier = self._answered[1] if self._answered[0] == barriers else 0
            call = (barriers, earlier + 1)
            if not (own or self._signal):
                self._answered = call
                return 0
        if not self._signal:
            self._watch.send(_SIGNAL, own)
        self._watch.stay_until(lambda _: len(self._replies) == self._workers, self._watch.timeout)
        self._answered = call
        # Without all replies a worker has gone, and the rest should save what they have.
        if len(self._replies) == self._workers and call <= max(self._replies):
            return 0
        return self._signal or own

    def _reply(self, sender: int, number: int) -> None:
        with self._lock:
            if not self._signal:
                self._signal = number
                self._watch.send(_REPLY, self._answered)

    def _note_reply(self, sender: int, call: Sequence[Any]) -> None:
        self._replies.append((call[0], call[1]))
