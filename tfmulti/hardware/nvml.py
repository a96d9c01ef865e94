"""Read the GPUs from NVIDIA's management library. This takes no memory on any of them."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pynvml

from tfmulti.errors import Error
from tfmulti.hardware.gpus import BUSY_LOAD, GIB, Gpu, Process

# A reading of the load covers up to a second, so these outlast one.
_READINGS, _PAUSE = 4, 0.35


class NvmlError(Error):
    """The library is installed but does not work, as after a driver upgrade with no reboot."""


def read() -> tuple[Gpu, ...]:
    """Every GPU in nvidia-smi's order, with a MIG GPU as its instances; none without a driver."""
    try:
        pynvml.nvmlInit()
        try:
            total = pynvml.nvmlDeviceGetCount()
            for attempt in range(_READINGS):
                time.sleep(_PAUSE if attempt else 0)
                gpus = tuple(gpu for index in range(total) for gpu in _gpus_at(index))
                if not any(map(_is_doubtful, gpus)):
                    break
            return gpus
        finally:
            _ask(pynvml.nvmlShutdown)
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return ()
    except pynvml.NVMLError as error:
        raise NvmlError(f"NVML, the driver's management library, failed: {error}.") from None


def versions() -> tuple[str, str]:
    """The driver's, and that of the newest CUDA that it runs. Empty where NVML does not say."""
    driver = cuda = ""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
        number = pynvml.nvmlSystemGetCudaDriverVersion()
        cuda = f"{number // 1000}.{number % 1000 // 10}"
        pynvml.nvmlShutdown()
    return driver, cuda


def _is_doubtful(gpu: Gpu) -> bool:
    """A driver that has just started clears a GPU's ECC memory, and reports that as load."""
    unused = not gpu.processes and (gpu.memory_used or 0) < GIB
    return unused and (gpu.load or 0) >= BUSY_LOAD


def _ask(query: Callable[..., object], *arguments: object) -> Any:
    """The answer, or None where this GPU or driver does not give one."""
    try:
        return query(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):  # under WSL 2, driver 555 garbles the name
        return None


def _gpus_at(index: int) -> Iterator[Gpu]:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        yield Gpu(index, number=index, unusable=f"the driver refuses it ({error})")
        return
    gpu = _gpu(index, handle)
    mode = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        yield gpu
        return
    slots = range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    instances = [_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots]
    parts = [_gpu(index, instance) for instance in instances if instance is not None]
    yield from [replace(part, parent=gpu.uuid) for part in parts] or [gpu]


def _gpu(index: int, handle: object) -> Gpu:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    mode = _ask(pynvml.nvmlDeviceGetComputeMode, handle)
    running = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
    return Gpu(
        index,
        uuid=_ask(pynvml.nvmlDeviceGetUUID, handle) or "",
        name=_ask(pynvml.nvmlDeviceGetName, handle) or "GPU",
        load=None if rates is None else rates.gpu,
        memory_used=None if memory is None else memory.used,
        memory_total=None if memory is None else memory.total,
        capability=_ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        processes=tuple(_process(entry.pid, entry.usedGpuMemory) for entry in running),
        exclusive=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        number=index,
        unusable="its compute mode is Prohibited"
        if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED
        else "",
    )


def _process(pid: int, memory: int | None) -> Process:
    import psutil  # here, since an idle machine need not pay for the import

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        program, *arguments = process.cmdline() or [process.name()]
        command = " ".join([os.path.basename(program), *arguments])
        return Process(pid, process.username(), command, memory)
    return Process(pid, memory=memory)
