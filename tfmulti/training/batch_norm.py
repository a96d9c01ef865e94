"""Batch normalization over the whole batch, or per device with one set of moving statistics."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfmulti.compat import parts, variables
from tfmulti.engine import replica as replicas
from tfmulti.engine.replica import Replica


def moments(
    original: Callable[..., Any], layer: keras.layers.BatchNormalization, inputs: Any, mask: Any
) -> tuple[Any, Any]:
    """The whole batch's mean and variance, from one reduction."""
    replica = replicas.current()
    if replica is None:
        return original(layer, inputs, mask)  # type: ignore[no-any-return]
    if mask is None:  # not through the layer, whose own synchronization weighs replicas alike
        mean, variance = keras.ops.moments(inputs, parts.reduction_axes(layer))
    else:
        mean, variance = original(layer, inputs, mask)
    if replica.run.whole:
        return mean, variance
    # A trial always synchronizes, so that it judges the rest of the model.
    if not (replica.group.settings.sync_batch_norm or layer.synchronized or replica.run.trial):
        replica.drifting[id(layer)] = layer
        return mean, variance

    if mask is None:
        count = tf.ones_like(mean) * tf.cast(tf.size(inputs) // tf.size(mean), mean.dtype)
    else:
        valid = tf.broadcast_to(tf.cast(mask, mean.dtype)[..., None], tf.shape(inputs))
        count = tf.reshape(tf.reduce_sum(valid, parts.reduction_axes(layer)), tf.shape(mean))
    own = replicas.scaled(tf.stack([count, mean, variance]), replica.share.real)
    # Each replica fills its own row of a table, so the sum is the table. Centred squares keep
    # their digits where E[x²] - E[x]² loses them all, as at a mean of 3,000 in float32.
    around = [[replica.index, replica.count - replica.index - 1]] + [[0, 0]] * own.shape.rank
    [table] = replica.add("batch norm", [tf.pad(own[None], around)])
    counts, means, variances = tf.unstack(table, 3, axis=1)
    weights = tf.stop_gradient(tf.math.divide_no_nan(counts, tf.reduce_sum(counts, 0)))
    mean = tf.reduce_sum(weights * means, 0)
    return mean, tf.reduce_sum(weights * (variances + tf.square(means - mean)), 0)


def reconcile(replica: Replica) -> None:
    """Average the moving statistics that each replica updated from its own rows."""
    moving = [v for layer in replica.drifting.values() for v in layer.non_trainable_weights]
    copies = [variables.copies(variable)[replica.local] for variable in moving]
    shares = [replicas.scaled(copy.read_value(), replica.share.weight) for copy in copies]
    for copy, mean in zip(copies, replica.add("moving statistics", shares), strict=True):
        copy.assign(mean)
