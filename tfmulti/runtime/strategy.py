"""Build the strategy for a placement, or reuse the one that was built for it before."""

import dataclasses
import sys

import tensorflow as tf

from tfmulti.compat.strategy import mirrored, no_strategy
from tfmulti.devices.group import HOST, Group
from tfmulti.errors import RequestError
from tfmulti.hardware.cluster import Cluster
from tfmulti.runtime import workers
from tfmulti.runtime.placement import Placement
from tfmulti.settings import Settings

_built: dict[tuple[tuple[str, ...], str], tf.distribute.Strategy] = {}
_groups: dict[tf.distribute.Strategy, Group] = {}


def group_for(placement: Placement, settings: Settings, cluster: Cluster | None = None) -> Group:
    """The group of a scope that has these devices, on each worker of `cluster`."""
    how = all_reduce(settings, placement.cards, across_workers=cluster is not None)
    group = Group(
        None, (), settings, placement.cards, how != "one_device", uuids=placement.plan.uuids
    )
    if cluster is None:
        return narrowed(group, placement.devices)
    key = (placement.devices, f"{how} across workers")
    if key not in _built:
        with no_strategy():
            _built[key] = workers.start(cluster, placement.devices, how)
    workers.meet(cluster, placement, settings, how)
    group = dataclasses.replace(
        group,
        strategy=_built[key],
        devices=placement.devices,
        workers=len(cluster.addresses),
        worker=cluster.worker,
    )
    _groups[group.strategy] = group
    return group


def narrowed(group: Group, devices: tuple[str, ...]) -> Group:
    """`group` on these devices of this worker alone."""
    group = dataclasses.replace(group, workers=1, worker=0)
    if len(devices) == 1:
        # Inside any other strategy Keras turns its automatic XLA off.
        with no_strategy():
            default = tf.distribute.get_strategy()
        usual = "/device:GPU:0" if tf.config.get_visible_devices("GPU") else HOST
        alone = dataclasses.replace(group, prefetch=False, collective=False)
        return dataclasses.replace(
            alone, strategy=default, devices=devices, pinned=devices[0] != usual
        )
    key = (devices, all_reduce(group.settings, group.prefetch))
    if key not in _built:
        with no_strategy():
            _built[key] = mirrored(*key)
    group = dataclasses.replace(group, strategy=_built[key], devices=devices, pinned=False)
    _groups[group.strategy] = group
    return group


def group_of(strategy: tf.distribute.Strategy | None) -> Group | None:
    """The group that last used `strategy`, if that is one of ours."""
    return _groups.get(strategy)


def all_reduce(settings: Settings, cards: bool, *, across_workers: bool = False) -> str:
    """How sums travel: "nccl", "ring" or "one_device"."""
    has_nccl = sys.platform == "linux"
    if settings.all_reduce == "nccl" and not has_nccl:
        raise RequestError("NCCL exists only on Linux. Use all_reduce='auto'.")
    how = settings.all_reduce
    if how == "auto":
        how = "nccl" if cards and has_nccl else "one_device"
    return "ring" if across_workers and how == "one_device" else how
