import gc
import os
from pathlib import Path

import pytest

import tfmulti
from tests.null_driver import A100, Driver, record


def new_machine(folder, gpus):
    """Another machine under the libraries that this process was started with."""
    driver = Driver(Path(os.environ["LD_LIBRARY_PATH"]).parent, folder)
    driver.set(*gpus)
    return driver


@pytest.fixture(scope="session", autouse=True)
def logical_cpus(tmp_path_factory):
    """In the place of the suite's CPUs, this process opens three GPUs and keeps its own record."""
    import tensorflow as tf

    from tfmulti.devices.xla import teams

    with pytest.MonkeyPatch.context() as patch:
        driver = new_machine(tmp_path_factory.mktemp("machine"), [A100()] * 3)
        for name, value in driver.reusing_kernels.items():
            patch.setenv(name, value)
        # The check would start a process to find that, for each set of GPUs.
        patch.setattr(teams, "_fault", lambda _: "an all-reduce gave wrong numbers")
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        with tfmulti.scope(num_gpus=3):
            tf.zeros(())
        gc.freeze()
        yield driver


@pytest.fixture(autouse=True)
def collectives(logical_cpus):
    """A function for the collectives since its last call. After every test the ranks must agree."""
    yield lambda: record.take_collectives(logical_cpus.folder)
    record.take_collectives(logical_cpus.folder)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Two GPUs for the processes that the test starts."""
    driver = new_machine(tmp_path, [A100()] * 2)
    for name, value in driver.reusing_kernels.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    return driver
