"""Fixtures for the whole suite. Test modules must run no TensorFlow op when imported."""

import gc
import importlib
import os
import sys

import pytest

from tests.null_driver.fixtures import driver, driver_here, driver_libraries, spawn  # noqa: F401
from tests.share import pytest_itemcollected, pytest_report_header  # noqa: F401
from tfmulti.config.options import OPTIONS
from tfmulti.hardware import survey

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

collect_ignore = [] if "NULL_DRIVER" in os.environ else ["gpu_path"]  # `make test-gpu-path`

LOGICAL_CPUS = 5  # a host and four replicas


@pytest.fixture(scope="session", autouse=True)
def logical_cpus():
    """Give this process its devices once, so that tests share one TensorFlow."""
    if tf := sys.modules.get("tensorflow"):
        tf.config.set_visible_devices([], "GPU")  # tests marked `gpu` start their own processes
        cpu = tf.config.list_physical_devices("CPU")[0]
        cuts = [tf.config.LogicalDeviceConfiguration()] * LOGICAL_CPUS
        tf.config.set_logical_device_configuration(cpu, cuts)
        tf.config.threading.set_intra_op_parallelism_threads(1)  # as a scope that cuts the CPU
        tf.config.list_logical_devices()
        importlib.import_module("tfmulti.partition.partitioner").STRICT = True
        gc.freeze()  # or every collection during tracing walks all of TensorFlow's modules


@pytest.fixture(autouse=True)
def no_init():
    """`tfmulti.init` ends with the test that called it."""
    yield
    if init := sys.modules.get("tfmulti.runtime.init"):
        init.set_default(None)


@pytest.fixture(autouse=True)
def own_reads():
    """One read of `num_replicas_in_sync` would have all later tests' steps checked for it."""
    if scaling := sys.modules.get("tfmulti.training.replicas.scaling"):
        scaling._reads = scaling._Reads()


@pytest.fixture(autouse=True)
def no_watch():
    """The watch for signals that `tfmulti.preempted` begins ends with its test."""
    yield
    if preempted := sys.modules.get("tfmulti.checkpoint.preempted"):
        preempted._watch.notices.answer()
        preempted._watch.notices.release()
        preempted._watch.agreed = 0


@pytest.fixture(autouse=True)
def no_layouts():
    """Tests share their strategies, but not the note that a layout has sharded a variable."""
    if sharding := sys.modules.get("tfmulti.training.sharding"):
        sharding._with_shards.clear()


@pytest.fixture(params=["cpu", "rehearsal"])
def path(request, monkeypatch):
    """Run a test on the CPU path, and again on the feed and collectives that GPUs get."""
    monkeypatch.setenv("TFMULTI_REHEARSE", str(request.param == "rehearsal"))
    return request.param


def pytest_collection_modifyitems(items):
    if not survey.survey().gpus:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="NVML shows no GPU"))


def _device_variables():
    prefixes = ("TFMULTI_", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


@pytest.fixture(scope="session", autouse=True)
def default_settings():
    """The settings in a developer's shell do not reach the tests. Claims and masks do."""
    with pytest.MonkeyPatch.context() as patch:
        for option in OPTIONS:
            patch.delenv(option.variable, raising=False)
        yield


@pytest.fixture(autouse=True)
def private_environment(request, tmp_path_factory):
    """Give each test its own claims, unless it takes real GPUs, and catch leaked variables."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("gpu"):
            patch.setenv("TFMULTI_LOCK_DIR", str(tmp_path_factory.mktemp("claims")))
        before = _device_variables()
        yield
        after = _device_variables()
        for name in after:
            del os.environ[name]
        os.environ.update(before)
    assert after == before, "the test changed these variables without monkeypatch"
