"""The patches by which `init` and `tfmulti launch` take over a script that was not edited."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import tensorflow as tf

from tfmulti.compat.patching import patches

_SETTERS = ("set_visible_devices", "set_memory_growth", "set_logical_device_configuration")
_THREADS = ("intra_op_parallelism_threads", "inter_op_parallelism_threads")

Devices: TypeAlias = "Sequence[str | tf.config.LogicalDevice] | None"


class _Context(Protocol):
    _context_handle: object  # None until TensorFlow has started
    _initialized: bool


def before_devices_are_listed(call: Callable[[], None]) -> None:
    """Run `call` before CUDA reads its variables, and on later listings too."""

    def initialize(original: Callable[..., None], *args: object, **kwargs: object) -> None:
        call()
        original(*args, **kwargs)

    patches.install({"Context._initialize_physical_devices": initialize})


def before_first_op(call: Callable[[], None]) -> None:
    """Run `call` before TensorFlow starts its runtime."""

    def ensure_initialized(original: Callable[[_Context], None], context: _Context) -> None:
        if not context._initialized:
            call()
        original(context)

    patches.install({"Context.ensure_initialized": ensure_initialized})


def skip_device_settings(skips: Callable[[str], bool]) -> None:
    """Drop a call of one of `tf.config`'s setters whenever `skips(its name)`."""

    def guard(name: str) -> Callable[..., None]:
        return lambda setter, *args, **kwargs: None if skips(name) else setter(*args, **kwargs)

    def guarded(name: str, usual: property) -> property:
        def set_threads(context: _Context, count: int) -> None:
            if not (context._context_handle and skips(f"set_{name}")):
                usual.__set__(context, count)

        return usual.setter(set_threads)

    patches.install({f"Context.{name}": guard(name) for name in _SETTERS})
    for name in _THREADS:
        patches.replace(f"Context.{name}", guarded(name, patches.property_of(f"Context.{name}")))


def stand_in_for_strategies(
    before: Callable[[], None], make: Callable[[str, Devices], tf.distribute.Strategy | None]
) -> None:
    """Let the constructors of the mirrored strategies return `make(class name, devices)`.

    Where that is None they build their own, as a subclass does. `before` runs first in any case.
    The classes stay, so earlier imports are covered.
    """
    mirrored = tf.distribute.MirroredStrategy
    for_workers = (
        tf.distribute.MultiWorkerMirroredStrategy,
        tf.distribute.experimental.MultiWorkerMirroredStrategy,
    )

    def new(cls: type, *args: Devices, **kwargs: Devices) -> object:
        if issubclass(cls, (mirrored, *for_workers)):
            before()
        made = None
        if cls is mirrored:
            made = make("MirroredStrategy", kwargs.get("devices", next(iter(args), None)))
        elif cls in for_workers:
            made = make("MultiWorkerMirroredStrategy", None)
        return made or object.__new__(cls)

    patches.replace("StrategyBase.__new__", staticmethod(new))
