"""Notes by which the other workers follow the chief, in calls that it may also make alone.

A script may save on every worker or under `if is_chief()`, so no such call can be a barrier. The
chief posts a note of what it did, which travels with a heartbeat. Another worker that makes the
call waits for that note, or until the chief has reached the next barrier without posting one.
"""

import threading
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfmulti.errors import Error
from tfmulti.multiworker import transport
from tfmulti.multiworker.heartbeat import Watch
from tfmulti.multiworker.status import Status

_NOTE, _REQUEST = "a note", "a request for a file"
_PIECE = 32 << 20  # bytes of a file that travel at once
_CATCHING_UP = 10.0  # seconds, at most, that slower workers may hold up a save


class Note(NamedTuple):
    barriers: int  # that the chief had reached
    kind: str
    name: str  # what the call was about, such as a path
    value: Any


class Notes:
    """This worker's side of the notes."""

    def __init__(self, watch: Watch, worker: int, workers: int) -> None:
        self._watch, self._worker = watch, worker
        self._files = transport.Channel(transport.FILES, worker, workers)
        self._inbox: list[Note] = []
        self._count = 0  # of the notes that the chief has posted, or that this worker has heard
        self._posted_at: int | None = None
        self._lock = threading.Lock()
        watch.listeners.update({_NOTE: self._receive, _REQUEST: self._serve})

    def post(self, kind: str, name: str, value: object) -> None:
        """On the chief, which does not wait. `value` must be JSON."""
        self._count += 1
        self._posted_at = self._watch.status().barriers
        self._watch.send(_NOTE, Note(self._posted_at, kind, name, value))

    def follow(self, kind: str, name: str) -> Note | None:
        """On another worker: the note of this call, or None if the chief has skipped it.

        Workers may name a folder after their own clocks, so a note of another name counts if the
        chief goes on without posting one of this name.
        """
        barriers = self._watch.status().barriers

        def is_settled(heard: Sequence[Status]) -> bool:
            with self._lock:
                if self._find(barriers, kind, name) or heard[0].is_past(barriers):
                    return True
                self._watch.change(stalled_at=self._count)
                return False

        try:
            self._watch.wait_until(is_settled)
        finally:
            self._watch.change(stalled_at=None)
        with self._lock:
            note = self._find(barriers, kind, name) or self._find(barriers, kind, None)
            if note:
                self._inbox.remove(note)
            return note

    def let_others_catch_up(self) -> None:
        """On the chief, before it deletes files that its earlier notes have named."""
        barriers = self._watch.status().barriers

        def have_caught_up(heard: Sequence[Status]) -> bool:
            return all(s.stalled_at == self._count or s.is_past(barriers) for s in heard[1:])

        if self._posted_at == barriers:
            self._watch.stay_until(have_caught_up, _CATCHING_UP)

    def fetch(self, path: str, into: IO[bytes]) -> None:
        """On another worker: copy a file of the chief's."""
        self._watch.send(_REQUEST, path)
        while True:
            with self._watch.waiting(barrier=False):
                header = self._files.send(b"", 8, 0, self._worker)
                length = int(np.frombuffer(header, np.int64)[0])
                if length < 0:
                    raise Error(f"The chief can no longer read {path}, which this worker needs.")
                if not length:
                    return
                into.write(self._files.send(b"", length, 0, self._worker))

    def _find(self, barriers: int, kind: str, name: str | None) -> Note | None:
        alike = (note for note in self._inbox if note[:2] == (barriers, kind))
        return next((note for note in alike if name in (None, note.name)), None)

    def _receive(self, sender: int, fields: Sequence[Any]) -> None:
        if not self._worker:
            return
        barriers = self._watch.status().barriers
        with self._lock:
            self._count += 1
            if self._inbox and self._inbox[0].barriers < barriers:
                self._inbox = [note for note in self._inbox if note.barriers >= barriers]
            self._inbox.append(Note(*fields))

    def _serve(self, target: int, path: str) -> None:
        """On the thread of the heartbeats, which runs whatever the chief's program waits for."""
        if self._worker:
            return
        with tf.io.gfile.GFile(path, "rb") as file:
            length = 1
            while length > 0:
                try:
                    piece = file.read(_PIECE)
                    length = len(piece)
                except tf.errors.OpError:
                    piece, length = b"", -1
                self._files.send(np.int64(length).tobytes(), 8, 0, target)
                self._files.send(piece, len(piece), 0, target)
