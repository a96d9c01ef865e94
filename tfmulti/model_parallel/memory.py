"""Estimate the memory that each layer call takes in training, without running the model."""

import contextlib
import math
from collections.abc import Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from tfmulti.aliases import Nest, NestFunction
from tfmulti.compat import stages as compat
from tfmulti.model_parallel.plan import Unit
from tfmulti.training import activations

_Shaped: TypeAlias = tf.Tensor | keras.KerasTensor | keras.Variable

_UNKNOWN_DIMENSION = 128
_ADAM_SLOTS = 2


def units(model: keras.Model, calls: Sequence[compat.LayerCall], batch_size: int) -> list[Unit]:
    """A unit for each of `calls`. A shared weight is counted once, at its first use."""
    copies = 1 + _slots_per_value(model)  # a gradient, and the optimizer's slots
    sizes = [sum(_bytes(y, batch_size) for y in call.outputs) for call in calls]
    # A model that only runs eagerly, or not on the guessed sizes, keeps the declared shapes.
    with contextlib.suppress(Exception):
        sizes = _traced_activations(model, batch_size)

    seen: set[int] = set()
    found = []
    for call, anchor, size in zip(calls, _anchors(calls), sizes, strict=True):
        weights = [w for w in getattr(call.operation, "weights", ()) if id(w) not in seen]
        seen.update(map(id, weights))
        unit = Unit(
            call.path,
            anchor,
            parameters=sum(math.prod(w.shape) for w in weights),
            weight_bytes=sum(_bytes(w) for w in weights),
            optimizer_bytes=copies * sum(_bytes(w) for w in weights if w.trainable),
            activation_bytes=size,
        )
        found.append(unit)
    return found


def _anchors(calls: Sequence[compat.LayerCall]) -> list[int]:
    """For each call, the first that it is tied to by shared weights, however indirectly."""
    anchors: list[int] = []
    first_use: dict[int, int] = {}
    for index, call in enumerate(calls):
        anchors.append(index)
        uses = (first_use.setdefault(id(w), index) for w in getattr(call.operation, "weights", ()))
        tied = {index, *(anchors[use] for use in uses)}
        if len(tied) > 1:
            anchors = [min(tied) if anchor in tied else anchor for anchor in anchors]
    return anchors


def _slots_per_value(model: keras.Model) -> int:
    optimizer = getattr(model, "optimizer", None)
    values = sum(math.prod(w.shape) for w in model.trainable_weights)
    if optimizer is None or not optimizer.built or not values:
        return _ADAM_SLOTS
    return round(sum(math.prod(v.shape) for v in optimizer.variables if v.ndim) / values)


def _shape(x: _Shaped, batch_size: int | None) -> list[int]:
    sizes = [batch_size if axis == 0 and n is None else n for axis, n in enumerate(x.shape)]
    return [_UNKNOWN_DIMENSION if n is None else n for n in sizes]


def _bytes(x: _Shaped | None, batch_size: int | None = None) -> int:
    return math.prod(_shape(x, batch_size)) * int(tf.as_dtype(x.dtype).size) if x is not None else 0


def _traced_activations(model: keras.Model, batch_size: int) -> list[int]:
    """A trace sees inside layers, and follows free dimensions through strides."""
    calls: list[tuple[slice, list[tf.Tensor]]] = []  # the places of its ops, and its outputs

    def note(
        operation: keras.Operation, call: NestFunction, args: compat.Args, kwargs: compat.Kwargs
    ) -> Nest:
        graph = tf.compat.v1.get_default_graph()
        before, outputs = graph.version, call(*args, **kwargs)
        calls.append((slice(before, graph.version), keras.tree.flatten(outputs)))
        return outputs

    def spec(x: keras.KerasTensor) -> tf.TensorSpec:
        return tf.TensorSpec(_shape(x, batch_size), x.dtype)

    specs = keras.tree.map_structure(spec, compat.graph_of(model).input)
    with compat.visiting(note):
        graph = activations.traced(model, specs, trains=True)
    ops, kept = graph.get_operations(), {id(tensor) for tensor in activations.kept(graph)}
    sizes = []
    for places, outputs in calls:
        inner = [tensor for op in ops[places] for tensor in op.outputs if id(tensor) in kept]
        sizes.append(max(activations.size(inner), sum(_bytes(y, batch_size) for y in outputs)))
    return sizes
