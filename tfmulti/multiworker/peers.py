"""What the workers tell each other outside a step."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from tfmulti.aliases import Tensor
from tfmulti.devices.group import Group
from tfmulti.errors import Error
from tfmulti.hardware.clusters.cluster import Cluster
from tfmulti.multiworker import transport
from tfmulti.multiworker.gate import Gate
from tfmulti.multiworker.heartbeat import Watch
from tfmulti.multiworker.notes import Notes
from tfmulti.multiworker.status import Status
from tfmulti.multiworker.stopping import Stopping


class Peers:
    """One thread's connection to the others. Each call names its `purpose`, as "fit" would."""

    def __init__(self, cluster: Cluster, watch: Watch, key: int) -> None:
        self.worker = cluster.worker
        self.count = len(cluster.addresses)
        self.watch = watch
        self._channel = transport.Channel(key, self.worker, self.count)
        self._in_order = key == transport.PROGRAM

    def exchange(self, purpose: str, value: object = None) -> list[Any]:
        """All-gather `value`: return every worker's, as JSON gives it back."""
        with self.watch.waiting(barrier=self._in_order):
            sent = self._channel.exchange(
                json.dumps([purpose, value, self.watch.status()]).encode()
            )
        purposes, values, states = zip(*map(json.loads, sent), strict=True)
        if self._in_order:
            self.watch.check_barrier([Status.from_json(state) for state in states])
        if other := next((i for i, each in enumerate(purposes) if each != purposes[0]), None):
            raise Error(
                f"The workers have taken different paths: {self.watch.names([0])} reached "
                f"{purposes[0]}, and {self.watch.names([other])} reached {purposes[other]}. Every "
                "worker must build the same models and make the same calls to train, evaluate and "
                "predict, and to `broadcast`. Keep those out of `if tfmulti.is_chief():`."
            )
        return list(values)

    def agree(self, purpose: str, value: object) -> bool:
        """Whether all workers have this value."""
        return are_equal(self.exchange(purpose, value))

    def share(self, purpose: str, data: bytes, source: int = 0) -> bytes:
        """Broadcast the bytes of the worker `source`."""
        length = self.exchange(purpose, len(data))[source]
        with self.watch.waiting(barrier=False):
            return self._channel.send(data, length, source)

    def share_tensors(
        self, purpose: str, tensors: Sequence[Tensor], source: int = 0
    ) -> list[Tensor]:
        """Broadcast the tensors of the worker `source`."""
        if self.worker == source:
            self.share(purpose, transport.pack(tensors), source)
            return list(tensors)
        return transport.unpack(self.share(purpose, b"", source))

    def scatter(self, purpose: str, parts: Sequence[Sequence[Tensor]], source: int) -> list[Tensor]:
        """This worker's tensors, of the `parts` that `source` has for each worker."""
        packed = [b"" if i == source else transport.pack(part) for i, part in enumerate(parts)]
        lengths = self.exchange(purpose, [len(data) for data in packed])[source]
        with self.watch.waiting(barrier=False):
            if self.worker != source:
                data = self._channel.send(b"", lengths[self.worker], source, self.worker)
                return transport.unpack(data)
            for target, data in enumerate(packed):
                self._channel.send(data, len(data), source, target)
        return list(parts[source])


def are_equal(everyones: Sequence[object]) -> bool:
    """Whether the values that `exchange` has returned are all the same."""
    return all(value == everyones[0] for value in everyones)


class _Connections:
    """This worker's connections. They are made by its first scope, and last until it ends."""

    def __init__(self) -> None:
        self._by_channel: dict[int, Peers] = {}
        self._gate: Gate | None = None
        self._notes: Notes
        self._stopping: Stopping

    @contextlib.contextmanager
    def guarding(self, cluster: Cluster) -> Iterator[list[str]]:
        """Around the start of this worker's server. Yields the addresses that it must use."""
        gate = Gate(cluster)
        with gate.opening(self._all_here) as route:
            yield route
        self._gate = gate

    def connect(self, cluster: Cluster, timeout: float) -> None:
        """Wait for the other workers, the first time. This worker's server must be up."""
        if not self._by_channel:
            watch = Watch(cluster.addresses, cluster.worker, timeout, self._gate)
            self._notes = Notes(watch, cluster.worker, len(cluster.addresses))
            self._stopping = Stopping(watch, len(cluster.addresses))
            watch.start()
            channels = (transport.PROGRAM, transport.FEED)
            self._by_channel = {key: Peers(cluster, watch, key) for key in channels}
        self.program().watch.timeout = timeout

    def _all_here(self) -> bool:
        """Whether every worker has reached this one."""
        return bool(self._by_channel) and self.program().watch.all_here

    def is_connected(self) -> bool:
        """Whether this process is one of several workers, and has met the others."""
        return bool(self._by_channel)

    def notes(self) -> Notes:
        return self._notes

    def stopping(self) -> Stopping:
        return self._stopping

    def program(self) -> Peers:
        """The connection of the thread that runs the user's program."""
        return self._by_channel[transport.PROGRAM]

    def feed(self) -> Peers:
        """The connection of the thread that reads batches ahead."""
        return self._by_channel[transport.FEED]


_connections = _Connections()
guarding, connect = _connections.guarding, _connections.connect
program, feed = _connections.program, _connections.feed
is_connected, notes, stopping = _connections.is_connected, _connections.notes, _connections.stopping


def waiting(group: Group) -> contextlib.AbstractContextManager[None]:
    """Around a step, whose collectives wait for the group's other workers."""
    if group.workers == 1:
        return contextlib.nullcontext()
    return program().watch.waiting(step=group.all_reduce)


def call(group: Group | None, name: str) -> contextlib.AbstractContextManager[None]:
    """Around a call that all of the group's workers make, so that its errors reach the others."""
    return program().watch.call(name) if group and group.workers > 1 else contextlib.nullcontext()


def from_chief(group: Group, purpose: str, value: object) -> Any:
    """The chief's `value`. With several workers it comes back as JSON gives it."""
    return program().exchange(purpose, value)[0] if group.workers > 1 else value
