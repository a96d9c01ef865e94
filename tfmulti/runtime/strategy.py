"""Build the strategy for a placement, or reuse the one that was built for it before."""

import dataclasses
import functools
import sys

import tensorflow as tf

from tfmulti.compat.strategy import default_with_scope, extend_scope, mirrored, no_strategy
from tfmulti.config.settings import Settings
from tfmulti.devices import group as groups
from tfmulti.devices.group import HOST, Group
from tfmulti.errors import RequestError
from tfmulti.hardware.clusters.cluster import Cluster
from tfmulti.runtime import workers
from tfmulti.runtime.placement import Placement

# By devices, all-reduce, dtype and shard. A strategy's own `scope()` applies the last two.
_built: dict[tuple[tuple[str, ...], str, str | None, str], tf.distribute.Strategy] = {}


def group_for(placement: Placement, settings: Settings, cluster: Cluster | None = None) -> Group:
    """The group of a scope that has these devices, on each worker of `cluster`."""
    how = all_reduce(settings, placement.gpus, across_workers=cluster is not None)
    # NCCL refuses two devices that are cuts of one GPU, and knows nothing of CPUs.
    how = "ring" if how == "nccl" and placement.shared else how
    group = Group(None, (), settings, placement.gpus, how, uuids=placement.plan.uuids)
    if cluster is None:
        return narrowed(group, placement.devices)
    key = (placement.devices, f"{how} across workers", settings.dtype, settings.shard)
    if key not in _built:
        with no_strategy():
            _built[key] = _extended(workers.start(cluster, placement.devices, how))
    workers.meet(cluster, placement, settings, how)
    group = dataclasses.replace(
        group,
        strategy=_built[key],
        devices=placement.devices,
        workers=len(cluster.addresses),
        worker=cluster.worker,
    )
    return groups.register(group)


def narrowed(group: Group, devices: tuple[str, ...]) -> Group:
    """`group` on these devices of this worker alone."""
    group = dataclasses.replace(group, workers=1, worker=0)
    if len(devices) == 1:
        # Inside any other strategy Keras turns its automatic XLA off.
        with no_strategy():
            default = tf.distribute.get_strategy()
        usual = "/device:GPU:0" if tf.config.get_visible_devices("GPU") else HOST
        alone = dataclasses.replace(group, prefetch=False, all_reduce="one_device")
        return dataclasses.replace(
            alone, strategy=default, devices=devices, pinned=devices[0] != usual
        )
    key = (devices, group.all_reduce, group.settings.dtype, group.settings.shard)
    if key not in _built:
        with no_strategy():
            _built[key] = _extended(mirrored(devices, group.all_reduce))
    changes = {"strategy": _built[key], "devices": devices, "pinned": False}
    return groups.register(dataclasses.replace(group, **changes))


def _extended(strategy: tf.distribute.Strategy) -> tf.distribute.Strategy:
    extend_scope(strategy, functools.partial(groups.in_strategy, strategy))
    return strategy


def for_user(group: Group) -> tf.distribute.Strategy:
    """The strategy that a scope yields. Its own `scope()` opens the group again."""
    if group.replicas > 1 or not (group.settings.dtype or group.pinned):
        return group.strategy
    return default_with_scope(functools.partial(groups.entered, group))


def all_reduce(settings: Settings, gpus: bool, *, across_workers: bool = False) -> str:
    """How sums travel: "nccl", "ring" or "one_device"."""
    has_nccl = sys.platform == "linux"
    if settings.all_reduce == "nccl" and not has_nccl:
        raise RequestError("NCCL exists only on Linux. Use all_reduce='auto'.")
    how = settings.all_reduce
    if how == "auto":
        how = "nccl" if gpus and has_nccl else "one_device"
    return "ring" if across_workers and how == "one_device" else how
