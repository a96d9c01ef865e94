"""Let any worker read a sharded variable by itself, as when only the chief saves.

A thread on each worker polls the others several times a second, and sends the shards that one asks
for. Shards change only in steps, and no worker begins a step before all have reached it.
"""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfmulti import lifetimes
from tfmulti.compat.state.sharded import ShardedVariable
from tfmulti.devices.group import Group
from tfmulti.devices.shards import Shards, VariableLayout
from tfmulti.errors import Error
from tfmulti.multiworker import peers, transport
from tfmulti.multiworker.status import Leaving

_KEY = 9 << 24  # of its channel
_PAUSE = 0.1  # seconds between two polls, unless a variable was read in the last _BUSY seconds
_BUSY = 1.0
_PATIENCE = 3.0  # seconds that a worker stays at its end for others that only wait for it
_NOTHING = -1


class _State(NamedTuple):
    wants: int  # a variable's number
    changes: int  # how many variables were made, and steps taken
    waiting: int
    leaving: int


@functools.cache
def server() -> "Server":
    return Server(peers.program())


class Server:
    """This worker's shards, by the order in which all workers made their variables."""

    def __init__(self, others: peers.Peers) -> None:
        self._peers = others
        self._channel = transport.Channel(_KEY, others.worker, others.count)
        self._parts: dict[int, list[tf.Variable]] = {}
        self._numbers: weakref.WeakKeyDictionary[Shards, int] = weakref.WeakKeyDictionary()
        self._changes, self._wants, self._leaving = 0, _NOTHING, Leaving.NO
        self._answer: list[tf.Tensor] | None = None
        self._reading = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="tfmulti-shards", daemon=True)
        self._thread.start()
        lifetimes.at_exit(self._leave)

    def create(self, group: Group, layout: VariableLayout, whole: tf.Tensor) -> Shards:
        """Every worker's shards start from the chief's value."""
        purpose = f"a new {whole.dtype.name} variable of shape {tuple(whole.shape)}"
        made = Shards(group, layout, self._from_chief(purpose, layout, whole), self)
        self._numbers[made], self._parts[self._changes] = self._changes, made.parts
        self._changes += 1
        return made

    @contextlib.contextmanager
    def stepping(self, held: Sequence[ShardedVariable]) -> Iterator[None]:
        """Wait for all workers, and put what the chief holds whole into the shards."""
        whole = [index for index, variable in enumerate(held) if variable.is_whole]
        unused = list(self._parts.keys() - self._numbers.values())
        everyone = self._peers.exchange("a step", [whole, unused])
        for number in set(unused).intersection(*(each for _, each in everyone)):
            del self._parts[number]
        for variable in (held[index] for index in everyone[0][0]):
            value = None if self._peers.worker else variable.whole()
            variable.shards.write_own(self._from_chief("a step", variable.shards.layout, value))
        try:
            yield
        finally:
            self._changes += 1

    def read(self, shards: Shards) -> list[tf.Tensor]:
        with self._reading, self._peers.watch.waiting(barrier=False):
            self._answer, self._wants = None, self._numbers[shards]
            while self._wants != _NOTHING and self._thread.is_alive():
                time.sleep(0.001)
            if self._answer is None:
                raise Error(
                    "Cannot read a sharded variable, because another worker that held a part of it "
                    "has ended. Its log says why."
                )
            answer, self._answer = self._answer, None
            return answer

    def _from_chief(
        self, purpose: str, layout: VariableLayout, whole: tf.Tensor | None
    ) -> list[tf.Tensor]:
        parts = [] if whole is None or self._peers.worker else layout.cut(whole)
        each = layout.grid.devices // self._peers.count
        by_worker = [parts[start : start + each] for start in range(0, len(parts), each)]
        return self._peers.scatter(purpose, by_worker, 0)

    def _serve(self) -> None:
        served = needed = time.monotonic()
        with contextlib.suppress(tf.errors.OpError):  # whoever reads next finds out
            while True:
                own = _State(
                    self._wants, self._changes, self._peers.watch.is_waiting, self._leaving
                )
                states = [_State(*row) for row in self._channel.gather(np.array(own)).tolist()]
                for reader, state in enumerate(states):
                    is_current = all(other.changes >= state.changes for other in states)
                    if state.wants != _NOTHING and is_current:
                        self._send(state.wants, reader)
                        served = time.monotonic()
                may_read = (s.wants != _NOTHING or not (s.waiting or s.leaving) for s in states)
                if any(may_read) or not any(state.leaving for state in states):
                    needed = time.monotonic()
                leaving = [state.leaving for state in states]
                if all(leaving) or Leaving.NOW in leaving:
                    return
                if self._leaving and time.monotonic() - needed > _PATIENCE:
                    self._leaving = Leaving.NOW
                time.sleep(_PAUSE if time.monotonic() - served > _BUSY else 0.001)

    def _send(self, number: int, reader: int) -> None:
        others, own = self._peers, [part.value() for part in self._parts[number]]
        data = b"" if others.worker == reader else transport.pack(own)
        lengths = self._channel.gather(np.array([len(data)]))[:, 0].tolist()
        if others.worker != reader:
            self._channel.send(data, len(data), others.worker, reader)
            return
        parts = []
        for source, length in enumerate(lengths):
            if source == reader:
                parts += own
            else:
                parts += transport.unpack(self._channel.send(b"", length, source, reader))
        self._answer, self._wants = parts, _NOTHING

    def _leave(self) -> None:
        """Stay for as long as another worker may still read."""
        self._peers.watch.end_program()
        self._leaving = Leaving.WHEN_DONE
        self._thread.join()
