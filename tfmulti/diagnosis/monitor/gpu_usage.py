"""Read the load and memory of a few GPUs, often and cheaply."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Sequence

import pynvml

from tfmulti.hardware.gpus import Gpu
from tfmulti.input.stopwatch import Totals

_PERIOD = 0.5  # seconds; the driver itself averages load over 1/6 to 1 s
_COST = 0.005  # the most of the time that reading may take


@dataclasses.dataclass(frozen=True)
class GpuUse:
    """A GPU over some time. What the driver does not report is None."""

    index: int  # nvidia-smi's number
    load: float | None  # the mean, as a fraction
    memory: int | None  # the most bytes in use
    memory_total: int | None


class Gauges:
    """Readings of `gpus`, taken on the caller's thread."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._gpus = gpus
        self._handles = []
        self._due = time.perf_counter() + _PERIOD
        self.readings: list[list[tuple[float | None, int | None]]] = []
        if gpus:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._handles = [pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid) for gpu in gpus]

    def postpone(self) -> None:
        """The GPUs were idle for a reason that is not the steps', so let that pass."""
        self._due = time.perf_counter() + _PERIOD

    def after(self, lap: Totals) -> None:
        """After each call of a step."""
        if lap.first_times:
            self.postpone()
        else:
            self.read()

    def read(self, *, now: bool = False) -> None:
        began = time.perf_counter()
        if self._handles and (now or began >= self._due):
            self.readings.append([_reading(handle) for handle in self._handles])
            self._due = began + max(_PERIOD, (time.perf_counter() - began) / _COST)

    def use(self, since: int = 0) -> tuple[GpuUse, ...]:
        """Each GPU over the readings from number `since` on."""
        found = []
        for gpu, column in zip(self._gpus, zip(*self.readings[since:], strict=True), strict=False):
            loads = [load for load, _ in column if load is not None]
            memory = max((used for _, used in column if used is not None), default=None)
            load = statistics.fmean(loads) if loads else None
            found.append(GpuUse(gpu.index, load, memory, gpu.memory_total))
        return tuple(found)

    def thin(self) -> None:
        """Keep a run of weeks from filling the memory."""
        if len(self.readings) > 10_000:
            del self.readings[::2]

    def close(self) -> None:
        if self._handles:
            self._handles = []
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()


def _reading(handle: object) -> tuple[float | None, int | None]:
    load = used = None
    with contextlib.suppress(pynvml.NVMLError):
        load = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    with contextlib.suppress(pynvml.NVMLError):
        used = pynvml.nvmlDeviceGetMemoryInfo(handle).used
    return load, used
