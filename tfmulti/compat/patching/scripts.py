"""The patches by which `init` and `tfmulti launch` take over a script that was not edited."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

from tfmulti.compat.patching import patches, table
from tfmulti.compat.patching.hooks import find

if TYPE_CHECKING:
    import tensorflow as tf

_SETTERS = ("set_visible_devices", "set_memory_growth", "set_logical_device_configuration")
_THREADS = ("intra_op_parallelism_threads", "inter_op_parallelism_threads")

Devices: TypeAlias = "Sequence[str | tf.config.LogicalDevice] | None"


class _Context(Protocol):
    _context_handle: object  # None until TensorFlow has started
    _initialized: bool


def has_dtype_policy() -> bool:
    """Whether this thread has one. Each starts with none, as it does after `clear_session`."""
    return (
        find("keras.src.backend.common.global_state:get_global_attribute")("dtype_policy")
        is not None
    )


def before(name: str, call: Callable[[], None]) -> None:
    """Run `call` before each call of a function in the table."""

    def hook(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        call()
        return original(*args, **kwargs)

    patches.install({name: hook})


def before_devices_are_listed(call: Callable[[], None]) -> None:
    """Run `call` before CUDA reads its variables, and on later listings too."""
    before("Context._initialize_physical_devices", call)


def before_devices_are_used(call: Callable[[], None]) -> None:
    """Run `call` before each layer, variable, op or strategy that could be the script's first."""

    def ensure_initialized(original: Callable[[_Context], None], context: _Context) -> None:
        if not context._initialized:
            call()
        original(context)

    def new(cls: type, *args: object, **kwargs: object) -> object:
        call()  # which may replace this function
        usual: Callable[..., object] = cls.__new__
        return object.__new__(cls) if usual is new else usual(cls, *args, **kwargs)

    patches.install({"Context.ensure_initialized": ensure_initialized})
    before("Layer.__new__", call)
    before("BaseVariable.__init__", call)
    for label in table.STRATEGIES:
        patches.replace(f"{label}.__new__", new)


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
    make: "Callable[[str, Devices], tf.distribute.Strategy | None]",
) -> None:
    """Let the constructors of the mirrored strategies return `make(class name, devices)`.

    Where that is None they build their own. The classes stay, so earlier imports are covered.
    """
    classes = [patches.owner(label) for label in table.STRATEGIES]

    def new(cls: type, *args: Devices, **kwargs: Devices) -> object:
        made = None
        if cls is classes[0]:
            made = make("MirroredStrategy", kwargs.get("devices", next(iter(args), None)))
        elif cls in classes:
            made = make("MultiWorkerMirroredStrategy", None)
        return made or object.__new__(cls)

    def construct(
        original: Callable[..., None], strategy: object, *args: object, **kwargs: object
    ) -> None:
        if "_extended" not in vars(strategy):
            original(strategy, *args, **kwargs)

    for label in table.STRATEGIES:
        patches.replace(f"{label}.__new__", new)
        patches.install({f"{label}.__init__": construct})
