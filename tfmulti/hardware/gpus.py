"""What is known about a GPU, and whether that makes it free."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from tfmulti.log import counted

BUSY_LOAD = 20  # percent
BUSY_MEMORY = 0.25
GIB = 2**30


def printable(text: str) -> str:
    """Text that is safe on a terminal: control characters are spelled out."""
    return "".join(c if unicodedata.category(c)[0] != "C" else repr(c)[1:-1] for c in text)


@dataclass(frozen=True)
class Process:
    """A program that uses a GPU or claims it. In a container only its pid may be known."""

    pid: int | None
    user: str = ""
    command: str = ""
    memory: int | None = None

    def __str__(self) -> str:
        who = "an unknown process" if self.pid is None else f"pid {self.pid}"
        command = self.command if len(self.command) <= 60 else f"{self.command[:57]}..."
        return printable(
            who + (f" ({command})" if command else "") + (f" of {self.user}" if self.user else "")
        )


@dataclass(frozen=True)
class Gpu:
    """One GPU or MIG instance. A reading that the driver does not give is None."""

    index: int  # nvidia-smi's number
    uuid: str = ""
    name: str = "GPU"
    load: int | None = None  # percent
    memory_used: int | None = None  # bytes
    memory_total: int | None = None
    capability: tuple[int, int] | None = None
    processes: tuple[Process, ...] = ()
    exclusive: bool = False  # the driver admits one process at a time
    parent: str = ""  # for a MIG instance, the UUID of its GPU
    number: int = 0  # what users type: `index`, or the place in CUDA_VISIBLE_DEVICES
    ordinal: int | None = None  # CUDA's number, as in /physical_device:GPU:N
    unusable: str = ""  # why this process cannot have the GPU at all
    holder: Process | None = None  # another job's claim
    own: bool = False  # this job has the GPU already
    monitored: bool = True  # False when there is no NVML to ask

    @property
    def partitioned(self) -> str:
        """For a MIG instance, its GPU's UUID. All instances of unknown GPUs give one answer."""
        is_instance = self.uuid.startswith("MIG-") or " MIG " in self.name
        return self.parent or ("unknown" if is_instance else "")

    @property
    def memory_share(self) -> float | None:
        if self.memory_used is None or not self.memory_total:
            return None
        return self.memory_used / self.memory_total

    @property
    def busy(self) -> bool:
        """Whether a program uses the GPU or has filled it, or the driver cannot rule that out."""
        if not self.monitored:
            return False
        missing = [self.load, self.memory_share].count(None)
        return (
            (self.load or 0) >= BUSY_LOAD
            or (self.memory_share or 0) >= BUSY_MEMORY
            or missing == 2
            or (bool(self.processes) and (missing == 1 or self.exclusive))
        )

    @property
    def free(self) -> bool:
        return not self.unusable and (self.own or not (self.holder or self.busy))

    @property
    def state(self) -> str:
        if self.unusable:
            return f"unusable: {self.unusable}"
        if self.own:
            return "held by this job"
        if self.holder:
            return f"claimed by {self.holder}"
        if not self.busy:
            return "free"
        load = "load unknown" if self.load is None else f"{self.load}% load"
        memory = "memory unknown" if self.memory_share is None else f"{self.memory} used"
        users = f", by {', '.join(map(str, self.processes))}" if self.processes else ""
        return f"busy: {load}, {memory}{users}"

    @property
    def memory(self) -> str:
        if self.memory_used is None or not self.memory_total:
            return "unknown"
        return f"{self.memory_used / GIB:.1f} of {self.memory_total / GIB:.0f} GiB"


@dataclass(frozen=True)
class Inventory:
    """The GPUs that a process may choose among."""

    gpus: tuple[Gpu, ...] = ()
    mask: str | None = None  # CUDA_VISIBLE_DEVICES
    hidden: tuple[Gpu, ...] = ()  # the GPUs outside the mask
    obstacle: str = ""  # what keeps this process from some GPUs, and what to do about it
    warnings: tuple[str, ...] = ()  # for everyone who did not ask for the CPU


def may_be_siblings(partitioned: Iterable[str]) -> bool:
    """Whether two GPUs with these values of `Gpu.partitioned` may be instances of one."""
    parents = [parent for parent in partitioned if parent]
    return len(set(parents)) < len(parents) or (len(parents) > 1 and "unknown" in parents)


def numbers(gpus: Iterable[Gpu]) -> str:
    return ", ".join(str(gpu.number) for gpu in gpus)


def count(gpus: int) -> str:
    return counted(gpus, "GPU")


def listing(gpus: Iterable[Gpu]) -> str:
    """One indented line for each GPU, each after a line break."""
    return "".join(f"\n  {gpu.number}  {gpu.state}" for gpu in gpus)
