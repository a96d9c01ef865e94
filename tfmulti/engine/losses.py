"""A loss on a replica has its one-device scale: weighted by the shares, they sum to the batch's."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfmulti.compat import parts
from tfmulti.compat.strategy import no_strategy
from tfmulti.engine import replica as replicas
from tfmulti.engine import rowwise
from tfmulti.engine.replica import Replica


def call(
    original: Callable[..., Any],
    loss: keras.Loss,
    y_true: Any,
    y_pred: Any,
    sample_weight: Any = None,
) -> Any:
    """Compute a loss on this replica's rows if each row has its own value, else on all rows."""
    replica = replicas.current()
    if replica is None or rowwise.holds(replica, loss, loss.call, y_true, y_pred):
        return original(loss, y_true, y_pred, sample_weight)
    everything = rowwise.gathered(replica, "a loss over all rows", (y_true, y_pred, sample_weight))
    with replicas.acting_as(None):
        value = original(loss, *everything)
    if value.shape.rank == 0 or replica.run.whole:
        return value
    start = replica.share.offset * tf.cast(replica.share.real, tf.int32)
    return value[start : start + replica.share.size]


def reduce(
    original: Callable[..., Any],
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    """Reduce the rows' values over the whole batch's denominator."""
    replica = replicas.current()
    if replica is None or replica.run.whole or reduction in (None, "none") or not _rank(values):
        return original(values, sample_weight, mask, reduction, dtype)

    if reduction == "sum":
        return replica.from_sum(original(values, sample_weight, mask, "sum", dtype))
    if reduction == "mean_with_sample_weight" and (sample_weight is not None or mask is not None):
        total = original(values, sample_weight, mask, "sum", dtype)
        weights = parts.apply_mask(sample_weight, mask, total.dtype, "sum")
        weights = keras.ops.cast(weights, tf.float32)
        divisor = tf.reduce_sum(weights)
        if _rank(weights):  # Keras divides by a scalar weight once, not once for each row
            divisor = _over_batch(replica, divisor)
        return tf.math.divide_no_nan(replica.from_sum(total), tf.cast(divisor, total.dtype))
    mean = original(values, sample_weight, mask, reduction, dtype)
    if mask is None:
        return mean
    valid = tf.reduce_sum(tf.cast(mask, tf.float32))
    fraction = tf.math.divide_no_nan(valid, _over_batch(replica, valid))
    return replica.from_sum(mean * tf.cast(fraction, mean.dtype))


def unscaled(original: Callable[..., Any], value: Any) -> Any:
    """Leave out the factor of N that stands for a share in Keras and in TensorFlow."""
    return original(value) if replicas.computing() is None else value


def regularization(original: Callable[..., Any], regularization_loss: Any) -> Any:
    """`tf.nn.scale_regularization_loss`, as on one device."""
    if replicas.computing() is None:
        return original(regularization_loss)
    with no_strategy():
        return original(regularization_loss)


def average(
    original: Callable[..., Any],
    per_example_loss: Any,
    sample_weight: Any = None,
    global_batch_size: Any = None,
) -> Any:
    """`tf.nn.compute_average_loss`, as on one device."""
    if replicas.computing() is None:
        return original(per_example_loss, sample_weight, global_batch_size)
    with no_strategy():
        value = original(per_example_loss, sample_weight, global_batch_size)
    replica = replicas.current()  # None in a loss that has all the rows
    return replica.from_sum(value) if replica and global_batch_size is not None else value


def _rank(value: Any) -> int:
    return len(keras.ops.shape(value))


def _over_batch(replica: Replica, count: tf.Tensor) -> tf.Tensor:
    return replica.add("a loss's denominator", [replicas.scaled(count, replica.share.real)])[0]
