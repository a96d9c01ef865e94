"""What the step needs to know about Keras's layers, losses and metrics."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfmulti.compat.hooks import find

_compile = "keras.src.trainers.compile_utils"
# Metrics that only hand their arguments on to other metrics.
METRIC_LISTS = (find(f"{_compile}:CompileMetrics"), find(f"{_compile}:MetricsList"))

get_mask: Callable[[Any], Any] = find("keras.src.backend.common.masking:get_keras_mask")
set_mask: Callable[[Any, Any], None] = find("keras.src.backend.common.masking:set_keras_mask")
# The weights that a loss's denominator is the sum of.
apply_mask: Callable[..., Any] = find("keras.src.losses.loss:apply_mask")


def wrapped_function(part: Any) -> tuple[Any, dict[str, Any]]:
    """The function inside a loss or a metric and its options, or (None, {})."""
    function = getattr(part, "_fn" if isinstance(part, keras.metrics.Metric) else "fn", None)
    return function, getattr(part, "_fn_kwargs", {})


def reduction_axes(layer: keras.layers.BatchNormalization) -> list[int]:
    """The axes that a batch norm averages over."""
    return list(layer._reduction_axes)


def pads_to_longest(layer: keras.layers.TextVectorization) -> bool:
    """Whether the layer's output is as wide as the batch's longest text."""
    return bool(
        layer._output_mode == "int" and layer._output_sequence_length is None and not layer._ragged
    )


def layers(model: keras.Layer) -> list[keras.Layer]:
    """`model` and every layer in it, at any depth."""
    return list(model._flatten_layers())


def operations(model: keras.Layer) -> Iterator[Any]:
    """`layers`, and the bare `keras.ops` calls of Functional models."""
    for layer in layers(model):
        yield layer
        if isinstance(layer, keras.Function):
            yield from (op for op in layer.operations if not isinstance(op, keras.Layer))


def compiled_with(model: keras.Model) -> list[Any]:
    """The losses and metrics given to `compile`: names, functions and objects."""
    given = []
    if loss := model._compile_loss:
        given.append(loss._user_loss)
    if metrics := model._compile_metrics:
        given += [metrics._user_metrics, metrics._user_weighted_metrics]
    return [part for part in tf.nest.flatten(given) if part is not None]


def forget_strategy(model: keras.Model) -> None:
    """Keep Keras's own distribution code, which builds from averaged input, out of the way."""
    vars(model)["_distribute_strategy"] = None


# False if a layer has no XLA kernels, or if op determinism is on.
supports_xla: Callable[[Any], bool] = find("keras.src.trainers.trainer:model_supports_jit")


def own_strategy(model: keras.Model) -> tf.distribute.Strategy | None:
    """The strategy that Keras itself distributes `model` with."""
    return model._distribute_strategy
