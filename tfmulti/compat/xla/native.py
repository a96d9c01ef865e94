"""The C++ functions of TensorFlow that tfmulti calls. Their names are those of 2.22 on Linux.

A name spells out its function's parameters, so a build that has all the names takes these calls.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p, py_object
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfmulti.compat.patching.hooks import find

_context = find("tensorflow.python.eager.context:context")

_LIBRARY = "python/lib_pywrap_tensorflow_common.so"  # which links to the others
_ABSL = "4absl12lts_20260526"
_NAMES = {
    "handle_of": "_Z18EagerTensor_HandlePK7_object",
    "device_of": "_ZNK10tensorflow12TensorHandle15DeviceOrHostCPUERKNS_12EagerContextE",
    "set_global_id": "_ZN10tensorflow6Device17set_xla_global_idEl",
    "list_flags": "_ZN10tensorflow33AppendMarkForCompilationPassFlagsEPSt6vectorIN3tsl4FlagESaIS2_EE",  # noqa: E501
    "parse_flags": "_ZN3xla33ParseFlagsFromEnvAndIgnoreUnknownESt17basic_string_viewIcSt11char_traitsIcEERKSt6vectorIN3tsl4FlagESaIS6_EEb",  # noqa: E501
    "log_level": f"_ZN{_ABSL}11MinLogLevelEv",
    "set_log_level": f"_ZN{_ABSL}14SetMinLogLevelENS0_18LogSeverityAtLeastE",
    "uncompress": "_ZN3tsl4port17Snappy_UncompressEPKcmPc",
    "env": "_ZN3tsl3Env7DefaultEv",
    "env_methods": "_ZTVN3tsl10EnvWrapperE",
    "run_later": f"_ZN3tsl10EnvWrapper17SchedClosureAfterElN{_ABSL}12AnyInvocableIFvvEEE",
}
_ERROR = 2  # a level of the log
_WATCHDOG = 1000 * 10**6  # microseconds
_WORD = ctypes.sizeof(c_void_p)
_HEAD = 2  # the words of a table of virtual methods that lie before the first method
_METHODS = 128  # more than the class `Env` has


def available() -> bool:
    """Whether this TensorFlow has all the functions."""
    return bool(_addresses())


@functools.cache
def _addresses() -> dict[str, int]:
    try:
        library = ctypes.CDLL(str(Path(tf.__file__).parent / _LIBRARY))
        return {key: ctypes.addressof(c_int.in_dll(library, name)) for key, name in _NAMES.items()}
    except (OSError, ValueError):
        return {}


def _function(key: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)(_addresses()[key])


def set_global_id(device: str, number: int) -> None:
    """XLA knows the GPU by this number in the groups of collectives that form from now on."""
    capsule, api = _context()._handle, ctypes.pythonapi
    name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", api))(capsule)
    unwrap = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", api))
    with tf.device(device):
        tensor = tf.identity(0.0)
    handle = _function("handle_of", c_void_p, py_object)(tensor)
    found = _function("device_of", c_void_p, c_void_p, c_void_p)(handle, unwrap(capsule, name))
    _function("set_global_id", None, c_void_p, c_int64)(found, number)


def set_cache_folder(folder: str) -> None:
    """A device that compiles for the first time will keep its executables there. "" is nowhere.

    TensorFlow has read `TF_XLA_FLAGS` by the time that Keras is imported.
    """
    variable, flags = "XLA_FLAGS_OF_TFMULTI", (c_void_p * 3)()  # an empty std::vector
    _function("list_flags", None, c_void_p)(flags)
    quoted = folder.replace("\\", "\\\\").replace('"', '\\"')
    os.environ[variable] = f'--tf_xla_persistent_cache_directory="{quoted}"'
    parse = _function("parse_flags", None, c_size_t, c_char_p, c_void_p, c_bool)
    parse(len(variable), variable.encode(), flags, True)
    del os.environ[variable]


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """TensorFlow's C++ code logs only errors in the block."""
    level, set_level = _function("log_level", c_int)(), _function("set_log_level", None, c_int)
    set_level(max(level, _ERROR))
    try:
        yield
    finally:
        set_level(level)


def uncompress(data: bytes, size: int) -> bytes:
    """The `size` bytes that Snappy has compressed."""
    made = ctypes.create_string_buffer(size)
    if not _function("uncompress", c_bool, c_char_p, c_size_t, c_void_p)(data, len(data), made):
        raise ValueError("the data is not Snappy's")
    return made.raw


class Watchdogs:
    """Keeps TensorFlow from starting a thread for each call of an XLA program with collectives.

    That thread sleeps for 1,000 s, however soon the call ends, and then looks whether the GPUs have
    found each other. Eight GPUs at ten steps a second would hold 80,000, which ends the process.
    So in a `with` block, TensorFlow's `Env` has a `SchedClosureAfter` that ignores just that delay.
    """

    def __init__(self) -> None:
        self.dropped = 0
        addresses, prototype = _addresses(), ctypes.CFUNCTYPE(None, c_void_p, c_int64, c_void_p)
        table = c_void_p * (_HEAD + _METHODS)
        slot = list(table.from_address(addresses["env_methods"])).index(addresses["run_later"])
        self._pointer = c_void_p.from_address(_function("env", c_void_p)())
        self._usual = self._pointer.value or 0
        self._table = table(*table.from_address(self._usual - _HEAD * _WORD))
        run_later = prototype(self._table[slot] or 0)

        def filtered(env: int, microseconds: int, closure: int) -> None:
            if microseconds == _WATCHDOG:
                self.dropped += 1  # the caller destroys the closure
            else:
                run_later(env, microseconds, closure)

        self._filtered = prototype(filtered)
        self._table[slot] = ctypes.cast(self._filtered, c_void_p).value

    def __enter__(self) -> None:
        self._pointer.value = ctypes.addressof(self._table) + _HEAD * _WORD

    def __exit__(self, *_: object) -> None:
        self._pointer.value = self._usual
