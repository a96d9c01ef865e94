"""Linux's socket filters, which need no privilege and drop packets before a program sees them."""

import ctypes
import ipaddress
import socket
import struct
from collections.abc import Collection, Iterable

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
Instruction = tuple[int, int, int, int]  # the code, how many to skip if true and if false, a value

# Classic BPF, from <linux/filter.h>. Offsets count from the TCP header.
_SO_ATTACH_FILTER, _SO_ATTACH_REUSEPORT_CBPF = 26, 51
_LOAD_BYTE, _LOAD_HALF, _LOAD_WORD, _RECALL, _STORE = 0x30, 0x28, 0x20, 0x60, 0x02
_AND, _SKIP, _IF_EQUAL, _RETURN = 0x54, 0x05, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000
_ACCEPT, _DROP = (_RETURN, 0, 0, 2**32 - 1), (_RETURN, 0, 0, 0)
_SOURCE = {4: (12, 1), 6: (8, 4)}  # by IP version: where the address starts, and its words


def admit(target: socket.socket, networks: Collection[Network], port: int | None = None) -> None:
    """Drop every packet but those from these networks and, if one is given, this source port."""
    four, six = (_matching(v, [n for n in networks if n.version == v]) for v in (4, 6))
    version = [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_AND, 0, 0, 0xF0), (_IF_EQUAL, 1, 0, 0x40)]
    source = [(_LOAD_HALF, 0, 0, 0), (_IF_EQUAL, 1, 0, port), _DROP] if port else []
    _attach(target, _SO_ATTACH_FILTER, [*source, *version, (_SKIP, 0, 0, len(four)), *four, *six])


def prefer_first(listener: socket.socket) -> None:
    """Of the listeners that share this one's port, send every connection to the first."""
    _attach(listener, _SO_ATTACH_REUSEPORT_CBPF, [(_RETURN, 0, 0, 0)])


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


def _attach(target: socket.socket, option: int, code: Collection[Instruction]) -> None:
    packed = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", *instruction) for instruction in code)
    )
    header = struct.pack("HP", min(len(code), 2**16 - 1), ctypes.addressof(packed))
    target.setsockopt(socket.SOL_SOCKET, option, header)
