"""Read a file of TensorFlow's persistent cache, which holds a program and its GPU executable."""

import re
import struct
from pathlib import Path

from tfmulti.compat.patching.hooks import find
from tfmulti.compat.xla import native

_HEAD = 512  # bytes, within which the file names its function
_NAME = re.compile(rb"tfmulti_[a-z]+_\d+")
_ALIGNMENT = 256  # of the allocator's blocks
# Fields of `XlaSerializedCacheEntry`, of `GpuExecutableProto`, and of its list of allocations.
_EXECUTABLE, _ALLOCATIONS, _VALUES = 3, 10, 1
# The executable is a Riegeli file: blocks with a header each, across which chunks of records run.
_BLOCK, _BLOCK_HEADER = 1 << 16, 24
_CHUNK_HEADER = struct.Struct("<8xQ8xc7x8x")  # the size of the chunk's data, and its kind
_RECORDS, _SNAPPY = b"r", b"s"


def function_of(file: Path) -> str:
    """The name of the partitioner's function that the file holds, or else ""."""
    with file.open("rb") as stream:
        found = _NAME.search(stream.read(_HEAD))
    return found[0].decode() if found else ""


def bytes_to_run(file: Path) -> int:
    """The memory that a call takes besides its arguments. `ValueError` if the file does not say."""
    allocation = find("tensorflow.compiler.xla.service.hlo_pb2:BufferAllocationProto")
    try:
        [executable] = _fields(file.read_bytes(), _EXECUTABLE)
        [listed] = _fields(_last_record(executable), _ALLOCATIONS)
        buffers = [allocation.FromString(field) for field in _fields(listed, _VALUES)]
    except (find("google.protobuf.message:DecodeError"), IndexError, struct.error) as error:
        raise ValueError(f"{file.name} has an unknown format") from error
    new = (b for b in buffers if not (b.is_entry_computation_parameter or b.is_thread_local))
    return sum(-(-buffer.size // _ALIGNMENT) * _ALIGNMENT for buffer in new)


def _fields(message: bytes, number: int) -> list[bytes]:
    empty = find("google.protobuf.empty_pb2:Empty").FromString(message)
    fields = find("google.protobuf.unknown_fields:UnknownFieldSet")(empty)
    return [field.data for field in fields if field.field_number == number]


def _last_record(file: bytes) -> bytes:
    """The executable without its kernels and constants, which have the records before."""
    starts = range(0, len(file), _BLOCK)
    chunks = b"".join(file[start + _BLOCK_HEADER : start + _BLOCK] for start in starts)
    place, last = 0, b""
    while place < len(chunks):
        size, kind = _CHUNK_HEADER.unpack_from(chunks, place)
        place += _CHUNK_HEADER.size + size
        last = chunks[place - size : place] if kind == _RECORDS else last
    if last[:1] != _SNAPPY:
        raise ValueError("the executable is compressed in an unknown way")
    length, place = _varint(last, 1)
    sizes, records = (
        _uncompressed(last[place : place + length]),
        _uncompressed(last[place + length :]),
    )
    place = size = 0
    while place < len(sizes):
        size, place = _varint(sizes, place)
    return records[len(records) - size :]


def _uncompressed(data: bytes) -> bytes:
    size, place = _varint(data, 0)
    if _varint(data, place)[0] != size:  # Snappy goes by the second
        raise ValueError("the executable's sizes disagree")
    return native.uncompress(data[place:], size)


def _varint(data: bytes, place: int) -> tuple[int, int]:
    """The number at `place`, and the place after it."""
    number, after = find("google.protobuf.internal.decoder:_DecodeVarint")(data, place)
    return number, after
