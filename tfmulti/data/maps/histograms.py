"""Find the histograms that Keras spells out bin by bin, and count them with one op.

`Equalization` takes 3,600 ops for each channel, and `RandAugment` and `AugMix` hold it many times.
Every GPU would get a copy of them all, and would launch them in every step.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf


class Histogram(NamedTuple):
    """How often each number below `bins` occurs in `values`."""

    values: tf.Tensor
    bins: int

    def counted(self, values: tf.Tensor) -> tf.Tensor:
        """Its ops, for a copy of `values`. GPUs would compute with int32 on the host."""
        places = tf.cast(values, tf.int64)
        places = (places + 1) * tf.cast(places < self.bins, tf.int64) - 1  # -1 is in no bin
        return tf.math.unsorted_segment_sum(tf.cast(places >= 0, tf.int32), places, self.bins)


def ending_in(op: tf.Operation) -> Histogram | None:
    """The histogram, if `op` adds up `sum(values == i) * (range(bins) == i)` for every `i`."""
    total = op.outputs[0] if op.type == "AddV2" else None
    if total is None or total.dtype != tf.int32 or total.shape.rank != 1 or not total.shape[0]:
        return None
    bins, values = total.shape[0], None
    for number in reversed(range(bins)):
        total, term = _inputs(total, "AddV2")
        count, mask = _inputs(term, "Mul")
        matches, _ = _inputs(count, "Sum")
        given, compared = _inputs(matches, "Equal")
        if count is None or given is None or given.dtype != tf.int32 or count.shape.rank != 0:
            return None
        is_bin = _equals(compared, number) and _equals(mask, np.arange(bins) == number)
        if not is_bin or (values is not None and given is not values):
            return None
        values = given
    return Histogram(values, bins) if _equals(total, np.zeros(bins)) else None


def _inputs(tensor: tf.Tensor | None, op_type: str) -> list[tf.Tensor | None]:
    """The two inputs of the op that made `tensor`, or Nones if that is of another type."""
    op = None if tensor is None else _uncast(tensor).op
    return list(map(_uncast, op.inputs)) if op is not None and op.type == op_type else [None, None]


def _uncast(tensor: tf.Tensor) -> tf.Tensor:
    """What was cast to int32 with no loss."""
    op = tensor.op
    is_exact = op.type == "Cast" and op.inputs[0].dtype in (tf.bool, tf.int32)
    return _uncast(op.inputs[0]) if is_exact and tensor.dtype == tf.int32 else tensor


def _equals(tensor: tf.Tensor, expected: "int | np.typing.NDArray[np.generic]") -> bool:
    found = tf.get_static_value(tensor)
    return found is not None and np.array_equal(found, expected)
