"""Gather the facts for `tfmulti doctor`. This process never loads TensorFlow."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from tfmulti.diagnosis import child
from tfmulti.diagnosis.doctor.findings import Finding, Machine, judge
from tfmulti.hardware import limits, nvml, survey


def examine(asked: Mapping[str, object], timeout: float) -> list[Finding]:
    """`asked` are settings of the scope that the devices are tried in."""
    machine = _machine()
    # What is wrong with Keras's set-up is known already, and must not hide the other checks.
    env = {**os.environ, "KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": "0"}
    request = {"settings": dict(asked), "has_gpus": bool(machine.inventory.gpus)}
    probe = "tfmulti.diagnosis.doctor.probe"
    return judge(machine, child.run(probe, [json.dumps(request)], timeout=timeout, env=env))


def _machine() -> Machine:
    (driver, cuda), broken = nvml.versions(), ""
    try:
        gpus = nvml.read()
    except nvml.NvmlError as error:
        gpus, broken = (), str(error)
    return Machine(
        survey.inventory(gpus),
        driver=driver,
        driver_cuda=cuda,
        nvml_error=broken,
        on_bus=_on_bus(),
        cores=limits.cores(),
        backend=_backend(),
        legacy_keras=os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"),
    )


def _on_bus() -> int:
    """NVIDIA's display controllers on the PCI bus, which need no driver to be seen."""
    return sum(
        vendor.read_text().strip() == "0x10de"
        and vendor.with_name("class").read_text().startswith("0x03")
        for vendor in Path("/sys/bus/pci/devices").glob("*/vendor")
    )


def _backend() -> tuple[str, str]:
    """Keras's back end and where it is set, found without importing a Keras that may not load."""
    if name := os.environ.get("KERAS_BACKEND"):
        return name, "KERAS_BACKEND"
    path = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads(path.read_text(encoding="utf-8"))["backend"]), str(path)
    return "tensorflow", "the default"
