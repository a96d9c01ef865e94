"""Every variable that training reads: the model's, the optimizers', and any other of the step."""

import dataclasses
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfmulti.aliases import Array, Optimizer, Variable
from tfmulti.compat import keras_models
from tfmulti.compat import saving as compat
from tfmulti.compat.state import mirrored, sharded, variables
from tfmulti.devices import mirroring


@dataclasses.dataclass(frozen=True, eq=False)
class _Bare:
    """A variable with one copy, of which the step shows only the handle."""

    handle: tf.Tensor
    dtype: tf.DType
    shape: tf.TensorShape

    def read_value(self) -> tf.Tensor:
        with tf.device(self.handle.device):
            return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)

    def assign(self, value: Array) -> None:
        with tf.device(self.handle.device):
            tensor = tf.convert_to_tensor(value, self.dtype)
            tf.raw_ops.AssignVariableOp(resource=self.handle, value=tensor)


Held: TypeAlias = "tf.Variable | _Bare"


def optimizers(model: keras.Model) -> list[Optimizer]:
    """Those that the model or a layer of it keeps, by themselves or in a list or dict."""
    found = mirroring.optimizers_of(model)
    for layer in keras_models.layers(model):
        for value in vars(layer).values():
            inner = value.values() if isinstance(value, dict) else value
            members = inner if isinstance(value, dict | list | tuple) else [value]
            found += [member for member in members if isinstance(member, variables.BaseOptimizer)]
    return list({id(optimizer): optimizer for optimizer in found}.values())


def trained(model: keras.Model) -> list[list[int] | None]:
    """For each optimizer, the numbers of the weights that it is built for, if that says it all."""
    numbers = {id(weight): number for number, weight in enumerate(model.weights)}
    built_for = [
        [id(variable) for variable in variables.trained_by(optimizer)] if optimizer.built else []
        for optimizer in optimizers(model)
    ]
    return [
        [numbers[key] for key in keys] if keys and numbers.keys() >= set(keys) else None
        for keys in built_for
    ]


def of(model: keras.Model, handles: Sequence[tf.Tensor] = ()) -> dict[str, Held]:
    """The variables, under names that are the same in each run. `handles` are the step's.

    The metrics and Keras's random streams are left to `Running`.
    """
    groups = {"weights": model.weights}
    groups |= {f"optimizer {n}": each.variables for n, each in enumerate(optimizers(model))}
    named = {
        f"{group}/{number}": variables.storage(variable)
        for group, members in groups.items()
        for number, variable in enumerate(members)
    }
    streams = filter(None, [*compat.seed_generators(model), compat.global_seeds(create=False)])
    running = [*model.metrics_variables, *(stream.state for stream in streams)]
    seen = {_key(variable) for variable in [*named.values(), *running]}
    counts: dict[str, int] = {}
    for variable in map(_behind, handles):
        if variable is not None and _key(variable) not in seen:
            seen.add(_key(variable))
            kind = f"{variable.dtype.name} {variable.shape}"
            counts[kind] = counts.get(kind, 0) + 1
            named[f"step/{kind} {counts[kind]}"] = variable
    return named


def value(held: "Held | tf.Tensor") -> Array:
    read = (held.read_value() if isinstance(held, _Bare) else held).numpy()
    return np.asarray(read, object if held.dtype == tf.string else None)


def changeable(named: Mapping[str, Held]) -> dict[str, tf.Tensor]:
    """The values of those that a forward pass may write. TensorFlow copies one only if it does."""
    return {
        name: variable.read_value()
        for name, variable in named.items()
        if not name.startswith("optimizer")
        and not getattr(variable, "trainable", False)
        and not isinstance(variable, sharded.ShardedVariable)
    }


def checksum(values: Iterable[Array], start: int = 0) -> int:
    for array in values:
        flat = array.reshape(-1)
        content = repr(flat.tolist()).encode() if flat.dtype == object else flat.view(np.uint8).data
        start = zlib.crc32(content, start)
    return start


def _behind(handle: tf.Tensor) -> "Held | None":
    for variable in (sharded.owner(handle), mirrored.container(handle)):
        if variable is not None:
            return variable
    spec = compat.variable_spec(handle)
    return None if spec is None else _Bare(handle, spec.dtype, spec.shape)


def _key(variable: "Variable | _Bare") -> int:
    stored = variables.storage(variable)
    is_plain = isinstance(stored, _Bare) or variables.strategy_of(stored) is None
    return id(stored.handle if is_plain else stored)
