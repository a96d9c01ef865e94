"""How a TFRecord file is compressed, and how many bytes it holds."""

import gzip
import os
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import tensorflow as tf

from tfmulti.data.sources.base import printable
from tfmulti.errors import Error

DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error)

_BLOCK = 1 << 16


def opened(path: str) -> BinaryIO:
    try:
        return tf.io.gfile.GFile(path, "rb") if "://" in path else open(path, "rb")
    except OSError as error:
        raise Error(f"Cannot read {printable(path)}: {error.strerror}.") from None


def of(path: str) -> str:
    """TensorFlow's name for the compression, by the first bytes, since names follow no rule."""
    with opened(path) as file:
        head = file.read(12)
    # A plain file starts with a length, which can look like either header, and its checksum.
    if len(head) < 2 or head[8:] == _checksum(head[:8]):
        return ""
    if head.startswith(b"\x1f\x8b"):
        return "GZIP"
    return "ZLIB" if head[0] & 0x8F == 8 and int.from_bytes(head[:2], "big") % 31 == 0 else ""


def _checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C, which TensorFlow does not offer to Python."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


def claimed_size(path: str, compression: str) -> int | None:
    """The bytes inside, as far as the file says so. Gzip says it modulo 2**32."""
    with opened(path) as file:
        file.seek(0, os.SEEK_END)
        size = file.tell()
        if compression == "GZIP":
            file.seek(max(size - 4, 0))
            return int.from_bytes(file.read(4), "little")
        return None if compression else size


def blocks(path: str, compression: str) -> Iterator[bytes]:
    """The bytes inside. Raises one of `DAMAGE` if the file is cut or corrupt."""
    with opened(path) as file:
        if compression != "ZLIB":
            plain = gzip.GzipFile(fileobj=file) if compression else file
            yield from iter(lambda: plain.read(_BLOCK), b"")
            return
        stream = zlib.decompressobj()
        for block in iter(lambda: file.read(_BLOCK), b""):
            yield stream.decompress(block)
            if stream.unused_data:
                raise zlib.error("other data follows its end, as when files are joined")
        if not stream.eof:
            raise EOFError("it ends before its end-of-stream marker")
