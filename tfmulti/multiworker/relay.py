"""The process that stands between one worker's TensorFlow and the network.

    TensorFlow -> outbound port -> relay == proof ==> worker's port -> relay -> private port

Once both ends have given their proofs, the kernel moves the bytes, and Python never reads them.
Where the other worker is on the same host, the first relay then dials the private port itself,
which halves the cost. A thread of the worker could not do this job, since it would wait for the
GIL on every message. The relay imports no TensorFlow.
"""

import contextlib
import dataclasses
import ipaddress
import itertools
import json
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable

from tfmulti.hardware.clusters import ports
from tfmulti.multiworker.proof import Prover, UnprovenError

READY, UNPROVEN, TURNED_AWAY = "ready", "unproven", "turned-away"  # what it tells the worker

_FIRST_HOST = ipaddress.IPv4Address("127.1.0.1")
_PATIENCE = 20.0  # seconds for each part of a proof, as long as gRPC gives a connection
_UNCHECKED = 256  # connections that may wait for their check
_FLUSH = 2.0  # seconds to pass on what an ended worker has sent
_CHUNK = 1 << 20  # bytes


@dataclasses.dataclass(frozen=True)
class Orders:
    """What the worker writes to the relay's standard input."""

    pid: int
    worker: int
    addresses: list[str]
    keys: list[str] = dataclasses.field(repr=False)  # in hex
    private_port: int
    inbound: int  # the descriptor of the port that the cluster lists
    outbound: int  # the descriptor of the port that TensorFlow dials


def host_for(worker: int) -> str:
    """The address of the outbound port that leads to this worker."""
    return str(_FIRST_HOST + worker)


class Relay:
    """Checks each connection in a thread of its own, which then carries its data."""

    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._place = ports.place()
        keys = [bytes.fromhex(key) for key in orders.keys]
        self._prover = Prover(orders.worker, keys, self._place, orders.private_port)
        self._count = itertools.count(orders.worker, len(keys))  # apart from other relays' counts
        self._unchecked: list[socket.socket] = []  # inbound, the oldest first
        self._lock = threading.Lock()  # for `_unchecked`
        self._told: set[tuple[str, int]] = set()
        self._sending: dict[socket.socket, threading.Thread] = {}  # by TensorFlow's connection

    def run(self) -> None:
        """Serve until the worker says so, or has gone."""
        ports.sockets_of(self._orders.pid)  # fails now where it would fail for every connection
        self._tell(READY, self._orders.worker)  # before any news of a caller that waits already
        _start(self._accept_inbound)
        _start(self._accept_outbound)
        # The worker's forks keep the pipe open after it has been killed.
        while os.getppid() == self._orders.pid and not select.select([0], [], [], 0.25)[0]:
            pass
        deadline = time.monotonic() + _FLUSH
        for inner, thread in self._sending.copy().items():
            _shut(inner, socket.SHUT_RD)
            thread.join(deadline - time.monotonic())

    def _accept_inbound(self) -> None:
        """Strangers that connect and say nothing are dropped, the oldest first."""
        listener = socket.socket(fileno=self._orders.inbound)
        listener.setblocking(True)
        while True:
            try:
                outer = listener.accept()[0]
                with self._lock:
                    self._unchecked.append(outer)
                    if len(self._unchecked) > _UNCHECKED + 2 * len(self._orders.addresses):
                        _shut(self._unchecked.pop(0), socket.SHUT_RDWR)
                _start(self._let_in, outer)
            except (OSError, RuntimeError):  # out of descriptors or threads, until others end
                time.sleep(0.1)

    def _let_in(self, outer: socket.socket) -> None:
        with outer, contextlib.suppress(OSError):
            outer.settimeout(_PATIENCE)
            try:
                is_proven = self._prover.answer(outer)
            except UnprovenError as error:
                self._tell(TURNED_AWAY, error.worker)
                return
            finally:
                with self._lock:
                    self._unchecked = [other for other in self._unchecked if other is not outer]
            if is_proven:
                with ports.connect(self._orders.private_port, next(self._count)) as inner:
                    self._join(inner, outer)

    def _accept_outbound(self) -> None:
        """Listing the worker's sockets is slow, so one listing serves all who have connected."""
        listener = socket.socket(fileno=self._orders.outbound)
        while True:
            waiting = []
            with contextlib.suppress(OSError, RuntimeError):
                listener.setblocking(True)
                waiting.append(listener.accept())
                listener.setblocking(False)
                with contextlib.suppress(OSError):
                    while len(waiting) < _UNCHECKED:
                        waiting.append(listener.accept())
                # Twice, since a listing can miss a socket while others come and go.
                own = _connections(self._orders.pid) | _connections(self._orders.pid)
                while waiting:
                    inner, source = waiting.pop()
                    # The ports of a connection that was reset may have been used again.
                    if (source, inner.getsockname()) in own and ports.is_connected(inner):
                        _start(self._let_out, inner)
                    else:
                        inner.close()

    def _let_out(self, inner: socket.socket) -> None:
        with inner, contextlib.suppress(OSError):
            target = int(ipaddress.IPv4Address(inner.getsockname()[0])) - int(_FIRST_HOST)
            if 0 <= target < len(self._orders.addresses):
                with self._dial(target) as outer:
                    self._join(inner, outer)

    def _dial(self, target: int) -> socket.socket:
        """A connection that leads to this worker's TensorFlow."""
        host, _, port = self._orders.addresses[target].rpartition(":")
        known = None
        for _ in range(2):  # the first only learns the listener's card
            with socket.create_connection((host.strip("[]"), int(port)), _PATIENCE) as outer:
                try:
                    card = self._prover.call(outer, target, known)
                except UnprovenError:
                    self._tell(UNPROVEN, target)
                    break
                if card == known:
                    return outer.dup()
            if card.place == self._place:
                return ports.connect(card.private_port, next(self._count))
            known = card
        raise ConnectionRefusedError

    def _join(self, inner: socket.socket, outer: socket.socket) -> None:
        for end in (inner, outer):
            end.setblocking(True)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sending[inner] = _start(_carry, inner, outer)
        _carry(outer, inner)
        self._sending[inner].join()
        del self._sending[inner]

    def _tell(self, news: str, worker: int) -> None:
        if (news, worker) not in self._told:
            self._told.add((news, worker))
            os.write(1, f"{news} {worker}\n".encode())


def _connections(pid: int) -> set[tuple[tuple[str, int], ...]]:
    """The two ends of each of a process's connections, its own first."""
    return {
        tuple((end.ip.removeprefix("::ffff:"), end.port) for end in (found.laddr, found.raddr))
        for found in ports.sockets_of(pid)
        if found.raddr
    }


def _carry(source: socket.socket, target: socket.socket) -> None:
    """Move bytes until either end closes."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(_shut, target, socket.SHUT_WR)
        out_of_pipe, into_pipe = os.pipe()
        stack.callback(os.close, out_of_pipe)
        stack.callback(os.close, into_pipe)
        while size := os.splice(source.fileno(), into_pipe, _CHUNK):
            while size:
                size -= os.splice(out_of_pipe, target.fileno(), size)


def _shut(connection: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(how)


def _start(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def main() -> None:
    """The relay's program."""
    import resource  # which Windows lacks

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError):  # each other worker takes 12 descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    Relay(Orders(**json.loads(sys.stdin.readline()))).run()
    os._exit(0)
