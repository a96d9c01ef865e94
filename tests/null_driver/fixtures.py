"""Fixtures over the null driver. `tests/conftest.py` offers them to every test."""

import contextlib
import ctypes
import subprocess

import psutil
import pynvml
import pytest

from tests import null_driver


@pytest.fixture(scope="session")
def driver_libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    null_driver.build.listing(folder)
    return folder


@pytest.fixture
def driver(driver_libraries, tmp_path_factory, monkeypatch):
    """Four idle GPUs, for the processes that the test starts."""
    made = null_driver.Driver(driver_libraries, tmp_path_factory.mktemp("machine"))
    for name, value in made.environment.items():
        monkeypatch.setenv(name, value)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    return made


@pytest.fixture
def driver_here(driver, monkeypatch):
    """The same GPUs for this process too, whose search path for libraries is long fixed."""
    library = ctypes.CDLL(str(driver.libraries / "nvml/libnvidia-ml.so.1"))
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return driver


@pytest.fixture
def spawn():
    """Start `tfmulti ARGUMENTS` in the background. It does not outlive the test."""
    started = []

    def start(*arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        options = {**pipes, "start_new_session": True, **options}
        started.append(subprocess.Popen([*null_driver.TFMULTI, *map(str, arguments)], **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        child.kill()
                process.kill()
