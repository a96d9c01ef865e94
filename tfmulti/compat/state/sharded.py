"""A variable whose value lies in shards on several devices, and which acts as a plain one.

A partitioned step works on the shards. For any other code the whole value is first put together on
the host, and that copy counts until the next step takes it back.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfmulti.aliases import Array, Nest, NestFunction
from tfmulti.compat.graph import tracing
from tfmulti.compat.patching.hooks import find
from tfmulti.compat.state import mirrored
from tfmulti.compat.strategy import no_strategy, plain_init_scope
from tfmulti.errors import Error

_Plain = find("tensorflow.python.ops.resource_variable_ops:ResourceVariable")
_record = find("tensorflow.python.eager.record")
_is_saving = find("tensorflow.python.saved_model.save_context:in_save_context")
_Lazy = find("tensorflow.python.checkpoint.tensor_callable:Callable")
_copy_handle_data = find("tensorflow.python.ops.handle_data_util:copy_handle_data")

_HOST = "/device:CPU:0"


class Store(Protocol):
    """Where the shards are."""

    parts: list[tf.Variable]  # this worker's

    @property
    def is_local(self) -> bool:
        """Whether this worker has all of them."""

    def read(self) -> tf.Tensor: ...

    def write(self, whole: tf.Tensor) -> None: ...


class ShardedVariable(_Plain):  # type: ignore[misc,valid-type]
    """Its own handle holds the whole value on the host, or else nothing."""

    shards: Any
    distribute_strategy: tf.distribute.Strategy
    _steps: int
    _held: tuple[int, tf.Tensor] | None  # after how many steps a handle got the whole value
    _for_xla: tf.Variable | None

    @classmethod
    def take_over(
        cls, whole: tf.Variable, shards: Store, strategy: tf.distribute.Strategy
    ) -> "ShardedVariable":
        """Turn a new variable on the host into one of these. `shards` has its value."""
        whole.__class__ = cls
        whole.shards, whole.distribute_strategy = shards, strategy
        whole._steps, whole._held, whole._for_xla = 0, None, None
        whole.stand_in._tfmulti_sharded = weakref.ref(whole)
        _empty(whole.stand_in, whole.dtype)
        return whole  # type: ignore[no-any-return]

    @property
    def stand_in(self) -> tf.Tensor:
        """The handle that a step's trace captures, and the partitioner replaces."""
        return vars(self)["_handle"]

    @property
    def handle(self) -> tf.Tensor:
        if mirrored.is_tracing_step():
            return self.stand_in
        context = tf.distribute.get_replica_context()
        if context is not None and context.strategy is self.distribute_strategy:
            raise Error(
                f"strategy.run needs a whole copy of {self.name} on each device, and the scope's "
                "`shard` has divided it. Put @tfmulti.step on the function, or leave out `shard`."
            )
        if tf.executing_eagerly() or _is_saving():
            return self._on_host()
        return self._captured_at_each_call()

    _handle = handle

    @property
    def device(self) -> str:
        return str(self.shards.parts[0].device)

    @property
    def is_whole(self) -> bool:
        """Whether a whole copy has been handed out since the last step, and may have changed."""
        return self._held is not None and self._held[0] == self._steps

    def whole(self) -> tf.Tensor:
        """The value, on the host. Nothing is kept."""
        with plain_init_scope(), _record.stop_recording(), tf.device(_HOST):
            if self._held is None or not self.is_whole:
                return self.shards.read()
            value = tf.raw_ops.ReadVariableOp(resource=self._held[1], dtype=self.dtype)
            return tf.identity(value)

    def release(self) -> None:
        """Drop the whole copy, also one that another thread is making now. The shards count."""
        self._steps += 1
        if self._held is not None:
            _empty(self._held[1], self.dtype)
            self._held = None

    def numpy(self) -> Array:
        value: Array = self.whole().numpy() if tf.executing_eagerly() else super().numpy()
        return value

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def assign(
        self,
        value: "tf.types.experimental.TensorLike",
        use_locking: bool | None = None,
        name: str | None = None,
        read_value: bool = True,
    ) -> tf.Variable | tf.Operation | None:
        if self.is_whole or not tf.executing_eagerly():
            return super().assign(value, use_locking, name, read_value)
        with _record.stop_recording(), tf.device(_HOST):
            value = tf.convert_to_tensor(value, self.dtype)
        if value.shape != self.shape:
            raise ValueError(
                f"Cannot assign a value of shape {value.shape} to the variable {self.name}, whose "
                f"shape is {self.shape}."
            )
        if self.shards.is_local:
            self.shards.write(value)
        else:  # the workers may have been given different values
            self._hold(self.stand_in, lambda: value)
        return self if read_value else None

    def _serialize_to_tensors(self) -> Nest:
        """For `tf.train.Checkpoint`, which would leave a whole copy for the next step to cut."""
        if not tf.executing_eagerly():
            return super()._serialize_to_tensors()
        return {"VARIABLE_VALUE": _Lazy(self.whole, self.dtype, self.stand_in.device)}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, tf.Tensor]) -> object:
        """TensorFlow would put the whole value on the first GPU."""
        if not tf.executing_eagerly():
            return super()._restore_from_tensors(restored_tensors)
        return self.assign(restored_tensors["VARIABLE_VALUE"])

    def _lazy_read(self, op: tf.Operation | None) -> tf.Variable:
        return self if tf.executing_eagerly() else super()._lazy_read(op)

    def _distributed_container(self) -> "ShardedVariable":
        """Keras's optimizers would look for this on the handle."""
        return self

    def _captured_at_each_call(self) -> tf.Tensor:
        """For the user's own `tf.function`, which may be called again after further steps."""
        graph = tf.compat.v1.get_default_graph()
        while graph.is_control_flow_graph:
            graph = graph.outer_graph
        needs_gpu = tracing.is_compiling() and "GPU" in self.device
        handle = graph.capture_call_time_value(
            self._on_gpu if needs_gpu else self._on_host,
            tf.TensorSpec([], tf.resource),
            key=("tfmulti", id(self)),
            default_value=self.stand_in,
        )
        _copy_handle_data(self.stand_in, handle)
        return handle

    def _on_host(self) -> tf.Tensor:
        return self._hold(self.stand_in, self.whole)

    def _on_gpu(self) -> tf.Tensor:
        """XLA takes only variables that lie on the GPU where it runs."""
        if _record.could_possibly_record():
            raise Error(
                "A GradientTape cannot follow sharded weights into a function with "
                "jit_compile=True. Put @tfmulti.step(jit_compile=True) on the whole step."
            )
        if self._for_xla is None:
            with plain_init_scope(), tf.device(self.device):
                self._for_xla = tf.Variable(self.whole(), trainable=False)
        return self._hold(self._for_xla.handle, self.whole)

    def _hold(self, handle: tf.Tensor, value: Callable[[], tf.Tensor]) -> tf.Tensor:
        before, steps = self._held, self._steps
        if before is None or before[0] != steps or before[1] is not handle:
            with plain_init_scope(), _record.stop_recording():
                tf.raw_ops.AssignVariableOp(resource=handle, value=value())
            self._held = (steps, handle)
            if before is not None and before[1] is not handle:
                _empty(before[1], self.dtype)
        return handle


