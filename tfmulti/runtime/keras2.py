"""Refuse to run a Keras 2 model where a scope or `init` has promised one device's result."""

import functools
from types import ModuleType
from typing import Any

import tensorflow as tf
import wrapt

from tfmulti.aliases import Original, T
from tfmulti.compat.patching import patches, table
from tfmulti.compat.state import variables
from tfmulti.devices import group as groups
from tfmulti.errors import Error
from tfmulti.training import trace


@functools.cache
def watch() -> None:
    """Guard the loops and optimizers of `tf_keras`, now or as soon as the program imports it."""
    wrapt.register_post_import_hook(_install, "tf_keras")


def _install(_: ModuleType) -> None:
    patches.install(dict.fromkeys(table.KERAS_2.names, _loop))
    for owner in ("tf_keras.Optimizer", "tf_keras.legacy.Optimizer"):
        patches.install({f"{owner}.apply_gradients": _apply})


def _apply(original: Original[T], optimizer: Any, *args: object, **kwargs: object) -> T:
    if trace.running() and groups.of_strategy(variables.noted_strategy(optimizer)):
        trace.refuse(
            Error(
                f"The step uses {type(optimizer).__name__} of Keras 2 (tf_keras), which would "
                "update each weight once for each device. Make the optimizer and the model with "
                "`import keras`, and leave TF_USE_LEGACY_KERAS unset."
            )
        )
    return original(optimizer, *args, **kwargs)


def _loop(original: Original[T], model: Any, *args: object, **kwargs: object) -> T:
    strategy = model.distribute_strategy
    group = groups.of_strategy(strategy)
    # After `init`, a model with no strategy would train on one of the devices that are held for it.
    trains = original.__name__ in ("fit", "train_on_batch")
    if trains and groups.is_default_current() and strategy is tf.distribute.get_strategy():
        group = groups.default()
    if group and group.replicas > 1:
        raise Error(
            f"{model.name} is a Keras 2 model (tf_keras), and tfmulti can {original.__name__} only "
            f"Keras 3 models on {group.replicas} devices. Build it with `import keras`, and leave "
            "TF_USE_LEGACY_KERAS unset. To stay with Keras 2, run the script with `python` and "
            "without tfmulti.scope() or tfmulti.init(), and use tf.distribute.MirroredStrategy, "
            "whose result is not one device's."
        )
    return original(model, *args, **kwargs)
