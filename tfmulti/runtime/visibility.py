"""Find out which of the machine's GPUs TensorFlow sees in this process, and by which numbers."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import psutil
import tensorflow as tf

from tfmulti.hardware import cuda, numbering, survey
from tfmulti.hardware.gpus import Gpu, Inventory, count

RESTART = (
    "Move `tfmulti.scope()` above the first use of TensorFlow (making a layer, a tensor or a "
    "dataset, or listing logical or local devices), and ask for the most devices in the first "
    "scope. In a notebook, restart the kernel first."
)
_REMEDIES = {
    "TensorFlow does not list it": (
        "TensorFlow leaves out a GPU that is too old for it or far smaller than the others, and "
        "uses only one MIG instance. Type `tfmulti doctor` for the cause."
    ),
    "TensorFlow would open another GPU in its place": (
        "TensorFlow miscounts the GPUs that follow one that it leaves out. Hide that one with "
        "CUDA_VISIBLE_DEVICES, or start the script with `tfmulti run --devices LIST --`."
    ),
    "TensorFlow read CUDA_VISIBLE_DEVICES before it was changed": (
        "CUDA_VISIBLE_DEVICES was set too late. Set it above `import tensorflow` and "
        "`import keras`, or in the shell. In a notebook, restart the kernel first."
    ),
    "TensorFlow started without it": f"TensorFlow has already fixed its devices. {RESTART}",
    "tf.config.set_visible_devices hides it": (
        "Remove the call to tf.config.set_visible_devices: the scope hides the GPUs it leaves."
    ),
}
_UNLISTED, _MISCOUNTED, _LATE, _STARTED, _HIDDEN = _REMEDIES


def physical_gpus() -> dict[int, tf.config.PhysicalDevice]:
    """TensorFlow's GPUs by CUDA's number, which is in their names and can have gaps."""
    physical = tf.config.list_physical_devices("GPU")
    return {int(device.name.rpartition(":")[2]): device for device in physical}


def contexts() -> set[int]:
    """The CUDA numbers of the GPUs that this process has already opened."""
    if driver := cuda.devices():
        return {ordinal for ordinal, device in enumerate(driver) if device.active}
    return {
        gpu.ordinal
        for gpu in _matched(physical_gpus()).gpus
        if gpu.ordinal is not None and any(p.pid == os.getpid() for p in gpu.processes)
    }


def inventory(
    visible: Sequence[tf.config.PhysicalDevice], started: bool, own: Collection[int]
) -> Inventory:
    """The GPUs, with those marked that TensorFlow cannot give this process.

    `visible` are the physical GPUs that it may use, and `own` the CUDA numbers of those it holds.
    """
    physical = physical_gpus()
    found = _matched(physical)
    driver = cuda.devices() if physical else ()
    gpus = []
    for gpu in found.gpus:
        if gpu.ordinal is not None and gpu.ordinal in physical and not gpu.unusable:
            device = physical[gpu.ordinal]
            opened = gpu.ordinal < len(driver) and driver[gpu.ordinal].active
            gpu = _without_this_process(gpu, filled=opened and not _grows(device))
            hidden = "" if device in visible else _STARTED if started else _HIDDEN
            if list(physical.values()).index(device) != gpu.ordinal:
                hidden = _MISCOUNTED  # it hands CUDA the place in its list, and not the number
            gpu = replace(gpu, own=gpu.ordinal in own, unusable=hidden)
        gpus.append(gpu)
    causes = dict.fromkeys(gpu.unusable for gpu in gpus)
    obstacle = " ".join(_REMEDIES[cause] for cause in causes if cause in _REMEDIES)
    if gpus and not physical and _LATE not in causes:
        cause = "Its CUDA libraries did not load, or do not fit the driver"
        if not tf.test.is_built_with_cuda():
            cause = "This TensorFlow was built without CUDA"
        obstacle = (
            f"The driver shows {count(len(gpus))}, but TensorFlow sees none. {cause}. "
            "Type `pip install 'tensorflow[and-cuda]'`, and `tfmulti doctor` if that does not help."
        )
    return replace(found, gpus=tuple(gpus), obstacle=obstacle)


def _grows(device: tf.config.PhysicalDevice) -> bool:
    forced = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true"
    return forced or bool(tf.config.experimental.get_memory_growth(device))


def _without_this_process(gpu: Gpu, filled: bool) -> Gpu:
    """Once TensorFlow has started it shows in the readings, and must not make a GPU look busy."""
    mine = [process for process in gpu.processes if process.pid == os.getpid()]
    others = tuple(process for process in gpu.processes if process not in mine)
    if mine and mine[0].memory is not None and gpu.memory_used is not None:
        used = max(gpu.memory_used - mine[0].memory, 0)
        return replace(gpu, processes=others, memory_used=used, load=gpu.load if others else 0)
    if mine or filled:  # in a container, NVML does not know this process by its pid
        return replace(gpu, processes=others if mine else (), memory_used=None)
    return gpu


def _matched(physical: Mapping[int, tf.config.PhysicalDevice]) -> Inventory:
    """The GPUs inside CUDA_VISIBLE_DEVICES, each with the number that TensorFlow has for it."""
    gpus, warnings = survey.read_gpus()
    mask, initial_mask = os.environ.get(survey.VISIBLE_DEVICES), _initial_mask()
    ordered = survey.in_cuda_order(gpus, exact=survey.has_numbers(mask))
    expected = numbering.inventory(gpus, ordered, mask)
    inside = numbering.only_visible(ordered, mask)[0] if gpus else []
    actual = _from_driver(physical, gpus)
    if physical and not actual:
        guesses = [inside, numbering.only_visible(ordered, initial_mask)[0], ordered]
        actual = _guessed(physical, guesses)
        if actual and (mask is None or survey.has_numbers(mask)):
            unchanged = actual == inside
            actual = numbering.by_name(actual, _names(physical), ordered)
            inside = actual if unchanged else inside
    if physical and not (gpus and actual):
        return replace(_unmonitored(physical, mask, initial_mask), warnings=warnings)
    if mask is not None and mask == initial_mask and actual:
        inside = actual  # CUDA's own reading of the variable beats ours
    found = numbering.numbered(gpus, inside, mask, warnings + expected.warnings)
    ordinals = {(actual[ordinal].index, actual[ordinal].uuid): ordinal for ordinal in physical}
    read = actual or not numbering.only_visible(ordered, initial_mask)[0]  # else CUDA never loaded
    late = mask != initial_mask and read and actual != inside
    matched = []
    for gpu in found.gpus:
        ordinal = ordinals.get((gpu.index, gpu.uuid))
        missing = "" if ordinal is not None else _LATE if late else _UNLISTED
        matched.append(replace(gpu, ordinal=ordinal, unusable=gpu.unusable or missing))
    return replace(found, gpus=tuple(matched))


def _initial_mask() -> str | None:
    """CUDA_VISIBLE_DEVICES as it was when this process started."""
    return psutil.Process().environ().get(survey.VISIBLE_DEVICES)


def _from_driver(
    physical: Mapping[int, tf.config.PhysicalDevice], gpus: Sequence[Gpu]
) -> list[Gpu]:
    by_uuid = {gpu.uuid[4:]: gpu for gpu in gpus}
    driver = cuda.devices() if physical else ()
    if len(driver) <= max(physical, default=0) or any(d.uuid not in by_uuid for d in driver):
        return []
    return [by_uuid[device.uuid] for device in driver]


def _guessed(
    physical: Mapping[int, tf.config.PhysicalDevice], guesses: Sequence[list[Gpu]]
) -> list[Gpu]:
    """Where the driver cannot be asked: the first list that is as long as TensorFlow's."""
    size = max(physical) + 1
    exact = [guess for guess in guesses if len(guess) == size]
    longer = [guess for guess in guesses if len(guess) > size]
    return next(iter(exact + longer), [])


