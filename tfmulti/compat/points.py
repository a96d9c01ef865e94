"""The places in Keras and TensorFlow where tfmulti steps in, and why."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfmulti.compat.hooks import Around, find, wrap, wrap_family
from tfmulti.compat.variables import Optimizer

_backend = find("keras.src.backend.tensorflow.trainer")
_base = find("keras.src.trainers.trainer")
_loss = find("keras.src.losses.loss")

# Keras 3.16 renamed both trainers.
Trainer = getattr(_backend, "TensorFlowTrainer", None) or find(f"{_backend.__name__}:Trainer")
_BaseTrainer = getattr(_base, "BaseTrainer", None) or find(f"{_base.__name__}:Trainer")
_Function = find("tensorflow.python.eager.polymorphic_function.polymorphic_function:Function")
_Layer = keras.layers.Layer

# name: (owner, attribute, parameters that the hook relies on)
_POINTS = {
    # A model made in a scope belongs to it.
    "new_model": (Trainer, "__init__", ()),
    "compile": (_BaseTrainer, "compile", ("optimizer", "auto_scale_loss")),
    # These run in the scope's surroundings, wherever they are called.
    "fit": (Trainer, "fit", ("x", "shuffle", "class_weight")),
    "evaluate": (Trainer, "evaluate", ()),
    "predict": (Trainer, "predict", ()),
    "train_on_batch": (Trainer, "train_on_batch", ()),
    "test_on_batch": (Trainer, "test_on_batch", ()),
    "predict_on_batch": (Trainer, "predict_on_batch", ()),
    # Keras's loops stay, and get our step and our feed.
    "make_train_function": (Trainer, "make_train_function", ("force",)),
    "make_test_function": (Trainer, "make_test_function", ("force",)),
    "make_predict_function": (Trainer, "make_predict_function", ("force",)),
    "epoch_iterator": (_backend, "TFEpochIterator", ("distribute_strategy",)),
    # Keras must decide on XLA as it would for one card.
    "auto_jit": (_BaseTrainer, "_resolve_auto_jit_compile", ()),
    # A loss may need all rows, or the whole batch's denominator.
    "loss": (keras.losses.Loss, "__call__", ("y_true", "y_pred", "sample_weight")),
    "reduce_loss": (_loss, "reduce_weighted_values", ("sample_weight", "mask", "reduction")),
    # Keras and TensorFlow give each replica 1/N, whatever its rows.
    "scale_loss": (_loss, "scale_loss_for_distribution", ()),
    "unscale_loss": (_loss, "unscale_loss_for_distribution", ()),
    "average_loss": (tf.nn, "compute_average_loss", ("global_batch_size",)),
    "regularization_loss": (tf.nn, "scale_regularization_loss", ()),
    # Replicas share the layer objects, and would overwrite what a call leaves on them.
    "add_loss": (_Layer, "add_loss", ("loss",)),
    "own_losses": (_Layer, "_get_own_losses", ()),
    "clear_losses": (_Layer, "_clear_losses", ()),
    "set_attribute": (_Layer, "__setattr__", ()),
    # The two built-in layers whose output depends on the other rows.
    "moments": (keras.layers.BatchNormalization, "_moments", ("inputs", "mask")),
    "vectorize_text": (keras.layers.TextVectorization, "call", ("inputs",)),
    # The share goes in where the backward pass starts, and the sum comes out where it ends.
    "gradient": (tf.GradientTape, "gradient", ("target", "sources", "output_gradients")),
    # Every device repeats the update, and one kernel does the work of Keras's many ops.
    "adam": (keras.optimizers.Adam, "_backend_update_step", ("grads", "learning_rate")),
    # Every random stream starts in one of these.
    "next_seed": (keras.random.SeedGenerator, "next", ()),
    "op_seed": (find("tensorflow.python.framework.random_seed"), "get_seed", ("op_seed",)),
    # Replicas cannot meet inside a nested function.
    "call_function": (_Function, "__call__", ()),
}

# Methods that subclasses override.
_FAMILIES = {
    "apply": (Optimizer, "apply"),
    "update_metric": (keras.metrics.Metric, "update_state"),
    "read_metric": (keras.metrics.Metric, "result"),
    "reset_metric": (keras.metrics.Metric, "reset_state"),
}


def install(hooks: Mapping[str, Around]) -> None:
    """Route each named point through its hook, for the life of the process."""
    for name, around in hooks.items():
        if name in _FAMILIES:
            wrap_family(*_FAMILIES[name], around)
        else:
            owner, attribute, parameters = _POINTS[name]
            wrap(owner, attribute, around, parameters)


def report_strategy(strategy_of: Callable[[keras.Model], Any]) -> None:
    """Let `model.distribute_strategy` show a strategy that Keras's own code does not act on."""
    usual = Trainer.distribute_strategy.fget
    Trainer.distribute_strategy = property(lambda model: strategy_of(model) or usual(model))
    # Newer releases drop `jit_compile` when that strategy has several replicas.
    if hasattr(_base, name := "_uses_multi_replica_tf_distribute"):
        wrap(_base, name, lambda original, model: not strategy_of(model) and original(model))
