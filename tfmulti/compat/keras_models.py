"""What the step needs to know about Keras's layers and models."""

from collections.abc import Callable

import keras
import tensorflow as tf

from tfmulti.aliases import Tensor
from tfmulti.compat.patching.hooks import find

_global = find("keras.src.backend.common.global_state:get_global_attribute")
get_mask: Callable[[Tensor], tf.Tensor | None] = find(
    "keras.src.backend.common.masking:get_keras_mask"
)
set_mask: Callable[[Tensor, tf.Tensor | None], None] = find(
    "keras.src.backend.common.masking:set_keras_mask"
)


def has_dtype_policy() -> bool:
    """Whether this thread has one. Each starts with none, as it does after `clear_session`."""
    return _global("dtype_policy") is not None


def is_eager(model: keras.Model) -> bool:
    """Whether its steps run without a trace."""
    return bool(getattr(model, "run_eagerly", False) or tf.config.functions_run_eagerly())


def is_half(model: keras.Layer) -> bool:
    """Whether any of its layers computes in half precision."""
    return any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers(model))


def reduction_axes(layer: keras.layers.BatchNormalization) -> list[int]:
    """The axes that a batch norm averages over."""
    return list(layer._reduction_axes)


def layers(model: keras.Layer) -> list[keras.Layer]:
    """`model` and every layer in it, at any depth."""
    return list(model._flatten_layers())


def metric_variables(model: keras.Layer) -> list[keras.Variable]:
    """The variables of its layers' metrics. The user's own `metrics` property may not work yet."""
    return [v for layer in layers(model) for metric in layer._metrics for v in metric.variables]


def compiled_with(model: keras.Model) -> list[object]:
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
supports_xla: Callable[[keras.Model], bool] = find("keras.src.trainers.trainer:model_supports_jit")


def own_strategy(model: keras.Model) -> tf.distribute.Strategy | None:
    """The strategy that Keras itself distributes `model` with."""
    return model._distribute_strategy
