"""A port for TensorFlow's server that no other user can reach, from before the server starts.

TensorFlow makes its own socket, listens on every interface, and runs code for any client. Linux
lets the sockets of one user share a port, and lets no other user bind it. That gives two means:

- While the server starts, decoys listen on its port. They are sent every connection, and drop it.
- Then the server's socket gets a filter that admits only packets from its own port on 127.0.0.1.
"""

import contextlib
import hashlib
import ipaddress
import os
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from tfmulti.hardware.clusters import socket_filters

_SOURCE = "127.0.0.1"
_REUSE_PORT = "TF_GRPC_REUSE_PORT"
_NAMESPACES = ("/proc/self/ns/net", "/proc/self/ns/user")
_TRIALS = 32  # of which about half would reach a listener that a decoy failed to cover


class PrivatePort:
    """A free port with its decoys. Raises `OSError` on a system that cannot guard one."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise OSError("that needs Linux")
        with contextlib.ExitStack() as stack:
            self.holder = stack.enter_context(unbound(families()[0]))
            self.holder.bind(("", 0))  # before it is shared, so that the port is no one else's
            self.holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            self.number: int = self.holder.getsockname()[1]
            decoys = [stack.enter_context(self._sharing(family)) for family in families()]
            for decoy in decoys:
                socket_filters.admit(decoy, [])
                decoy.listen()
                socket_filters.prefer_first(decoy)
            self._check()
            # Bare descriptors stay open if an exception leaves the server running unfiltered.
            self._decoys = [decoy.detach() for decoy in decoys]
            stack.pop_all()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Around the start of the server, which afterwards only `connect` reaches."""
        before = os.environ.get(_REUSE_PORT)
        os.environ[_REUSE_PORT] = "true"
        try:
            yield
        finally:
            del os.environ[_REUSE_PORT]
            os.environ.update({} if before is None else {_REUSE_PORT: before})
        listeners = [
            found.fd
            for found in sockets_of(os.getpid())
            if found.status == psutil.CONN_LISTEN
            and found.laddr.port == self.number
            and found.fd not in self._decoys
        ]
        if not listeners:
            raise OSError("the socket of TensorFlow's server was not found")
        for descriptor in listeners:
            with socket.socket(fileno=os.dup(descriptor)) as listener:
                socket_filters.admit(listener, [ipaddress.ip_network(_SOURCE)], self.number)
        self.close_decoys()

    def close_decoys(self) -> None:
        """Leave the port to whatever else listens on it."""
        while self._decoys:
            os.close(self._decoys.pop())

    def _sharing(self, family: socket.AddressFamily) -> socket.socket:
        made = unbound(family)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        made.bind(("", self.number))
        return made

    def _check(self) -> None:
        """Try the decoys on a stand-in. A sandbox may accept a filter and never run it."""
        with contextlib.ExitStack() as stack:
            for family in families():
                stack.enter_context(self._sharing(family)).listen()
            clients = [stack.enter_context(socket.socket()) for _ in range(_TRIALS)]
            for client in clients:
                client.setblocking(False)
                client.connect_ex((_SOURCE, self.number))
            time.sleep(0.05)
            if any(map(is_connected, clients)):
                raise OSError("this system ignores socket filters")


def can_guard() -> bool:
    """Whether this system can keep others from a port."""
    try:
        port = PrivatePort()
    except OSError:
        return False
    port.close_decoys()
    port.holder.close()
    return True


def connect(port: int, count: int) -> socket.socket:
    """Connection number `count` to a private port. All share a source, so their targets differ."""
    with contextlib.ExitStack() as stack:
        made = stack.enter_context(socket.socket())
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        made.bind(("", port))  # fails if the server has ended and another user has its port
        made.connect((str(ipaddress.IPv4Address("127.2.0.0") + count % 2**22), port))
        stack.pop_all()
    return made


def place() -> bytes:
    """32 bytes that are equal for the processes that can `connect` to each other's ports."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    spaces = [os.readlink(path) for path in _NAMESPACES if os.path.lexists(path)]
    return hashlib.sha256(repr([boot, spaces, os.geteuid()]).encode()).digest()


def families() -> list[socket.AddressFamily]:
    """The versions of IP that this system has. The first can serve them all."""
    return [socket.AF_INET6, socket.AF_INET] if socket.has_dualstack_ipv6() else [socket.AF_INET]


def unbound(family: socket.AddressFamily) -> socket.socket:
    """A TCP socket. One of IPv6 also takes IPv4, as TensorFlow's does."""
    made = socket.socket(family)
    if family == socket.AF_INET6:
        made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return made


def is_connected(connection: socket.socket) -> bool:
    """Whether a connection has been made, and has not been reset."""
    try:
        connection.getpeername()
    except OSError:
        return False
    return True


def sockets_of(pid: int) -> list[Any]:
    """A process's TCP sockets, as psutil describes them."""
    try:
        process = psutil.Process(pid)
        listing = getattr(process, "net_connections", None) or process.connections  # before 6.0
        return list(listing("tcp"))
    except psutil.Error as error:
        raise OSError(f"/proc does not show the worker's sockets: {error}") from None