def _names(physical: Mapping[int, tf.config.PhysicalDevice]) -> dict[int, str]:
    details = {
        i: tf.config.experimental.get_device_details(device) for i, device in physical.items()
    }
    return {i: found["device_name"] for i, found in details.items() if "device_name" in found}


def _unmonitored(
    physical: Mapping[int, tf.config.PhysicalDevice], mask: str | None, initial_mask: str | None
) -> Inventory:
    """Without NVML there is only TensorFlow's list."""
    names, driver = _names(physical), cuda.devices()
    gpus = [
        Gpu(
            i,
            uuid=f"GPU-{driver[i].uuid}" if i < len(driver) else "",
            name=names.get(i, "GPU"),
            number=i,
            ordinal=i,
            monitored=False,
        )
        for i in physical
    ]
    if mask is None or initial_mask is not None:
        return Inventory(tuple(gpus), mask)
    inside, _ = numbering.only_visible(gpus, mask)
    if len(gpus) <= len([entry for entry in mask.split(",") if entry.strip() not in ("", "-1")]):
        return Inventory(tuple(gpus), mask)
    # TensorFlow lists more GPUs than the variable names, so it was set too late to be read.
    renumbered = tuple(replace(gpu, number=place) for place, gpu in enumerate(inside))
    return Inventory(renumbered, mask, tuple(gpu for gpu in gpus if gpu not in inside))
