"""Mirrored variables that act as plain ones, except in the user's own `strategy.run`."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfmulti import lifetimes
from tfmulti.aliases import Array
from tfmulti.compat.graph import tracing
from tfmulti.compat.patching.hooks import find
from tfmulti.compat.state import lazy_sync

_values = find("tensorflow.python.distribute.values")
_saving = find("tensorflow.python.saved_model.save_context")
_update_id = find("tensorflow.python.distribute.distribute_lib:get_update_replica_id")
_Plain = find("tensorflow.python.ops.resource_variable_ops:ResourceVariable")
_slice = find("tensorflow.python.ops.tensor_getitem_override:_slice_helper")

_is_step = contextvars.ContextVar("step", default=False)

_READS = ("read_value", "value", "sparse_read", "gather_nd", "_dense_var_to_tensor")
_WRITES = (
    *(name for name in dir(_Plain) if name.startswith(("assign", "scatter_", "batch_scatter"))),
    "_strided_slice_assign",
)


@contextlib.contextmanager
def first_copies() -> Iterator[None]:
    """While tracing, let each mirrored variable stand for its first copy, for writes too.

    TensorFlow does that when it saves a model, and keeps such traces apart from all others.
    """
    with lifetimes.holding(_is_step, True), contextlib.ExitStack() as stack:
        if not _saving.in_save_context():
            stack.enter_context(_saving.save_context(tf.saved_model.SaveOptions()))
        yield


def is_tracing_step() -> bool:
    """Whether ops go into a graph that is made under `first_copies`."""
    return _is_step.get() and not tf.executing_eagerly()


class _AsOne:
    """Reads go to the first copy, and writes to those of `_written`."""

    _values: tuple[tf.Variable, ...]
    _distribute_strategy: tf.distribute.Strategy

    def _is_distributed(self) -> bool:
        context = tf.distribute.get_replica_context()
        ours = context is not None and context.strategy is self._distribute_strategy
        return ours or type(_update_id()) is int

    def _written(self) -> tuple[tf.Variable, ...]:
        return self._values[:1]

    def _get(self) -> tf.Variable:
        return super()._get() if self._is_distributed() else self._values[0]  # type: ignore[misc]

    @property
    def handle(self) -> tf.Tensor:
        return super().handle if self._is_distributed() else self._values[0].handle  # type: ignore[misc]

    def __getitem__(self, index: object) -> tf.Tensor:
        if self._is_distributed():
            return super().__getitem__(index)  # type: ignore[misc]
        return _slice(self._values[0].value(), index, self)

    def __tf_tracing_type__(self, _: object) -> object:
        """With TensorFlow's, a `tf.function` takes all arguments of one shape for the first."""
        kind = _values.DistributedVariableTraceType(self)
        kind.components = id(self)
        return kind

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype)  # type: ignore[attr-defined]

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))


def _read(name: str) -> Callable[..., object]:
    def read(self: _AsOne, *args: object, **kwargs: object) -> object:
        owner = super(_AsOne, self) if self._is_distributed() else self._values[0]
        return getattr(owner, name)(*args, **kwargs)

    return read


def _write(name: str) -> Callable[..., object]:
    def write(self: _AsOne, *args: object, **kwargs: object) -> object:
        if self._is_distributed():
            return getattr(super(_AsOne, self), name)(*args, **kwargs)
        given = [
            tf.convert_to_tensor(a) if tf.is_tensor(a) and hasattr(a, "assign") else a for a in args
        ]
        first, *others = self._written()
        try:
            results = [getattr(copy, name)(*given, **kwargs) for copy in (first, *others)]
        except KeyboardInterrupt:
            for copy in others if tf.executing_eagerly() else ():
                copy.assign(first)
            raise
        return self if tf.executing_eagerly() and results[0] is not None else results[0]

    return write


for _name in (*_READS, *_WRITES):
    setattr(_AsOne, _name, (_read if _name in _READS else _write)(_name))


class MirroredVariable(_AsOne, lazy_sync.MayLag, _values.MirroredVariable):  # type: ignore[name-defined]
    """A weight or other state, whose copies stay equal."""

    def _written(self) -> tuple[tf.Variable, ...]:
        if _saving.in_save_context() and not tf.executing_eagerly():
            return self._values[:1]
        may_lag = self.lags and lazy_sync.is_allowed(self._distribute_strategy)
        if may_lag or tracing.is_compiling():  # XLA reaches only one device
            return lazy_sync.admit(self)
        return self._values


class SyncOnReadVariable(_AsOne, _values.SyncOnReadVariable):  # type: ignore[name-defined]
    """A metric's state. It is its first copy alone, until `strategy.run` has used the others."""

    _is_spread = False

    def _is_distributed(self) -> bool:
        if super()._is_distributed():
            self._is_spread = True
        return self._is_spread and not _saving.in_save_context()


def take_over(strategy: tf.distribute.Strategy) -> None:
    """Make the strategy's new variables of the classes above."""
    usual = strategy.extended._create_variable
    classes = {
        _values.MirroredVariable: MirroredVariable,
        _values.SyncOnReadVariable: SyncOnReadVariable,
    }

    def create(*args: object, **kwargs: object) -> tf.Variable:
        variable = usual(*args, **kwargs)
        variable.__class__ = classes.get(type(variable), type(variable))
        if type(variable) is MirroredVariable:
            # TensorFlow leaves this out for the variables of a SavedModel, and `owner` needs it.
            variable._values[0].handle._distributed_container = weakref.ref(variable)
            lazy_sync.note_new(variable)
        return variable

    strategy.extended._create_variable = create


def container(handle: tf.Tensor) -> Any:
    """The distributed variable of which this handle is any copy's, or None."""
    return getattr(handle, "_distributed_container", lambda: None)()


def owner(handle: tf.Tensor) -> MirroredVariable | None:
    """The variable whose copies are kept equal, if `handle` is its first copy's. Else None."""
    whole = container(handle)
    is_first = isinstance(whole, _values.MirroredVariable) and whole._values[0].handle is handle
    return whole if is_first else None
