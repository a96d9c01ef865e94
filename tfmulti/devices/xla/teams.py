"""Decide whether a group's collectives may run inside XLA, and keep the team that runs them."""

import functools

import tensorflow as tf

from tfmulti.compat.strategy import plain_init_scope
from tfmulti.compat.xla import native
from tfmulti.devices.group import Group
from tfmulti.devices.xla import compile_cache, value_check
from tfmulti.devices.xla.team import OutsideError, Team
from tfmulti.log import logger


def of(group: Group) -> Team:
    """The group's team. `OutsideError` says why it has none."""
    if obstacle := _obstacle(group):
        raise OutsideError(obstacle)
    is_checked = group.settings.xla_collectives == "auto"
    if is_checked and (fault := _fault(group.uuids)):
        raise OutsideError(f"they failed a check on these GPUs: {fault}")
    team = _team(group.devices, is_checked)
    if isinstance(team, str):
        raise OutsideError(team)
    if team.doubt:
        raise OutsideError(team.doubt)
    return team


def _obstacle(group: Group) -> str:
    if group.settings.xla_collectives is False:
        return "xla_collectives is False"
    if group.workers > 1:
        return "there are several workers"
    if not group.has_gpus:
        return "the devices are not GPUs"
    if group.all_reduce != "nccl":
        return f"XLA uses NCCL, and all_reduce is {group.all_reduce}"
    if not native.available():
        return f"that takes TensorFlow 2.22 on Linux, and this is {tf.__version__}"
    if not compile_cache.is_shared(group.devices):
        return (
            "the GPUs cannot share an executable: they differ, XLA ran before the first scope, "
            "TF_XLA_FLAGS names a cache, or the temporary folder is full"
        )
    if group.settings.xla_collectives == "auto" and len(group.uuids) != len(group.devices):
        return "NVML does not know the GPUs, so they cannot be checked"
    return ""


@functools.cache
def _fault(uuids: tuple[str, ...]) -> str:
    fault = value_check.fault(uuids)
    if fault:
        logger.info("Collectives stay outside XLA, since they failed a check: %s.", fault)
    return fault


@functools.cache
def _team(devices: tuple[str, ...], compares_copies: bool) -> Team | str:
    try:
        with plain_init_scope():
            return Team(devices, compares_copies=compares_copies)
    except OutsideError as error:
        return str(error)
