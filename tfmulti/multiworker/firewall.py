"""Let only the cluster's hosts reach this worker's port, where any client could run code.

TensorFlow listens on every interface and has no option against that. So its socket gets a Linux
socket filter, which needs no privilege and drops packets by their source address.
"""

import concurrent.futures
import contextlib
import ctypes
import ipaddress
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator

import psutil

from tfmulti.log import logger

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
Instruction = tuple[int, int, int, int]  # the code, how many to skip if true and if false, a value

_LOOPBACK = ("127.0.0.0/8", "::1")
_EVERYONE = ("0.0.0.0/0", "::/0")
_LOOK_UP_EVERY = 1.0  # seconds

# Classic BPF, from <linux/filter.h>.
_SO_ATTACH_FILTER = 26
_LOAD_BYTE, _LOAD_WORD, _RECALL, _STORE = 0x30, 0x20, 0x60, 0x02
_AND, _SKIP, _IF_EQUAL, _RETURN = 0x54, 0x05, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000
_ACCEPT, _DROP = (_RETURN, 0, 0, 2**32 - 1), (_RETURN, 0, 0, 0)
_SOURCE = {4: (12, 1), 6: (8, 4)}  # by IP version: where the address starts, and its words


class Firewall:
    """Make it before the server starts, since looking up names can take a while."""

    def __init__(self, port: int, hosts: Iterable[str]) -> None:
        """`hosts` are names, addresses, networks such as 10.0.0.0/8, or "all"."""
        self._port = port
        self._names: list[str] = []
        self._networks: set[Network] = set()
        for host in dict.fromkeys([*_LOOPBACK, *hosts]):
            try:
                entries = _EVERYONE if host == "all" else [host]
                self._networks.update(ipaddress.ip_network(each, strict=False) for each in entries)
            except ValueError:
                self._names.append(host)
        self._networks |= self._look_up()

    def enforce(self, all_here: Callable[[], bool]) -> None:
        """Filter the port. Until `all_here()`, follow the names, which a new pod gets only late."""
        if self._apply() and self._names:
            threading.Thread(
                target=self._follow, args=(all_here,), name="tfmulti-firewall", daemon=True
            ).start()

    def _follow(self, all_here: Callable[[], bool]) -> None:
        with contextlib.suppress(RuntimeError):  # no threads can start once the program is ending
            while not all_here():
                if new := self._look_up() - self._networks:
                    self._networks |= new
                    self._apply()
                time.sleep(_LOOK_UP_EVERY)

    def _look_up(self) -> set[Network]:
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            return {network for found in pool.map(_resolve, self._names) for network in found}

    def _apply(self) -> bool:
        try:
            if sys.platform != "linux":
                raise OSError("socket filters need Linux")
            self._filter()
        except (OSError, psutil.Error) as error:
            logger.warning(
                "Cannot limit who connects to this worker's port %d (%s). Whoever reaches it can "
                "run code as you, so use a private network or a firewall.",
                self._port,
                error,
            )
            return False
        return True

    def _filter(self) -> None:
        listeners = [descriptor for descriptor, peer in self._sockets() if peer is None]
        if not listeners:
            raise OSError("its socket was not found")
        for descriptor in listeners:
            with _borrowed(descriptor) as listener:
                _attach(listener, program(self._networks))
        for descriptor, peer in self._sockets():  # whoever got in before the filter
            if peer and not any(_address(peer) in network for network in self._networks):
                with contextlib.suppress(OSError), _borrowed(descriptor) as connection:
                    _attach(connection, [_DROP])
                    connection.shutdown(socket.SHUT_RDWR)
        if not _filters_work():
            raise OSError("this system ignores socket filters")

    def _sockets(self) -> Iterator[tuple[int, str | None]]:
        """This process's descriptors on the port, each with its peer unless it listens."""
        process = psutil.Process()
        listing = getattr(process, "net_connections", None) or process.connections  # before 6.0
        for each in listing("tcp"):
            if each.laddr and each.laddr.port == self._port:
                yield each.fd, each.raddr.ip if each.raddr else None


def program(networks: Collection[Network]) -> list[Instruction]:
    """A filter that accepts the packets from these networks, in either version of IP."""
    four, six = (_matching(v, [n for n in networks if n.version == v]) for v in (4, 6))
    version = [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_AND, 0, 0, 0xF0), (_IF_EQUAL, 1, 0, 0x40)]
    return [*version, (_SKIP, 0, 0, len(four)), *four, *six]


def _matching(version: int, networks: Iterable[Network]) -> list[Instruction]:
    start, words = _SOURCE[version]
    code: list[Instruction] = []
    for word in range(words):
        code += [(_LOAD_WORD, 0, 0, _IP_HEADER + start + 4 * word), (_STORE, 0, 0, word)]
    for network in ipaddress.collapse_addresses(networks):  # type: ignore[type-var]
        values = struct.unpack(f">{words}I", network.network_address.packed)
        masks = struct.unpack(f">{words}I", network.netmask.packed)
        for word in range(words):
            to_next_network = 3 * (words - 1 - word) + 1
            code += [(_RECALL, 0, 0, word), (_AND, 0, 0, masks[word])]
            code += [(_IF_EQUAL, 0, to_next_network, values[word])]
        code.append(_ACCEPT)
    return [*code, _DROP]


def _attach(target: socket.socket, code: Collection[Instruction]) -> None:
    packed = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in code))
    header = struct.pack("HP", min(len(code), 2**16 - 1), ctypes.addressof(packed))
    target.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, header)


def _filters_work() -> bool:
    """A sandbox that emulates Linux may accept a filter and never run it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
        _attach(listener, [_DROP])
        client.settimeout(0.05)
        return client.connect_ex(listener.getsockname()) != 0


def _borrowed(descriptor: int) -> socket.socket:
    return socket.socket(fileno=socket.dup(descriptor))


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def _resolve(name: str) -> list[Network]:
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [ipaddress.ip_network(_address(str(entry[4][0]))) for entry in found]
