"""NCCL takes two MIG instances of one GPU for one GPU, and refuses them."""

import dataclasses
from unittest import mock

import pytest

from tests import null_driver
from tfmulti.config.settings import resolve
from tfmulti.hardware import numbering, nvml
from tfmulti.hardware.gpus import Gpu
from tfmulti.hardware.selection import GpuPlan
from tfmulti.runtime import strategy
from tfmulti.runtime.placement import Placement


@pytest.fixture
def gpus(driver_here):
    """Two instances of one GPU, one of another, two whole GPUs, and what NVML does not know."""
    driver_here.set(*[null_driver.Gpu()] * 4, *(null_driver.Gpu(mig_of=i) for i in (0, 0, 1)))
    listed = nvml.read()
    found = dict(zip(("a1", "a2", "b1", "c", "d"), listed, strict=True))
    [found["old name"]] = numbering.only_visible(listed, f"MIG-{found['a1'].parent}/1/0")[0]
    return found | {"no NVML": Gpu(0, "GPU-1", "NVIDIA A100 MIG 1g.5gb", monitored=False)}


def placed(*gpus):
    devices = tuple(f"/device:CPU:{i + 1}" for i in range(len(gpus)))
    return Placement(devices, True, False, "", GpuPlan(gpus))


CASES = [
    ("a1", "a2", "ring"),
    ("a1", "b1", "nccl"),
    ("a1", "c", "nccl"),
    ("c", "d", "nccl"),
    ("a2", "old name", "ring"),
    ("no NVML", "no NVML", "ring"),
    ("no NVML", "c", "nccl"),
]


@pytest.mark.parametrize(("one", "other", "how"), CASES)
def test_in_one_process(gpus, one, other, how):
    assert strategy.group_for(placed(gpus[one], gpus[other]), resolve()).all_reduce == how


@pytest.mark.parametrize(("one", "other", "how"), CASES)
def test_in_two_workers(gpus, one, other, how, monkeypatch):
    peers = mock.Mock()
    peers.program().exchange = lambda _, own: [own, [gpus[other].partitioned]]
    monkeypatch.setattr(strategy, "peers", peers)
    monkeypatch.setattr(strategy, "workers", mock.Mock())
    monkeypatch.setattr(strategy, "_cached", lambda devices, name, *_: name)
    monkeypatch.setattr(strategy.groups, "register", dataclasses.replace)
    group = strategy.group_for(placed(gpus[one]), resolve(), mock.Mock(addresses="ab", worker=0))
    assert (group.all_reduce, group.strategy) == (how, f"{how} across workers")
