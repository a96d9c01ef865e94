"""Diffie-Hellman, by which the ranks of `mpirun` get keys although MPI talks in the clear."""

import hashlib
import secrets

from tfmulti.errors import Error

# The group ffdhe2048 of RFC 7919, whose generator is 2.
_PRIME = int(
    "FFFFFFFFFFFFFFFFADF85458A2BB4A9AAFDC5620273D3CF1D8B9C583CE2D3695"
    "A9E13641146433FBCC939DCE249B3EF97D2FE363630C75D8F681B202AEC4617A"
    "D3DF1ED5D5FD65612433F51F5F066ED0856365553DED1AF3B557135E7F57C935"
    "984F0C70E0E68B77E2A689DAF3EFE8721DF158A136ADE73530ACCA4F483A797A"
    "BC0AB182B324FB61D108A94BB2C8E3FBB96ADAB760D7F4681D4F42A3DE394DF4"
    "AE56EDE76372BB190B07A7C8EE0A6D709E02FCE1CDF7E2ECC03404CD28342F61"
    "9172FE9CE98583FF8E4F1232EEF28183C3FE3B1B4C6FAD733BB5FCBC2EC22005"
    "C58EF1837D1683B2C6F34A26C1B2EFFA886B423861285C97FFFFFFFFFFFFFFFF",
    16,
)


class KeyPair:
    """A private number, and the `public` one that the other ranks are told."""

    def __init__(self) -> None:
        self._private = secrets.randbits(256) | 1 << 256
        self.public = pow(2, self._private, _PRIME)

    def shared_with(self, public: int) -> bytes:
        """The key that only this pair and the one with that public number can compute."""
        if not 1 < public < _PRIME - 1:
            raise Error("A rank of mpirun sent no valid key. Give all ranks the same tfmulti.")
        return hashlib.sha256(pow(public, self._private, _PRIME).to_bytes(256, "big")).digest()
