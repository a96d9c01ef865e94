"""What lies where in a GPU's memory, as TensorFlow's allocator records it when it runs out."""

import collections
import contextlib
import ctypes
import dataclasses
import gc
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from tfmulti import lifetimes
from tfmulti.compat.patching.hooks import find
from tfmulti.compat.state.mirrored import container

_Dump = find("tensorflow.core.protobuf.bfc_memory_map_pb2:MemoryDump")
_Stored = find("tensorflow.python.ops.resource_variable_ops:BaseResourceVariable")
_Assigned = find("tensorflow.python.ops.resource_variable_ops:_UnreadVariable")
_Mirrored = find("tensorflow.python.distribute.values:MirroredVariable")

_PREFIX = "TF_BFC_MEMORY_DUMP"  # the files' names go on with the allocator and the microsecond
_REST = re.compile(r"_GPU_(\d+)_bfc\.(\d+)")
_KEPT, _SWEEP = 256, 2.0  # files, and the seconds between two looks at them
_TOO_MUCH = (2**25, 2**25)  # a shape

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclasses.dataclass(frozen=True)
class Buffer:
    """The very tensor that a variable holds."""

    variable: tf.Variable
    tensor: tf.Tensor
    address: int
    size: int  # bytes


@dataclasses.dataclass(frozen=True)
class MemoryMap:
    """A GPU's memory at one moment."""

    taken: dict[int, int]  # the bytes asked for, by address
    free: list[range]
    allocations: int  # made since the start
    in_use: int  # bytes

    def holds(self, buffer: Buffer) -> bool:
        return self.taken.get(buffer.address) == buffer.size

    def is_free(self, buffer: Buffer) -> bool:
        """Whether all of it is free, and has not gone back to CUDA."""
        last = buffer.address + buffer.size - 1
        return any(buffer.address in block and last in block for block in self.free)

    def has_passing_allocations(self, *, since: "MemoryMap") -> bool:
        """Whether any was made after an earlier map that this one does not show."""
        return self.allocations - since.allocations != len(self.taken.items() - since.taken.items())


class _Records:
    """The files that the allocator writes, one each time that it cannot meet a request."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taken_until = 0  # microseconds

    def start(self) -> None:
        """Have them written to a temporary folder, unless the user has named a place."""
        name, own = Path(os.environ.get(_PREFIX, "")).name, f"tfmulti-{os.getpid()}"
        if name == own or (name and not name.startswith("tfmulti-")):
            return
        os.environ[_PREFIX] = str(lifetimes.scratch_folder() / own)
        threading.Thread(target=self._sweep, args=[own], name="tfmulti-sweep", daemon=True).start()

    def take(self, since: float) -> dict[str, list[MemoryMap]]:
        """The maps from this time on, by device and oldest first. Each is handed out once."""
        found = collections.defaultdict(list)
        with self._lock:
            first = max(int(since * 1e6), self._taken_until + 1)
            for moment, device, file in _files():
                if moment >= first:
                    found[device].append(_read(file))
                    self._taken_until = moment
        return found

    def _sweep(self, own: str) -> None:
        """A convolution that can do without its workspace may ask for it in every step."""
        while Path(os.environ.get(_PREFIX, "")).name == own:
            with self._lock, contextlib.suppress(OSError):
                for *_, file in _files()[:-_KEPT]:
                    file.unlink()
            time.sleep(_SWEEP)


_records = _Records()
record_failures, take_failures = _records.start, _records.take


def _files() -> list[tuple[int, str, Path]]:
    """Each map's microsecond, device and file, in order."""
    if not os.environ.get(_PREFIX):
        return []
    prefix = Path(os.environ[_PREFIX])
    files = prefix.parent.glob(f"{prefix.name}_GPU_*")
    named = ((_REST.fullmatch(file.name.removeprefix(prefix.name)), file) for file in files)
    return sorted((int(name[2]), f"/device:GPU:{name[1]}", file) for name, file in named if name)


def _read(file: Path) -> MemoryMap:
    dump = _Dump.FromString(file.read_bytes())
    return MemoryMap(
        {chunk.address: chunk.requested_size for chunk in dump.chunk if chunk.in_use},
        [range(c.address, c.address + c.size) for c in dump.chunk if not c.in_use],
        dump.stats.num_allocs,
        dump.stats.bytes_in_use,
    )


def fail_on_purpose(device: str) -> None:
    """Ask for more than any GPU has, which is the only way to get a map of it."""
    with tf.device("/device:CPU:0"):
        shape = tf.constant(_TOO_MUCH)
    with tf.device(device), contextlib.suppress(tf.errors.ResourceExhaustedError):
        tf.raw_ops.Empty(shape=shape, dtype=tf.float32)


def all_variables() -> list[tf.Variable]:
    """The variables of this process, with each copy and shard by itself."""
    gc.unfreeze()  # or it lists only the newer objects
    stored = (found for found in gc.get_objects() if issubclass(type(found), _Stored))
    # A sharded variable reads its shards to give a handle. What `assign` returns shares a handle
    # with its variable, which must come later to be the one that is listed.
    plain = (variable for variable in stored if type(variable).handle is _Stored.handle)
    ordered = sorted(plain, key=lambda each: type(each) is not _Assigned)
    handles = ((vars(variable).get("_handle"), variable) for variable in ordered)
    return list({id(h): each for h, each in handles if hasattr(h, "backing_device")}.values())


def equal_copies(variable: tf.Variable) -> list[tf.Variable]:
    """The copies on other devices that are kept equal to this one."""
    whole = container(variable.handle)
    if not isinstance(whole, _Mirrored) or getattr(whole, "is_behind", False):
        return []
    return [copy for copy in whole._values if copy.handle is not variable.handle]


def buffers_of(variables: Iterable[tf.Variable]) -> Iterator[Buffer]:
    """Those of the variables that hold numbers. Getting them allocates nothing."""
    for variable in variables:
        dtype, handle = variable.dtype, variable.handle
        if not (dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool):
            continue
        try:
            with tf.device(variable.device):
                tf.raw_ops.DisableCopyOnRead(resource=handle)  # a sparse op turns that on
                tensor = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        except tf.errors.OpError:  # it has no value; `VarIsInitializedOp` would allocate
            continue
        yield Buffer(variable, tensor, _address(tensor), tensor.shape.num_elements() * dtype.size)


def _address(tensor: tf.Tensor) -> int:
    """Where its first element lies, which is the first field of DLPack's description."""
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    return ctypes.c_void_p.from_address(_capsule_pointer(capsule, b"dltensor")).value or 0


def never_free(tensor: tf.Tensor) -> None:
    """Keep TensorFlow from giving this tensor's memory back, even when Python ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensor))


def abandon(variables: Sequence[tf.Variable]) -> bool:
    """Never touch these copies or shards again. Returns whether all have a copy that is left.

    A mirrored variable goes on without them. Reading one of the others raises an error.
    """
    given, is_whole = set(map(id, variables)), True
    for variable in variables:
        whole = container(variable.handle)
        copies = whole._values if isinstance(whole, _Mirrored) else ()
        if left := tuple(copy for copy in copies if id(copy) not in given):
            whole._values = left
            continue
        is_whole, name = False, f"{variable.name} (lost when a GPU failed, at {id(variable):#x})"
        with tf.device("/device:CPU:0"):
            variable._handle = tf.raw_ops.VarHandleOp(
                dtype=variable.dtype, shape=variable.shape, shared_name=name
            )
    return is_whole
