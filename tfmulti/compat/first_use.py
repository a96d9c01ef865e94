"""The moments at which a script starts to use TensorFlow's devices.

This is imported in the middle of the script's own imports, so it imports nothing of tfmulti's.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager.context import Context


def before_devices_are_listed(call: Callable[[], None]) -> None:
    """Run `call` before CUDA reads its variables, and on later listings too."""
    _precede(Context, "_initialize_physical_devices", call)


def before_devices_are_used(call: Callable[[], None]) -> None:
    """Run `call` before each layer, variable or op that could be the script's first."""
    usual = Context.ensure_initialized

    def ensure_initialized(context: Any) -> None:
        if not context._initialized:
            call()
        usual(context)

    Context.ensure_initialized = ensure_initialized
    _precede(keras.layers.Layer, "__new__", call)
    _precede(keras.src.backend.common.variables.Variable, "__init__", call)


def before_strategies(call: Callable[[], None]) -> None:
    """Run `call` before the constructor of a mirrored strategy, which `call` may replace."""

    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        call()
        return object.__new__(cls) if cls.__new__ is new else cls.__new__(cls, *args, **kwargs)

    tf.distribute.MirroredStrategy.__new__ = new
    tf.distribute.MultiWorkerMirroredStrategy.__new__ = new
    tf.distribute.experimental.MultiWorkerMirroredStrategy.__new__ = new


def _precede(owner: type, name: str, call: Callable[[], None]) -> None:
    usual = getattr(owner, name)

    @functools.wraps(usual)
    def preceded(*args: Any, **kwargs: Any) -> Any:
        call()
        return usual(*args, **kwargs)

    vars(preceded)["autograph_info__"] = None  # AutoGraph then calls it as it is
    setattr(owner, name, preceded)
