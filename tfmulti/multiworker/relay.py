"""The process that stands between one worker's TensorFlow and the network.

    TensorFlow -> outbound port -> relay == proof ==> worker's port -> relay -> private port

Once both ends have given their proofs, the kernel moves the bytes, and Python never reads them.
A thread of the worker would instead wait for the GIL on every message. It imports no TensorFlow.
"""

import contextlib
import dataclasses
import ipaddress
import itertools
import json
import os
import resource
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
_UNCHECKED = 256  # connections that a port keeps while they are checked, beyond two for each worker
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
        self._prover = Prover(orders.worker, [bytes.fromhex(key) for key in orders.keys])
        self._ids: dict[int, bytes] = {}
        self._count = itertools.count()
        self._told: set[tuple[str, int]] = set()
        self._sending: dict[socket.socket, threading.Thread] = {}  # by TensorFlow's connection

    def run(self) -> None:
        """Serve until the worker says so, or has gone."""
        ports.sockets_of(self._orders.pid)  # fails now where it would fail for every connection
        _start(self._accept, self._orders.inbound, self._let_in)
        _start(self._accept, self._orders.outbound, self._let_out)
        self._tell(READY, self._orders.worker)
        # The worker's forks keep the pipe open after it has been killed.
        while os.getppid() == self._orders.pid and not select.select([0], [], [], 0.25)[0]:
            pass
        deadline = time.monotonic() + _FLUSH
        for inner, thread in self._sending.copy().items():
            _shut(inner, socket.SHUT_RD)
            thread.join(deadline - time.monotonic())

    def _accept(self, descriptor: int, serve: Callable[..., None]) -> None:
        """Strangers that connect and say nothing are dropped, the oldest first."""
        listener = socket.socket(fileno=descriptor)
        listener.setblocking(True)
        unchecked: dict[socket.socket, None] = {}

        def handle(connection: socket.socket) -> None:
            with connection, contextlib.suppress(OSError):
                try:
                    serve(connection, lambda: unchecked.pop(connection, None))
                finally:
                    unchecked.pop(connection, None)

        while True:
            try:
                connection = listener.accept()[0]
                unchecked[connection] = None
                for oldest in list(unchecked)[: -_UNCHECKED - 2 * len(self._orders.addresses)]:
                    _shut(oldest, socket.SHUT_RDWR)
                _start(handle, connection)
            except (OSError, RuntimeError):  # out of descriptors or threads, until others end
                time.sleep(0.1)

    def _let_in(self, outer: socket.socket, checked: Callable[[], None]) -> None:
        outer.settimeout(_PATIENCE)
        try:
            if not self._prover.answer(outer):
                return
        except UnprovenError as error:
            self._tell(TURNED_AWAY, error.worker)
            return
        checked()
        with ports.connect(self._orders.private_port, next(self._count)) as inner:
            self._join(inner, outer)

    def _let_out(self, inner: socket.socket, checked: Callable[[], None]) -> None:
        target = int(ipaddress.IPv4Address(inner.getsockname()[0])) - int(_FIRST_HOST)
        if not 0 <= target < len(self._orders.addresses) or not self._is_workers(inner):
            return
        checked()
        host, _, port = self._orders.addresses[target].rpartition(":")
        for _ in range(2):  # the first may only learn the listener's id
            known = self._ids.get(target, b"")
            with socket.create_connection((host.strip("[]"), int(port)), _PATIENCE) as outer:
                try:
                    found = self._ids[target] = self._prover.call(outer, target, known)
                except UnprovenError:
                    self._tell(UNPROVEN, target)
                    return
                if found == known:
                    self._join(inner, outer)
                    return

    def _is_workers(self, connection: socket.socket) -> bool:
        """Whether the other end is a socket of the worker's process."""
        ends = [connection.getpeername(), connection.getsockname()]
        for _ in range(2):  # a listing can miss a socket while others come and go
            for each in ports.sockets_of(self._orders.pid):
                listed = [end for end in (each.laddr, each.raddr) if end]
                if [(end.ip.removeprefix("::ffff:"), end.port) for end in listed] == ends:
                    return ports.is_connected(connection)  # or its ports may have been used again
        return False

    def _join(self, inner: socket.socket, outer: socket.socket) -> None:
        for each in (inner, outer):
            each.setblocking(True)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sending[inner] = _start(_carry, inner, outer)
        _carry(outer, inner)
        self._sending[inner].join()
        del self._sending[inner]

    def _tell(self, news: str, worker: int) -> None:
        if (news, worker) not in self._told:
            self._told.add((news, worker))
            os.write(1, f"{news} {worker}\n".encode())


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
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError):  # each other worker takes 12 descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    Relay(Orders(**json.loads(sys.stdin.readline()))).run()
    os._exit(0)
