"""Short digests that are equal in every process. Backups store them, so they must never change."""

import hashlib
from collections.abc import Iterable


def of_bytes(pieces: Iterable[bytes]) -> str:
    """Of the pieces one after another, as 16 hexadecimal digits."""
    digest = hashlib.blake2b(digest_size=8)
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def of(value: object) -> str:
    """Of a value whose `repr` shows all of it."""
    return of_bytes([repr(value).encode()])
