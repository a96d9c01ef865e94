"""Take over a script that was not edited: its device settings, strategies and training loops."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from tfmulti.aliases import Original, T
from tfmulti.compat.patching import patches, scripts
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.log import counted, logger
from tfmulti.runtime import deferred, hooks, loops, strategy

_Device: TypeAlias = "str | tf.config.LogicalDevice"


def install_for_launch() -> None:
    """Let the script's first op, variable, layer or strategy call `init`."""
    scripts.before_devices_are_listed(deferred.keep_given_gpus)
    scripts.before_first_op(deferred.start)
    hooks.for_variables()
    _for_constructors()


@functools.cache
def install_for_init() -> None:
    _for_constructors()
    scripts.skip_device_settings(_skips)
    patches.install(
        {
            "PolymorphicFunction._call": loops.call_function,
            "ConcreteFunction._call_flat": loops.call_trace,
        }
    )


@functools.cache
def _for_constructors() -> None:
    patches.install({"Layer.__new__": _new_layer})
    scripts.stand_in_for_strategies(deferred.start, _stand_in)


def _new_layer(original: Original[T], *args: object, **kwargs: object) -> T:
    deferred.start()
    groups.keep_default_dtype()
    return original(*args, **kwargs)


def _skips(setter: str) -> bool:
    """Whether to ignore one of the script's own device settings, which would undo tfmulti's."""
    if not (groups.default() and groups.current()):  # a scope sets them with no group current
        return False
    if setter != "set_memory_growth":  # which is on already
        say_ignored(setter)
    return True


@functools.cache
def say_ignored(setter: str) -> None:
    logger.info("The script's call of %s is ignored: tfmulti sets the devices up.", setter)


def _stand_in(name: str, devices: Sequence[_Device] | None) -> tf.distribute.Strategy | None:
    group = groups.default()
    if group is None:
        return None
    if devices and group.workers == 1 and (named := _named(group, devices)) != group.devices:
        group = strategy.narrowed(group, named)
        hooks.install(group)
    _say_stand_in(name, group.replicas)
    return strategy.for_user(group)


def _named(group: Group, devices: Sequence[_Device]) -> tuple[str, ...]:
    """The devices that a script lists, or as many of the group's if any of them is missing."""
    specs = [tf.DeviceSpec.from_string(getattr(device, "name", device)) for device in devices]
    names = tuple(f"/device:{spec.device_type}:{spec.device_index or 0}" for spec in specs)
    kind = "GPU" if group.has_gpus else "CPU"
    exist = {device.name for device in tf.config.list_logical_devices(kind)}
    usable = set(group.devices) if group.own_memory else exist  # other GPUs are not claimed
    return names if set(names) <= usable else group.devices[: len(names)]


@functools.cache
def _say_stand_in(name: str, replicas: int) -> None:
    logger.info(
        "The script's %s is tfmulti's, on %s: fit, evaluate and predict give a Keras 3 "
        "model one device's result.",
        name,
        counted(replicas, "device"),
    )
