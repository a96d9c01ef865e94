"""Stop a trace in which the user's Python would read a size that is left open.

There it reads as None, which is a valid bound of a slice and unequal to any number. So
`table[: x.shape[1]]` traces without an error, and is wrong. Keras and TensorFlow expect such sizes.
"""

import contextlib
import contextvars
import functools
import inspect
from types import FrameType
from typing import Any

import tensorflow as tf

from tfmulti import lifetimes
from tfmulti.compat.patching import patches

_TENSORS = ("RaggedTensor", "SparseTensor", "SymbolicTensor")
_LIBRARIES = ("keras.", "tensorflow.", "tfmulti.")
# These hand a shape on to their caller.
_MODULES_BETWEEN = (
    "tensorflow.python.autograph.",
    "tensorflow.python.framework.tensor_util",
    "tensorflow.python.util.",
    "keras.src.tree.",
)
_FUNCTIONS_BETWEEN = ("from_tensor", "get_shape", "int_shape")

_is_watching = contextvars.ContextVar("watching", default=False)


class OpenSizeRead(BaseException):
    """It ends the trace at once, or a `tf.function` inside would keep a wrong trace for later.

    It is no `Exception`, so that no handler on the way takes it for an error of the program.
    """


def forbidden() -> contextlib.AbstractContextManager[None]:
    """Raise `OpenSizeRead` when the user's code on this thread looks at an open size."""
    _install()
    return lifetimes.holding(_is_watching, True)


@functools.cache
def _install() -> None:
    for name in (f"{owner}.shape" for owner in _TENSORS):
        patches.replace(name, _watched(patches.property_of(name)))


def _watched(usual: property) -> property:
    @functools.wraps(usual.fget)  # type: ignore[arg-type]
    def shape(tensor: tf.Tensor) -> tf.TensorShape:
        found = usual.__get__(tensor)
        if not _is_watching.get() or found.is_fully_defined():
            return found
        here = inspect.currentframe()
        return _Open(found) if here and _is_for_user(here.f_back) else found

    vars(shape)["autograph_info__"] = None
    return property(shape)


def _is_for_user(frame: FrameType | None) -> bool:
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(_LIBRARIES):
            return True
        if not (module.startswith(_MODULES_BETWEEN) or frame.f_code.co_name in _FUNCTIONS_BETWEEN):
            return False
        frame = frame.f_back
    return False


class _Open(tf.TensorShape):
    """A shape that gives its rank and its known sizes, and nothing else."""

    def __init__(self, shape: tf.TensorShape) -> None:
        self._shape = shape

    @property
    def _dims(self) -> Any:
        """Every other method of TensorFlow's reads this."""
        if _is_watching.get():
            raise OpenSizeRead
        return self._shape._dims

    @property
    def rank(self) -> int | None:
        return None if self._shape.rank is None and self._dims is None else len(self._shape)

    def __len__(self) -> int:
        return len(self._shape)

    def __bool__(self) -> bool:
        return self.rank is not None

    def __getitem__(self, key: int | slice) -> Any:
        found = self._shape[key]
        if isinstance(found, tf.TensorShape):
            return found if found.is_fully_defined() else _Open(found)
        return super().__getitem__(key) if found is None else found
