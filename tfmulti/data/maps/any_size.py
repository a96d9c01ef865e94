"""Rewrite a program that was traced for one batch size, so that it takes any."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfmulti.compat import datasets
from tfmulti.data.maps.programs import Program, Replay
from tfmulti.partition.rules import random

# The input that spells out the shape of an op's result.
_SHAPE_INPUT = {
    **dict.fromkeys(random.SHAPED, 0),
    "Fill": 0,
    "BroadcastTo": 1,
    "Reshape": 1,
    "Slice": 2,
}


class _AnySize(Replay):
    """Puts the slice's size wherever a traced batch size leads a shape or a repeated constant."""

    def __init__(self, traced: int, actual: tf.Tensor) -> None:
        self._traced, self._actual = traced, actual

    def shape(self, old: tf.Tensor) -> tf.TensorShape:
        if old.shape.rank and old.shape[0] == self._traced:
            return tf.TensorShape([None, *old.shape[1:]])
        return old.shape

    def _resized(self, shape: Sequence[int | tf.Tensor], dtype: tf.DType) -> tf.Tensor:
        return tf.stack([tf.cast(self._actual, dtype), *shape[1:]])

    def emit(self, op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        at = _SHAPE_INPUT.get(op.type)
        if op.type == "EnsureShape":
            return [tf.ensure_shape(inputs[0], self.shape(op.outputs[0]))]
        if at is not None:
            result = op.outputs[0].shape
            if result.rank and result[0] == self._traced and op.inputs[at].shape != [0]:
                inputs[at] = self._resized(tf.unstack(inputs[at]), inputs[at].dtype)
        elif op.type == "Const" and op.outputs[0].shape[:1] == [self._traced]:
            value = tf.get_static_value(op.outputs[0])
            if op.outputs[0].dtype.is_floating and np.all(value == value[:1]):
                return [tf.broadcast_to(value[:1], self._resized(value.shape, tf.int32))]
        return super().emit(op, inputs)


def for_any_size(program: Program) -> Program | None:
    """A program traced for one batch size, rewritten for any, or None if its shapes then clash.

    On a whole batch both compute the same, so the new one is right if it mixes no examples.
    """
    size = program.arguments[0].shape[0]
    if size is None:
        return program
    takes, gives = (
        datasets.batch_spec(datasets.example_spec(s)) for s in (program.takes, program.gives)
    )
    try:
        return program.retraced(
            lambda tensors: program.play(_AnySize(size, tf.shape(tensors[0])[0]), tensors),
            takes=takes,
            gives=gives,
        )
    except ValueError:
        return None
