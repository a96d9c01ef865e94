import configparser
import ctypes
import json
import subprocess
from pathlib import Path

import psutil
import pytest

from tests import null_driver
from tests.null_driver import command
from tfmulti.diagnosis.child import Outcome
from tfmulti.diagnosis.doctor import facts, findings, probe
from tfmulti.diagnosis.doctor.findings import Machine
from tfmulti.hardware import limits, nvml
from tfmulti.hardware.gpus import Gpu, Inventory


def doctor(*arguments):
    result = command("doctor", "--json", *arguments, timeout=600)
    report = json.loads(result.stdout)
    assert result.returncode == (not report["ok"])
    return report["ok"], {check["check"]: check for check in report["checks"]}


@pytest.fixture
def tensorflow(tmp_path, monkeypatch):
    """Give the commands a `tensorflow` module of this text."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return (tmp_path / "tensorflow.py").write_text


@pytest.mark.core
def test_no_gpu_is_no_fault_and_the_sum_is_checked(driver, monkeypatch):
    driver.set(init_error=9)
    monkeypatch.setenv("TFMULTI_REHEARSE", "true")
    ok, checks = doctor("--virtual_devices=3", "--devices=cpu", "--timeout=300")
    assert ok
    assert [checks[f"CPU:{i}"]["status"] for i in (1, 2, 3)] == ["ok"] * 3
    assert "3 logical devices by ring is right" in checks["all-reduce"]["detail"]
    assert "built for 12." in checks["CUDA"]["detail"]


def test_several_faults_at_once(driver, monkeypatch):
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        pass
    else:
        pytest.skip("needs a machine without CUDA")
    driver.set(null_driver.Gpu(capability=35), null_driver.Gpu())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
    ok, checks = doctor("--timeout=300")
    assert not ok
    assert "580.65.06" in checks["driver"]["detail"]
    assert "hides 1 of 2" in checks["visibility"]["detail"]
    assert "too old" in checks["GPU 0"]["detail"]
    assert checks["back end"]["status"] == checks["legacy Keras"]["status"] == "fault"
    assert checks.get("CUDA libraries", checks.get("GPUs"))["status"] == "fault"
    assert checks["all-reduce"]["status"] == "ok"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("import os; os.kill(os.getpid(), 9)", "crashed with signal 9"),
        ("raise ImportError('no [bold]libfoo')", "ImportError: no [bold]libfoo"),
        ("import os; os._exit(0)", "It exited while importing TensorFlow"),
    ],
)
def test_a_broken_tensorflow_is_reported(tensorflow, text, said):
    tensorflow(text)
    result = command("doctor")
    assert (result.returncode, result.stderr) == (1, "")
    assert said in result.stdout
    assert "CPU cores" in result.stdout


def test_the_gpus_are_read_once(monkeypatch):
    readings = iter([(Gpu(0, uuid="GPU-0"),)])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvml, "read", lambda: next(readings))
    assert [gpu.uuid for gpu in facts._machine().inventory.gpus] == ["GPU-0"]


def test_a_hang_is_reported_and_ended(tensorflow, tmp_path):
    pid = tmp_path / "pid"
    tensorflow(f"import os, time; open({str(pid)!r}, 'w').write(str(os.getpid())); time.sleep(999)")
    ok, checks = doctor("--timeout=4")
    assert (ok, "hung" in checks["TensorFlow run"]["detail"]) == (False, True)
    assert not (pid.exists() and psutil.pid_exists(int(pid.read_text())))


def test_a_missing_tensorflow_and_a_back_end_in_keras_json(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['tensorflow'] = None")
    (tmp_path / "keras.json").write_text('{"backend": "torch"}')
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.delenv("KERAS_BACKEND", raising=False)
    ok, checks = doctor()
    assert (ok, "not installed" in checks["TensorFlow"]["detail"]) == (False, True)
    assert "keras.json chooses the back end 'torch'" in checks["back end"]["detail"]


def test_libraries_are_found_in_nvidias_wheels_and_asked_their_versions(tmp_path):
    folder = tmp_path / "nvidia" / "cudnn" / "lib"
    folder.mkdir(parents=True)
    source = "long cudnnGetVersion() {return 91002;} int cudaRuntimeGetVersion(int *v) {return *v = 12050, 0;}"  # noqa: E501
    for file in ("libcudnn.so.77", "libcudart.so.77"):
        build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / file]
        subprocess.run(build, input=source, text=True, check=True)
    found = probe._libraries(dict.fromkeys(("cudart", "cudnn", "cufft"), "77"), tmp_path)
    assert found["loaded"] == {"cuda": "12.5", "cudnn": "9.10"}
    assert list(found["unloadable"]) == ["libcufft.so.77"]


GPUS = Inventory((Gpu(0, "a", capability=(8, 6)), Gpu(1, "b", capability=(8, 6), number=1)))
HEALTHY = {
    "stage": None,
    "tensorflow": "2.20.0-rc1",
    "keras": "3.11.2",
    "gpus": 2,
    "cuda_build": True,
    "built": {"cuda": "12.5.1", "cudnn": "9.3", "capabilities": [60, 80, 90]},
    "loaded": {"cuda": "12.2", "cudnn": "9.10"},
    "used": ["a", "b"],
    "shared": False,
    "computed": {"GPU:0": True},
}
WRONG_SUM = {"right": False, "bytes_per_second": 1, "how": "nccl", "devices": 2}


@pytest.mark.parametrize(
    ("machine", "told", "expected"),
    [
        ({}, {}, {}),
        ({"driver_cuda": "11.8"}, {}, {"driver version": "fault"}),
        ({"nvml_error": "mismatch"}, {}, {"driver": "fault"}),
        ({"cores": (3, "a cgroup quota")}, {}, {"CPU cores": "warning"}),
        ({"cores": (1, "")}, {}, {"CPU cores": "fault"}),
        ({"inventory": Inventory((), "", GPUS.gpus)}, {}, {"visibility": "fault"}),
        ({"inventory": Inventory(), "on_bus": 1}, {}, {"driver": "warning"}),
        ({"inventory": Inventory()}, {"cuda_build": False, "built": None}, {}),
        ({}, {"cuda_build": False, "built": None}, {"CUDA": "fault"}),
        ({}, {"loaded": {"cudnn": "9.1"}}, {"cuDNN": "fault"}),
        ({}, {"unloadable": {"libcudnn.so.9": "?"}, "gpus": 0}, {"CUDA libraries": "fault"}),
        ({}, {"gpus": 1}, {"GPUs": "fault"}),
        ({}, {"tensorflow": "2.9.1", "keras": "2.9.0"}, {"TensorFlow": "fault", "Keras": "fault"}),
        ({}, {"used": ["a"]}, {"devices": "warning"}),
        ({}, {"computed": {"GPU:1": False}}, {"GPU:1": "fault"}),
        ({}, {"all_reduce": WRONG_SUM}, {"all-reduce": "fault"}),
    ],
)
def test_each_trouble_is_found_with_a_fix(machine, told, expected):
    machine = Machine(**{"inventory": GPUS, "driver_cuda": "12.0", "cores": (8, ""), **machine})
    found = findings.judge(machine, Outcome({**HEALTHY, **told}, "", ""))
    troubles = [finding for finding in found if finding.status != "ok"]
    assert {finding.check: finding.status for finding in troubles} == expected
    assert all(finding.fix for finding in troubles)


def test_the_supported_versions_are_the_packages():
    config = configparser.ConfigParser()
    config.read(Path(__file__).parents[2] / "setup.cfg")
    for name, (first, beyond) in findings.SUPPORTED.items():
        assert f"{name}>={first},<{beyond}" in config["options"]["install_requires"]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/gone", {"cpu/cpu.cfs_quota_us": "500", "cpu/cpu.cfs_period_us": "1000"}),
    ],
)
def test_cgroup_quotas_count(membership, files, tmp_path):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits.cores(tmp_path / "membership", tmp_path) == (0.5, "a cgroup quota")
