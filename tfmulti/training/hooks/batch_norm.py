"""Batch normalization on each device by itself, for `sync_batch_norm=False`.

Over the whole batch it needs no code: the partitioner all-reduces the layer's means.
"""

from collections.abc import Callable

import keras
import tensorflow as tf

from tfmulti.aliases import Original
from tfmulti.compat import keras_models
from tfmulti.partition.traced import SLICE_MEAN
from tfmulti.training import trace


def call(
    original: Original[tf.Tensor],
    layer: keras.layers.BatchNormalization,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    """Normalize each example by its device's statistics, and keep the batch's average of them."""
    tracer, axes = trace.current(), keras_models.reduction_axes(layer)
    is_local = tracer and not (tracer.group.settings.sync_batch_norm or layer.synchronized)
    if not (is_local and training and layer.trainable and 0 in axes) or getattr(
        layer, "renorm", False
    ):
        return original(layer, inputs, training=training, mask=mask)

    x = tf.cast(inputs, keras.backend.result_type(inputs.dtype, "float32"))
    valid = (
        None if mask is None else tf.broadcast_to(tf.cast(mask, x.dtype)[..., None], tf.shape(x))
    )

    def plain_mean(values: tf.Tensor) -> tf.Tensor:
        return _slice_mean(tf.reduce_mean(values, [axis for axis in axes if axis], keepdims=True))

    def local_mean(values: tf.Tensor) -> tf.Tensor:
        if valid is None:
            return plain_mean(values)
        return tf.math.divide_no_nan(plain_mean(values * valid), plain_mean(valid))

    mean = local_mean(x)
    variance = local_mean(tf.math.squared_difference(x, tf.stop_gradient(mean)))
    for moving, new in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(moving * layer.momentum + tf.reduce_mean(new, axes) * (1 - layer.momentum))

    def along_channels(weight: keras.Variable) -> tf.Tensor:
        return tf.reshape(
            tf.cast(weight, x.dtype), [1 if i in axes else -1 for i in range(x.shape.rank)]
        )

    scale = tf.math.rsqrt(variance + layer.epsilon)
    scale = scale * along_channels(layer.gamma) if layer.scale else scale
    shift = along_channels(layer.beta) - mean * scale if layer.center else -mean * scale
    return tf.cast(x * scale + shift, layer.compute_dtype)


@tf.custom_gradient
def _slice_mean(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Averaging within each slice is a symmetric linear map, and so its own gradient."""
    return tf.identity(values, SLICE_MEAN), _slice_mean
