"""`tfmulti.init()`: a scope for the rest of the process.

No `tf.distribute` scope stays open, since it would hold for one thread only, clash with the
script's own strategies, and change what its plain TensorFlow code does. Hooks give each new Keras
variable its copies instead.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from tfmulti.aliases import Original
from tfmulti.compat.patching import patches, scripts
from tfmulti.compat.state import lazy_sync
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.log import logger
from tfmulti.runtime import loops, strategy
from tfmulti.runtime.scope import DeviceChoice, DTypeChoice, open_group
from tfmulti.training import out_of_memory, trace

_Device: TypeAlias = "str | tf.config.LogicalDevice"


def init(
    devices: DeviceChoice | None = None,
    *,
    num_gpus: int | None = None,
    virtual_devices: int | None = None,
    wait: bool | float | None = None,
    dtype: DTypeChoice | None = None,
    sync_batch_norm: bool | None = None,
    xla: bool | str | None = None,
    all_reduce: str | None = None,
    shard: str | None = None,
    peer_timeout: float | None = None,
    worker_data: str | None = None,
    xla_collectives: bool | str | None = None,
    offload: bool | str | None = None,
) -> tf.distribute.Strategy:
    """Train every Keras model that this process builds from now on on several devices.

    It takes the arguments of `scope`, and returns the strategy that `scope` would yield. Call it
    at the top of a script or notebook. A later call changes the settings for later models.

    Args:
        devices: Which GPUs: "0,2", "1-3", [0, 2], UUIDs, "all" or "cpu". Default: all free ones.
        num_gpus: How many of the least loaded free GPUs. 0 is the CPU and -1 is all.
        virtual_devices: Divide the one chosen GPU, or the CPU, into this many logical devices.
        wait: Wait for free GPUs: True, or a number of seconds. Default: False.
        dtype: "fp16" or "bf16" for mixed precision.
        sync_batch_norm: Normalize over the whole batch. Default: True.
        xla: True, False or "auto", which compiles wherever Keras would on one GPU.
        all_reduce: "auto", "nccl", "ring" or "one_device".
        shard: To save GPU memory, divide the optimizer's state among the devices ("optimizer"),
            or the weights as well ("weights"). Default: "none".
        peer_timeout: Seconds to wait for another worker. Default: 300.
        worker_data: Whether several workers' inputs are one source ("same") or each worker's
            "own" part. Default: "auto", which refuses what it cannot prove to be either.
        xla_collectives: Whether collectives may run inside XLA: "auto", which first checks their
            values on the GPUs, True or False.
        offload: Whether a dataset's last maps move to the devices: "auto", which moves them on two
            or more GPUs, True or False.

    Raises:
        tfmulti.Error: A setting is wrong, or this machine cannot meet it.

    Example:
        >>> import keras, numpy as np, tfmulti
        >>> x, y = np.ones((8, 4)), np.ones((8, 1))
        >>> strategy = tfmulti.init()
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> history = model.fit(x, y, batch_size=8, verbose=0)
    """
    group = open_group(**locals())
    _install_hooks()
    set_default(group)
    return strategy.for_user(group)


def set_default(group: Group | None) -> None:
    """Give `group` the models that are made in no block, and undo the last default's dtype."""
    earlier = groups.default()
    if earlier and earlier.settings.dtype == keras.config.dtype_policy().name:
        keras.config.set_dtype_policy(keras.config.floatx())
    if group and group.settings.dtype:
        keras.config.set_dtype_policy(group.settings.dtype)
    if earlier and not (group and group.strategy is earlier.strategy):
        lazy_sync.forbid(earlier.strategy)
    if group and group.replicas > 1 and group.settings.shard == "none":
        lazy_sync.allow(group.strategy)
    groups.set_default(group)


@functools.cache
def _install_hooks() -> None:
    patches.install(
        {
            "Variable._initialize": _new_variable,
            "PolymorphicFunction._call": loops.call_function,
            "ConcreteFunction._call_flat": loops.call_trace,
        }
    )
    scripts.before("Layer.__new__", _keep_dtype)
    scripts.skip_device_settings(_skips)
    scripts.stand_in_for_strategies(_stand_in)
    patches.install({"tf.compat.v1.reset_default_graph": _reset_graph})


def _new_variable(original: Original[None], variable: keras.Variable, value: object) -> None:
    group = groups.current() if groups.is_default_current() else None
    is_metric = variable.synchronization == "on_read"  # which has one copy
    is_placed = group and (group.pinned or (group.replicas > 1 and not is_metric))
    if not group or not is_placed or trace.running() or tf.is_symbolic_tensor(value):
        original(variable, value)
        return
    explained = out_of_memory.explained(group, "while a model was built")
    with explained, tf.init_scope(), tf.device(None), groups.entered(group):
        original(variable, value)


def _keep_dtype() -> None:
    group = groups.default()
    if group and group.settings.dtype and not scripts.has_dtype_policy():
        keras.config.set_dtype_policy(group.settings.dtype)


def _reset_graph(original: Callable[[], None]) -> None:
    original()
    _keep_dtype()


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
        from tfmulti.runtime import hooks

        group = strategy.narrowed(group, named)
        hooks.install(group)
    _say_stand_in(name, group.replicas)
    return strategy.for_user(group)


def _named(group: Group, devices: Sequence[_Device]) -> tuple[str, ...]:
    """The devices that a script lists, or as many of the group's if any of them is missing."""
    specs = [tf.DeviceSpec.from_string(getattr(each, "name", each)) for each in devices]
    names = tuple(f"/device:{spec.device_type}:{spec.device_index or 0}" for spec in specs)
    kind = "GPU" if group.has_gpus else "CPU"
    exist = {device.name for device in tf.config.list_logical_devices(kind)}
    usable = set(group.devices) if group.prefetch else exist  # other GPUs are not claimed
    return names if set(names) <= usable else group.devices[: len(names)]


@functools.cache
def _say_stand_in(name: str, replicas: int) -> None:
    logger.info(
        "The script's %s is tfmulti's, on %d device%s: fit, evaluate and predict give a Keras 3 "
        "model one device's result.",
        name,
        replicas,
        "s" * (replicas > 1),
    )
