"""Install the patches of `table.py`. Each is named as it is there, such as "Trainer.fit"."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType

import keras
import tensorflow as tf

from tfmulti.compat.patching import table
from tfmulti.compat.patching.hooks import Around, changed, find, wrap
from tfmulti.errors import Error

_NAMES = frozenset(name for patch in table.PATCHES for name in patch.names)
_hooked: set[str] = set()


def owner(label: str) -> type | ModuleType:
    """The class or module that the table calls `label`."""
    for path in table.OWNERS[label].split():
        with contextlib.suppress(Error):
            found: type | ModuleType = find(path)
            return found
    raise changed(table.OWNERS[label])


def install(hooks: Mapping[str, Around]) -> None:
    """Route each named function through its hook, for the life of the process."""
    for name, around in hooks.items():
        assert name not in _hooked, f"{name} has a hook already, which should do this job too"
        wrap(*_place(name), around, table.PARAMETERS.get(name, "").split())
        _hooked.add(name)


def replace(name: str, new: object) -> None:
    """For what a hook cannot stand around: a property, or a `__new__` that is `object`'s."""
    setattr(*_place(name), new)


def current(name: str) -> object:
    """What stands under this name now."""
    return getattr(*_place(name))


@contextlib.contextmanager
def replaced(name: str, new: object) -> Iterator[None]:
    """`replace`, until the block ends."""
    usual = current(name)
    replace(name, new)
    try:
        yield
    finally:
        replace(name, usual)


def property_of(name: str) -> property:
    """`current`, which must be a property."""
    if not isinstance(found := current(name), property):
        raise changed(name)
    return found


def report_replicas(change: Callable[[int], int]) -> None:
    """Pass every strategy's `num_replicas_in_sync` through `change`."""
    usual = property_of(name := "StrategyBase.num_replicas_in_sync")
    replace(name, property(lambda strategy: change(usual.__get__(strategy))))


def report_strategy(strategy_of: Callable[[keras.Model], tf.distribute.Strategy | None]) -> None:
    """Let `model.distribute_strategy` show a strategy that Keras's own code does not act on."""
    usual = property_of(name := "Trainer.distribute_strategy")
    replace(name, property(lambda model: strategy_of(model) or usual.__get__(model)))
    if hasattr(*_place(name := "base_trainer._uses_multi_replica_tf_distribute")):  # not in 3.10
        install({name: lambda original, model: not strategy_of(model) and original(model)})


def _place(name: str) -> tuple[type | ModuleType, str]:
    assert name in _NAMES, f"{name} is missing from the table of patches"
    label, _, attribute = name.rpartition(".")
    return owner(label), attribute
