"""How the two ends of a connection prove that they have the same key, without sending it.

    listener: GREETING, its card, a nonce
    caller:   its number, the card that it knew before it dialed, a nonce, an HMAC of all so far
    listener: an HMAC of the same, or zeros

A process that held the listener's port before it could keep a caller waiting, give up the port,
and then pass both proofs on and sit between the two. So a connection carries data only if the
caller knew the listener's card before it dialed, when the listener therefore had the port already.
Any other connection serves only to learn that card, which no two processes have alike.
"""

import hmac
import secrets
import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple

GREETING = b"tfmulti1"

_RANDOM = 16  # bytes of a nonce
_CARD = struct.Struct(f">{_RANDOM}s32sH")
_CLAIM = struct.Struct(f">I{_CARD.size}s{_RANDOM}s")
_PROOF = 32  # bytes


class UnprovenError(Exception):
    """The other end, which stands for this `worker`, does not have the key."""

    def __init__(self, worker: int) -> None:
        self.worker = worker


class Card(NamedTuple):
    """What a listener says of itself."""

    random: bytes
    place: bytes  # as `ports.place` gives it
    private_port: int


class Prover:
    """One worker's end of its connections."""

    def __init__(self, worker: int, keys: Sequence[bytes], place: bytes, private_port: int) -> None:
        self._worker = worker
        self._keys = keys
        self._card = _CARD.pack(secrets.token_bytes(_RANDOM), place, private_port)

    def call(self, connection: socket.socket, target: int, known: Card | None) -> Card:
        """Returns the listener's card. The connection may carry data if it is the `known` one."""
        if _receive(connection, len(GREETING)) != GREETING:
            raise UnprovenError(target)
        challenge = _receive(connection, _CARD.size + _RANDOM)
        card = _CARD.pack(*known) if known else b""
        claim = _CLAIM.pack(self._worker, card, secrets.token_bytes(_RANDOM))
        own, expected = _proofs(self._keys[target], target, challenge + claim)
        connection.sendall(claim + own)
        if not hmac.compare_digest(_receive(connection, _PROOF), expected):
            raise UnprovenError(target)
        return Card(*_CARD.unpack_from(challenge))

    def answer(self, connection: socket.socket) -> bool:
        """Check a caller, and return whether the connection may carry data."""
        challenge = self._card + secrets.token_bytes(_RANDOM)
        connection.sendall(GREETING + challenge)
        claim, given = _receive(connection, _CLAIM.size), _receive(connection, _PROOF)
        caller, known, _ = _CLAIM.unpack(claim)
        if caller >= len(self._keys):
            connection.sendall(bytes(_PROOF))
            return False
        expected, own = _proofs(self._keys[caller], self._worker, challenge + claim)
        if not hmac.compare_digest(given, expected):
            connection.sendall(bytes(_PROOF))
            raise UnprovenError(caller)
        connection.sendall(own)
        return bool(known == self._card)


def _proofs(key: bytes, listener: int, said: bytes) -> tuple[bytes, bytes]:
    """The caller's and the listener's. Neither serves in the other role, or at another worker."""
    said = GREETING + struct.pack(">I", listener) + said
    return hmac.digest(key, b"C" + said, "sha256"), hmac.digest(key, b"L" + said, "sha256")


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionResetError("the other end closed the connection")
        data += more
    return data