def _empty(handle: tf.Tensor, dtype: tf.DType) -> None:
    with plain_init_scope(), tf.device(handle.device):
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.zeros([0], dtype))


def owner(handle: tf.Tensor) -> ShardedVariable | None:
    """The sharded variable that a captured handle stands for, if any."""
    return getattr(handle, "_tfmulti_sharded", lambda: None)()


def intercept(strategy: tf.distribute.Strategy, create: Callable[..., tf.Variable]) -> None:
    """Send the strategy's new variables to `create(usual, **options)`, if none did before."""
    extended = strategy.extended
    if "_tfmulti_unsharded" in vars(extended):
        return
    usual = extended._tfmulti_unsharded = extended._create_variable

    def creator(next_creator: Callable[..., tf.Variable], **options: object) -> tf.Variable:
        return create(lambda **changed: usual(next_creator, **changed), **options)

    extended._create_variable = creator
    extended._update = functools.partial(_update, extended)


def _update(
    extended: tf.distribute.StrategyExtended,
    variable: tf.Variable,
    function: NestFunction,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    group: bool,
) -> Nest:
    """`strategy.extended.update` runs a function for each copy, and a sharded variable has one.

    Keras swaps weights with their averages that way, and a second run would swap them back.
    """
    if not any(isinstance(given, ShardedVariable) for given in (variable, *args)):
        return type(extended)._update(extended, variable, function, args, kwargs, group)
    first, *others = getattr(variable, "values", [variable])
    with no_strategy():
        result = function(first, *args, **kwargs)
        for copy in others:
            copy.assign(first)
    return result if group else (result,)
