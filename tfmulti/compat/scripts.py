"""Where a script that was not written for tfmulti meets it, under `init` and `tfmulti launch`."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfmulti.compat.hooks import Around, find, wrap

_Context = find("tensorflow.python.eager.context:Context")
_get_state = find("keras.src.backend.common.global_state:get_global_attribute")
# Not `keras.Variable`, which in some releases is a subclass that Keras itself does not use.
_Variable = find("keras.src.backend.tensorflow:Variable")

_SETTERS = ("set_visible_devices", "set_memory_growth", "set_logical_device_configuration")
_THREADS = ("intra_op_parallelism_threads", "inter_op_parallelism_threads")
_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.experimental.MultiWorkerMirroredStrategy,
)


def around_variables(around: Around) -> None:
    """Route the making of the `tf.Variable` behind each Keras variable through `around`."""
    wrap(_Variable, "_initialize", around, ("value",))


def before_layers(call: Callable[[], None]) -> None:
    """Run `call` before any constructor of a layer or model does."""

    def new(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call()
        return original(*args, **kwargs)

    wrap(keras.layers.Layer, "__new__", new)


def has_dtype_policy() -> bool:
    """Whether this thread has one. Each starts with none, as it does after `clear_session`."""
    return _get_state("dtype_policy") is not None


def skip_device_settings(skips: Callable[[str], bool]) -> None:
    """Drop a call of one of `tf.config`'s setters whenever `skips(its name)`."""

    def guarded(name: str, setter: Callable[..., None]) -> Callable[..., None]:
        return lambda *args, **kwargs: None if skips(name) else setter(*args, **kwargs)

    def threads(name: str, setter: Callable[..., None]) -> Callable[..., None]:
        late = guarded(f"set_{name}", setter)
        return lambda context, n: (late if context._context_handle else setter)(context, n)

    for name in _SETTERS:
        setattr(_Context, name, guarded(name, getattr(_Context, name)))
    for name in _THREADS:
        usual = getattr(_Context, name)
        setattr(_Context, name, usual.setter(threads(name, usual.fset)))


def stand_in_for_strategies(make: Callable[[str, Any], tf.distribute.Strategy | None]) -> None:
    """Let the constructors of the mirrored strategies return `make(class name, devices)`.

    Where that is None they build their own. The classes stay, so earlier imports are covered.
    """

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls not in _STRATEGIES:
            return object.__new__(cls)
        devices = kwargs.get("devices", next(iter(args), None)) if cls is _STRATEGIES[0] else None
        name = "MirroredStrategy" if cls is _STRATEGIES[0] else "MultiWorkerMirroredStrategy"
        return make(name, devices) or object.__new__(cls)

    def construct(original: Callable[..., None], strategy: Any, *args: Any, **kwargs: Any) -> None:
        if "_extended" not in vars(strategy):
            original(strategy, *args, **kwargs)

    for each in _STRATEGIES:
        each.__new__ = new
        wrap(each, "__init__", construct)
