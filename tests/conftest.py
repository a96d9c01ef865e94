"""Fixtures for the whole suite. Test modules must run no TensorFlow op when imported."""

import os
import sys

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

LOGICAL_CPUS = 5  # a host and four replicas


@pytest.fixture(scope="session", autouse=True)
def logical_cpus():
    """Give this process its devices once, so that tests share one TensorFlow."""
    if tf := sys.modules.get("tensorflow"):
        tf.config.set_visible_devices([], "GPU")  # tests marked `gpu` start their own processes
        cpu = tf.config.list_physical_devices("CPU")[0]
        cuts = [tf.config.LogicalDeviceConfiguration()] * LOGICAL_CPUS
        tf.config.set_logical_device_configuration(cpu, cuts)
        tf.config.list_logical_devices()


@pytest.fixture(params=["cpu", "rehearsal"])
def path(request, monkeypatch):
    """Run a test on the CPU path, and again on the feed and collectives that cards get."""
    monkeypatch.setenv("TFMULTI_REHEARSE", str(request.param == "rehearsal"))
    return request.param
