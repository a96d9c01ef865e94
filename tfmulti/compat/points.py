"""The places in Keras and TensorFlow where tfmulti steps in, and why."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfmulti.compat.hooks import Around, find, wrap
from tfmulti.compat.variables import Optimizer

_backend = find("keras.src.backend.tensorflow.trainer")
_base = find("keras.src.trainers.trainer")
_loss = find("keras.src.losses.loss")

# Keras 3.16 renamed both trainers.
Trainer = getattr(_backend, "TensorFlowTrainer", None) or find(f"{_backend.__name__}:Trainer")
_BaseTrainer = getattr(_base, "BaseTrainer", None) or find(f"{_base.__name__}:Trainer")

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
    # Inside the block these would give each device 1/N, though eager code has the whole batch.
    "scale_loss": (_loss, "scale_loss_for_distribution", ()),
    "unscale_loss": (_loss, "unscale_loss_for_distribution", ()),
    "average_loss": (tf.nn, "compute_average_loss", ()),
    "regularization_loss": (tf.nn, "scale_regularization_loss", ()),
    # An optimizer would update each copy through the strategy, and its slots need copies too.
    "apply": (Optimizer, "apply", ("grads", "trainable_variables")),
    "apply_scaled": (keras.optimizers.LossScaleOptimizer, "apply", ("grads",)),
    "add_slot": (
        keras.optimizers.Optimizer,
        "add_variable_from_reference",
        ("reference_variable",),
    ),
    # Every device repeats the update, and one kernel does the work of Keras's many ops.
    "adam": (keras.optimizers.Adam, "_backend_update_step", ("grads", "learning_rate")),
    # Keras calls this for an outermost layer, which a step may use without owning it.
    "begin_call": (keras.layers.Layer, "_clear_losses", ()),
    # A value for a sharded variable stays on the host until it is cut.
    "assign": (find("keras.src.backend.common.variables:Variable"), "assign", ("value",)),
    # For sync_batch_norm=False.
    "batch_norm": (keras.layers.BatchNormalization, "call", ("inputs", "training", "mask")),
    # `clear_session` calls this, which would drop the open scope.
    "reset_graph": (tf.compat.v1, "reset_default_graph", ()),
}


def install(hooks: Mapping[str, Around]) -> None:
    """Route each named point through its hook, for the life of the process."""
    for name, around in hooks.items():
        owner, attribute, parameters = _POINTS[name]
        wrap(owner, attribute, around, parameters)


def report_replicas(replace: Callable[[int], int]) -> None:
    """Pass every strategy's `num_replicas_in_sync` through `replace`."""
    base = find("tensorflow.python.distribute.distribute_lib:StrategyBase")
    usual = base.num_replicas_in_sync.fget
    base.num_replicas_in_sync = property(lambda strategy: replace(usual(strategy)))


def report_strategy(strategy_of: Callable[[keras.Model], Any]) -> None:
    """Let `model.distribute_strategy` show a strategy that Keras's own code does not act on."""
    usual = Trainer.distribute_strategy.fget
    Trainer.distribute_strategy = property(lambda model: strategy_of(model) or usual(model))
    # Newer releases drop `jit_compile` when that strategy has several replicas.
    if hasattr(_base, name := "_uses_multi_replica_tf_distribute"):
        wrap(_base, name, lambda original, model: not strategy_of(model) and original(model))
