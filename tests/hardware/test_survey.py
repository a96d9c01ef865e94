import os

import pytest

from tests.null_driver import GIB, Gpu
from tfmulti.hardware import nvml
from tfmulti.hardware.survey import survey

pytestmark = pytest.mark.core


def test_readings_come_through_the_binding(driver_here):
    driver_here.set(Gpu("A100", 55, 3 * GIB, 40 * GIB, 80, processes=((os.getpid(), GIB),)))
    (gpu,) = nvml.read()
    assert (gpu.uuid, gpu.name, gpu.load) == (driver_here.uuids[0], "A100", 55)
    assert (gpu.memory, gpu.capability) == ("3.0 of 40 GiB", (8, 0))
    assert [(p.pid, p.memory, bool(p.command)) for p in gpu.processes] == [(os.getpid(), GIB, True)]


def test_missing_readings_and_refused_gpus(driver_here):
    driver_here.set(Gpu(refused=True), Gpu(load=None, used=None), Gpu(mode=2), Gpu(used=None))
    gpus = survey().gpus
    assert [gpu.free for gpu in gpus] == [False, False, False, True]
    assert [gpu.ordinal for gpu in gpus] == [None, 0, 1, 2]
    assert gpus[1].state == "busy: load unknown, memory unknown"


def test_mig_instances_stand_for_their_gpu(driver_here, monkeypatch):
    instance = Gpu("A100 MIG 1g.5gb", load=None, mig_of=0)
    driver_here.set(Gpu("A100", load=None), instance, instance)
    assert [gpu.uuid for gpu in survey().gpus] == driver_here.uuids[1:]
    for mask, expected in [(driver_here.uuids[2], 2), ("0", 1), (driver_here.uuids[0], 1)]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        assert [gpu.uuid for gpu in survey().gpus] == [driver_here.uuids[expected]]


def test_no_driver_is_no_gpus_and_a_broken_one_is_a_warning(driver_here):
    driver_here.set(init_error=9)
    assert (survey().gpus, survey().warnings) == ((), ())
    driver_here.set(init_error=18)
    assert "mismatch" in survey().warnings[0]


def test_a_load_that_nothing_explains_is_read_again(driver_here):
    busy = Gpu(load=97, used=2 * GIB)
    driver_here.set(Gpu(spikes=2), Gpu(load=97), busy)
    assert [gpu.free for gpu in survey().gpus] == [True, False, False]


def test_a_name_that_is_not_utf8_is_left_out(driver_here):
    driver_here.set(Gpu("\udcf8\udc95"))
    assert [(gpu.name, gpu.free) for gpu in survey().gpus] == [("GPU", True)]
