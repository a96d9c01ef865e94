"""Let only the cluster's hosts reach this worker's port, so that no other can try a secret."""

import concurrent.futures
import contextlib
import ipaddress
import socket
import threading
import time
from collections.abc import Callable, Iterable

from tfmulti.hardware.clusters import socket_filters
from tfmulti.hardware.clusters.socket_filters import Network
from tfmulti.log import logger

_LOOPBACK = ("127.0.0.0/8", "::1")
_LOOK_UP_EVERY = 1.0  # seconds


class Firewall:
    """The hosts that may connect."""

    def __init__(self, hosts: Iterable[str]) -> None:
        """`hosts` are names, addresses, or networks such as 10.0.0.0/8."""
        self._names: list[str] = []
        self._networks: set[Network] = set()
        for host in dict.fromkeys([*_LOOPBACK, *hosts]):
            try:
                self._networks.add(ipaddress.ip_network(host, strict=False))
            except ValueError:
                self._names.append(host)
        self._networks |= self._look_up()

    def enforce(self, listener: socket.socket, all_here: Callable[[], bool]) -> None:
        """Filter a socket. Until `all_here()`, follow the names, which a new pod gets only late."""
        if self._apply(listener) and self._names:
            arguments = (listener.dup(), all_here)
            threading.Thread(
                target=self._follow, args=arguments, name="tfmulti-firewall", daemon=True
            ).start()

    def _follow(self, listener: socket.socket, all_here: Callable[[], bool]) -> None:
        # No threads can start once the program is ending.
        with listener, contextlib.suppress(RuntimeError):
            while not all_here():
                if new := self._look_up() - self._networks:
                    self._networks |= new
                    if not self._apply(listener):
                        return
                time.sleep(_LOOK_UP_EVERY)

    def _look_up(self) -> set[Network]:
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            return {network for found in pool.map(_resolve, self._names) for network in found}

    def _apply(self, listener: socket.socket) -> bool:
        try:
            socket_filters.admit(listener, self._networks)
        except OSError as error:
            socket_filters.admit(listener, list(map(ipaddress.ip_network, ["0.0.0.0/0", "::/0"])))
            logger.warning(
                "Cannot limit which hosts reach this worker's port %d (%s), so the secret alone "
                "guards it. If the hosts are many, name their network in TFMULTI_ALLOWED_HOSTS.",
                listener.getsockname()[1],
                error,
            )
            return False
        return True


def _resolve(name: str) -> list[Network]:
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    addresses = (ipaddress.ip_address(str(entry[4][0]).partition("%")[0]) for entry in found)
    return [
        ipaddress.ip_network(getattr(address, "ipv4_mapped", None) or address)
        for address in addresses
    ]
