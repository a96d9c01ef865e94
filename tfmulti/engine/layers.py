"""Keep apart what replicas leave on the layer objects that they share."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfmulti.compat import parts, tracing
from tfmulti.compat.hooks import is_library
from tfmulti.devices import mirroring
from tfmulti.engine import replica as replicas


def add_loss(original: Callable[..., Any], layer: keras.Layer, loss: Any) -> None:
    """Keep a layer's loss for this replica, on the whole batch's scale."""
    replica = replicas.current()
    values = tf.nest.flatten(loss)
    if replica is None or not all(map(tf.is_tensor, values)):
        original(layer, loss)
        return
    for value in values:
        value = tf.convert_to_tensor(value)
        value = value if value.dtype.is_floating else tf.cast(value, keras.config.floatx())
        # Keras sums a loss that has a value for each row.
        kind = f"the add_loss of {layer.name}"
        if replica.note(kind, tf.reduce_sum(value), summed=value.shape.rank != 0):
            value = replica.from_sum(value)
        replica.losses.setdefault(id(layer), []).append(value)


def own_losses(original: Callable[..., Any], layer: keras.Layer) -> Any:
    """What `add_loss` kept for this replica."""
    replica = replicas.current()
    return original(layer) if replica is None else list(replica.losses.get(id(layer), ()))


def begin_call(original: Callable[..., Any], layer: keras.Layer) -> None:
    """Keras clears the losses when an outermost layer is called, before it reads a weight."""
    replica = replicas.current()
    if replica is None:
        original(layer)
        return
    for inner in parts.layers(layer):
        replica.losses.pop(id(inner), None)
        replica.half |= inner.compute_dtype in ("float16", "bfloat16")
    if replica.local == 0 and replica.in_model:
        mirroring.adopt_layer(replica.group, layer)  # it may be one that the step only refers to


def set_attribute(original: Callable[..., Any], layer: keras.Layer, name: str, value: Any) -> None:
    """Note tensors that a call stores, to put them back after other replicas have had a turn."""
    original(layer, name, value)
    replica = replicas.current()
    if replica is None:
        return
    # An empty list or dict counts too: the call is about to fill it.
    if name in vars(layer) and all(isinstance(v, tf.Tensor) for v in tf.nest.flatten(value)):
        replica.attributes[id(layer), name] = (layer, vars(layer)[name])
    else:
        replica.attributes.pop((id(layer), name), None)


def vectorize_text(original: Callable[..., Any], layer: keras.Layer, inputs: Any) -> Any:
    """Pad to the longest text of the whole batch, not of this replica's rows."""
    tokens = original(layer, inputs)
    replica = replicas.current()
    if replica is None or tokens.shape.rank != 2 or not parts.pads_to_longest(layer):
        return tokens
    width = tf.shape(tokens)[1]
    own = tf.one_hot(replica.index, replica.count) * tf.cast(width, tf.float32)
    [widths] = replica.add("the longest text", [own])
    return tf.pad(tokens, [[0, 0], [0, tf.cast(tf.reduce_max(widths), tf.int32) - width]])


def call_function(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a `tf.function` of the user's in line, where replicas can meet."""
    replica = replicas.current()
    if replica is None or not replica.in_model or is_library(function.python_function):
        return original(function, *args, **kwargs)
    return tracing.body(function)(*args, **kwargs)
