"""Turn the facts about a machine into findings, each with what to type. Pure functions."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Literal

from tfmulti.diagnosis.child import Facts, Outcome
from tfmulti.hardware.gpus import Inventory, count, numbers

# The first supported release, and the first that is not.
SUPPORTED = {"tensorflow": ("2.19", "2.23"), "keras": ("3.10", "3.17")}
CORES_PER_GPU = 2

_WITH_CUDA = "Type: pip install 'tensorflow[and-cuda]'"


@dataclasses.dataclass(frozen=True)
class Finding:
    """One line of the report. Only a fault makes the command fail."""

    check: str
    status: Literal["ok", "warning", "fault"]
    detail: str
    fix: str = ""


@dataclasses.dataclass(frozen=True)
class Machine:
    """What is known without TensorFlow."""

    inventory: Inventory = dataclasses.field(default_factory=Inventory)
    driver: str = ""
    driver_cuda: str = ""  # the newest CUDA that the driver was made for
    nvml_error: str = ""
    on_bus: int = 0
    cores: tuple[float, str] = (1, "")  # and what limits them
    backend: tuple[str, str] = ("tensorflow", "the default")  # and where it is set
    legacy_keras: bool = False


def judge(machine: Machine, probe: Outcome) -> list[Finding]:
    return [
        *_gpus(machine),
        _cores(machine),
        *_packages(machine, probe.told),
        *_cuda(machine, probe.told),
        *_devices(machine, probe.told),
        *_ending(probe),
    ]


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def _gpus(machine: Machine) -> Iterator[Finding]:
    found = machine.inventory
    gpus = sorted((*found.gpus, *found.hidden), key=lambda gpu: gpu.index)
    if machine.nvml_error:
        fix = "Reboot, as after any driver upgrade. If `nvidia-smi` still fails, reinstall it."
        yield Finding("driver", "fault", machine.nvml_error, fix)
    elif gpus:
        names = ", ".join(dict.fromkeys(gpu.name for gpu in gpus))
        detail = f"{machine.driver}, for CUDA up to {machine.driver_cuda}"
        yield Finding("driver", "ok", f"{detail}, with {count(len(gpus))}: {names}")
    elif machine.on_bus:
        detail = f"The PCI bus has {count(machine.on_bus)}, but no driver shows any here."
        fix = "Install NVIDIA's driver. In Docker, start the container with --gpus all."
        yield Finding("driver", "warning", detail, fix)
    else:
        yield Finding("driver", "ok", "No NVIDIA GPU was found, so training uses the CPU.")
    for gpu in found.gpus:
        if gpu.unusable:
            fix = "Ask the machine's administrator, or hide it with CUDA_VISIBLE_DEVICES."
            yield Finding(f"GPU {gpu.number}", "fault", f"It is {gpu.state}.", fix)
    misread = [warning for warning in found.warnings if "CUDA_VISIBLE_DEVICES" in warning]
    if found.hidden or misread:
        detail = f"CUDA_VISIBLE_DEVICES={found.mask!r} hides {len(found.hidden)} of {len(gpus)}."
        yield Finding(
            "visibility",
            "fault" if misread or not found.gpus else "warning",
            " ".join([detail, *misread]),
            "Unless a scheduler set it for this job, type: unset CUDA_VISIBLE_DEVICES",
        )


def _cores(machine: Machine) -> Finding:
    (cores, limit), gpus = machine.cores, len(machine.inventory.gpus)
    detail = f"{cores:.3g} usable" + (f", limited by {limit}" if limit else "")
    if cores >= CORES_PER_GPU * gpus:
        return Finding("CPU cores", "ok", detail)
    return Finding(
        "CPU cores",
        "fault" if cores < gpus else "warning",
        f"{detail}: too few to feed {count(gpus)}.",
        f"Give the job {CORES_PER_GPU * gpus} or more (taskset, docker --cpus, --cpus-per-task), "
        "or move preprocessing to the GPUs with tfmulti.offload.",
    )


def _packages(machine: Machine, told: Facts) -> Iterator[Finding]:
    if told.get("missing"):
        yield Finding("TensorFlow", "fault", "It is not installed for this Python.", _WITH_CUDA)
    for check, package in (("TensorFlow", "tensorflow"), ("Keras", "keras")):
        first, beyond = SUPPORTED[package]
        if version := told.get(package):
            if _version(first) <= _version(version) < _version(beyond):
                yield Finding(check, "ok", version)
            else:
                legacy = package == "keras" and _version(version) < (3,)
                detail = f"{version} is unsupported" + (": it is legacy Keras" if legacy else "")
                fix = f"Type: pip install '{package}>={first},<{beyond}'"
                yield Finding(check, "fault", f"{detail}.", fix)
    backend, source = machine.backend
    if backend != "tensorflow":
        detail = f"{source} chooses the back end {backend!r}, and tfmulti needs TensorFlow's."
        yield Finding("back end", "fault", detail, "Type: export KERAS_BACKEND=tensorflow")
    if machine.legacy_keras:
        detail = "TF_USE_LEGACY_KERAS makes tf.keras the legacy Keras 2, and tfmulti needs Keras 3."
        yield Finding("legacy Keras", "fault", detail, "Type: unset TF_USE_LEGACY_KERAS")


def _cuda(machine: Machine, told: Facts) -> Iterator[Finding]:
    gpus = [gpu for gpu in machine.inventory.gpus if not gpu.unusable]
    if told.get("cuda_build") is False:
        detail = "This TensorFlow is a CPU-only wheel, built without CUDA."
        fix = f"Uninstall it (pip uninstall tensorflow-cpu). {_WITH_CUDA}" if gpus else ""
        yield Finding("CUDA", "fault" if gpus else "ok", detail, fix)
    if not (built := told.get("built")):
        return
    loaded, unloadable = told.get("loaded", {}), told.get("unloadable", {})
    for check, key in (("CUDA", "cuda"), ("cuDNN", "cudnn")):
        detail = f"TensorFlow was built for {built[key] or 'an unknown version'}"
        detail += f", and {loaded[key]} is loaded" if key in loaded else ""
        # TensorFlow refuses an older minor release of cuDNN, and takes one of CUDA's runtime.
        old = key == "cudnn" and key in loaded and _version(loaded[key]) < _version(built[key])
        fix = f"{_WITH_CUDA}, and take the older one out of LD_LIBRARY_PATH." if old else ""
        yield Finding(check, "fault" if old else "ok", detail, fix)
    # Within one major release, CUDA runs on an older driver.
    needed = _version(built["cuda"])[:1]
    if gpus and machine.driver_cuda and _version(machine.driver_cuda)[:1] < needed:
        detail = f"It runs CUDA up to {machine.driver_cuda}, and TensorFlow needs {needed[0]}."
        yield Finding("driver version", "fault", detail, "Upgrade NVIDIA's driver.")
    if unloadable:
        odd = [
            why for file, why in unloadable.items() if not why.startswith(f"{file}: cannot open")
        ]
        detail = " ".join([f"These do not load: {', '.join(unloadable)}.", *odd])
        yield Finding("CUDA libraries", "fault", detail, _WITH_CUDA)
    elif (listed := told["gpus"]) < len(gpus) and "loaded" in told:
        detail = f"The driver shows {count(len(gpus))}, but TensorFlow lists {listed}."
        fix = 'For the cause, type: TF_CPP_MAX_VLOG_LEVEL=1 python -c "import tensorflow as tf; '
        fix += 'tf.config.list_physical_devices()"'
        yield Finding("GPUs", "fault", detail, fix)
    kernels = built["capabilities"]
    for gpu in gpus if kernels else ():
        major, minor = gpu.capability or divmod(kernels[0], 10)
        detail = f"TensorFlow has no kernels for its compute capability, {major}.{minor}"
        if 10 * major + minor < min(kernels):
            fix = "Hide it with CUDA_VISIBLE_DEVICES."
            yield Finding(f"GPU {gpu.number}", "fault", f"{detail}: it is too old.", fix)
        elif major > max(kernels) // 10:
            fix = "Keep what it compiles: export CUDA_CACHE_MAXSIZE=4294967296"
            detail += ", so the driver compiles them first, which can take many minutes."
            yield Finding(f"GPU {gpu.number}", "warning", detail, fix)


def _devices(machine: Machine, told: Facts) -> Iterator[Finding]:
    if refusal := told.get("refusal"):
        yield Finding("devices", "warning" if told["shortage"] else "fault", refusal)
    if "summary" in told:
        yield Finding("devices", "ok", told["summary"])
    left = [gpu for gpu in machine.inventory.gpus if gpu.uuid not in told.get("used", ())]
    if told.get("used") and left:
        fix = "To try those too, type: tfmulti doctor --devices all"
        yield Finding("devices", "warning", f"Not tried: GPU {numbers(left)}.", fix)
    for device, right in told.get("computed", {}).items():
        if right:
            yield Finding(device, "ok", "A matrix product and a convolution are right.")
        else:
            fix = "Do not train on it. Look for errors in `nvidia-smi -q -d ECC` and `dmesg`."
            yield Finding(device, "fault", "A matrix product or a convolution is wrong.", fix)
    if summed := told.get("all_reduce"):
        kind = "logical devices" if told["shared"] else "devices"
        where = f"{summed['devices']} {kind} by {summed['how']}"
        speed = f"{summed['bytes_per_second'] / 1e9:.2f} GB/s"
        if summed["right"]:
            yield Finding("all-reduce", "ok", f"The sum over {where} is right, at {speed}.")
        else:
            fix = "Try NCCL_P2P_DISABLE=1, or TFMULTI_ALL_REDUCE=ring."
            yield Finding("all-reduce", "fault", f"The sum over {where} is wrong.", fix)


def _ending(probe: Outcome) -> Iterator[Finding]:
    stage = probe.told.get("stage", "starting Python")
    if stage is None:
        return
    fix = f"Reinstall it in a fresh environment. {_WITH_CUDA}"
    if stage.startswith("summing"):
        fix = "Try NCCL_P2P_DISABLE=1, or TFMULTI_ALL_REDUCE=ring. NCCL_DEBUG=INFO tells more."
    elif probe.hung:
        fix = "If the machine is only slow, raise --timeout. Otherwise see if `nvidia-smi` answers."
    elif stage.startswith("computing"):
        fix = "Mend any fault above, and see in `tfmulti devices` if the GPU has memory left."
    said = "".join(f"\n{line}" for line in probe.output.splitlines()[-4:])
    detail = f"It {probe.failure or 'exited'} while {stage}.{said}"
    yield Finding("TensorFlow run", "fault", detail, fix)
