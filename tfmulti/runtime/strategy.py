"""Build the strategy for a placement, or reuse the one that was built for it before."""

import dataclasses
import functools
import sys
from collections.abc import Callable

import tensorflow as tf

from tfmulti.compat.strategy import (
    default_with_scope,
    extend_run,
    extend_scope,
    mirrored,
    no_strategy,
)
from tfmulti.config.settings import Settings
from tfmulti.devices import group as groups
from tfmulti.devices.group import HOST, Group
from tfmulti.errors import RequestError
from tfmulti.hardware.clusters.cluster import Cluster
from tfmulti.hardware.gpus import may_be_siblings
from tfmulti.multiworker import peers
from tfmulti.runtime import workers
from tfmulti.runtime.placement import Placement


def group_for(placement: Placement, settings: Settings, cluster: Cluster | None = None) -> Group:
    """The group of a scope that has these devices, on each worker of `cluster`."""
    how = all_reduce(settings, placement.own_memory, across_workers=cluster is not None)
    # NCCL refuses two devices that share one GPU, and knows nothing of CPUs.
    how = "ring" if how == "nccl" and placement.shared else how
    group = Group(None, (), settings, placement.own_memory, how, uuids=placement.plan.uuids)
    if cluster is None:
        return narrowed(_fit_for_mig(group, placement, across_workers=False), placement.devices)

    def started(how: str) -> tf.distribute.Strategy:
        start = functools.partial(workers.start, cluster, placement.devices, how)
        return _cached(placement.devices, f"{how} across workers", settings, start)

    started(how)  # and with it this worker's server
    workers.connect(cluster, placement, settings, how)
    group = _fit_for_mig(group, placement, across_workers=True)
    group = dataclasses.replace(
        group,
        strategy=started(group.all_reduce),
        devices=placement.devices,
        workers=len(cluster.addresses),
        worker=cluster.worker,
    )
    return groups.register(group)


def _fit_for_mig(group: Group, placement: Placement, *, across_workers: bool) -> Group:
    """Take the ring for two MIG instances of one GPU, which NCCL refuses as one GPU twice."""
    if group.all_reduce != "nccl":
        return group
    parents = [gpu.partitioned for gpu in placement.plan.gpus]
    if across_workers:
        everyone = peers.program().exchange("the workers' MIG instances", parents)
        parents = [parent for own in everyone for parent in own]
    return dataclasses.replace(group, all_reduce="ring") if may_be_siblings(parents) else group


def narrowed(group: Group, devices: tuple[str, ...]) -> Group:
    """`group` on these devices of this worker alone."""
    group = dataclasses.replace(group, workers=1, worker=0)
    if len(devices) == 1:
        # Inside any other strategy Keras turns its automatic XLA off.
        with no_strategy():
            default = tf.distribute.get_strategy()
        usual = "/device:GPU:0" if tf.config.get_visible_devices("GPU") else HOST
        alone = dataclasses.replace(group, own_memory=False, all_reduce="one_device")
        return dataclasses.replace(
            alone, strategy=default, devices=devices, pinned=devices[0] != usual
        )
    build = functools.partial(mirrored, devices, group.all_reduce)
    strategy = _cached(devices, group.all_reduce, group.settings, build)
    return groups.register(
        dataclasses.replace(group, strategy=strategy, devices=devices, pinned=False)
    )


def _cached(
    devices: tuple[str, ...],
    how: str,
    settings: Settings,
    build: Callable[[], tf.distribute.Strategy],
) -> tf.distribute.Strategy:
    """A strategy's own `scope()` applies a dtype and a sharding, so each of those needs its own."""

    def extended() -> tf.distribute.Strategy:
        with no_strategy():
            strategy = build()
            extend_scope(strategy, functools.partial(groups.in_strategy, strategy))
            extend_run(strategy)
        return strategy

    return groups.cached_strategy((devices, how, settings.dtype, settings.shard), extended)


def for_user(group: Group) -> tf.distribute.Strategy:
    """The strategy that a scope yields. Its own `scope()` opens the group again."""
    if group.replicas > 1 or not (group.settings.dtype or group.pinned):
        return group.strategy
    return default_with_scope(functools.partial(groups.entered, group))


def all_reduce(settings: Settings, own_memory: bool, *, across_workers: bool = False) -> str:
    """The kind of all-reduce to use: "nccl", "ring" or "one_device"."""
    has_nccl = sys.platform == "linux"
    if settings.all_reduce == "nccl" and not has_nccl:
        raise RequestError("NCCL exists only on Linux. Use all_reduce='auto'.")
    how = settings.all_reduce
    if how == "auto":
        how = "nccl" if own_memory and has_nccl else "one_device"
    return "ring" if across_workers and how == "one_device" else how
