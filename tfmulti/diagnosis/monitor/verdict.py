"""What a monitored run spent its time on, and which part is the bottleneck. Pure functions."""

import dataclasses
from typing import Literal

from tfmulti.diagnosis.monitor import advice
from tfmulti.diagnosis.monitor.advice import Setup
from tfmulti.diagnosis.monitor.gpu_usage import GpuUse
from tfmulti.hardware.gpus import GIB
from tfmulti.log import counted
from tfmulti.tables import Table, Tabular

Bottleneck = Literal["input", "compute", "communication", "overhead"]

NOTABLE = 0.25  # of the time: a share that gets advice even if another is larger
FEW_STEPS = 5

_FIXED = "fixed cost of steps"


@dataclasses.dataclass(frozen=True)
class Report(Tabular):
    """`Monitor.report`. The four shares are of the time after start-up, and add up to 1."""

    examples_per_second: float
    input_wait: float
    compute: float
    communication: float
    overhead: float
    callbacks: float  # a part of `overhead`; in a hand-written loop, its code between steps
    steps: int  # those that were measured
    batch_size: int
    devices: int
    shared: bool = False  # they are logical devices on one processor
    split: bool = False
    idle_devices: int = 0  # that the process has, and the model does not use
    cards: tuple[GpuUse, ...] = ()
    validation: float = 0.0  # these three are further parts of `overhead`
    checkpoints: float = 0.0
    between_epochs: float = 0.0
    slowest_callback: str | None = None  # such as "Plotter.on_epoch_end"
    seconds: float = 0.0  # with the start-up
    startup_seconds: float = 0.0
    _setup: Setup = dataclasses.field(default_factory=Setup, repr=False)

    @property
    def bottleneck(self) -> Bottleneck:
        """The largest of the four shares."""
        shares = self._shares()
        return max(shares, key=shares.__getitem__)

    @property
    def advice(self) -> str:
        """What to change for the bottleneck, and then for any other large share."""
        shares = {str(name): share for name, share in self._shares().items() if name != "overhead"}
        shares |= self._overheads()
        first = self._cause()
        others = [name for name in shares if name != first and shares[name] >= NOTABLE]
        causes = [first, *sorted(others, key=shares.__getitem__, reverse=True)]
        if {"communication", _FIXED} <= set(causes):  # a larger batch is the remedy for both
            causes.remove(max("communication", _FIXED, key=causes.index))
        return " ".join(self._advise(name, shares[name]) for name in causes)

    def table(self) -> Table:
        rows = [
            ("Examples a second", f"{self.examples_per_second:,.0f}"),
            ("Waiting for input", f"{self.input_wait:.0%}"),
            ("Compute", f"{self.compute:.0%}"),
            ("Communication", f"{self.communication:.0%}"),
            ("Overhead", f"{self.overhead:.0%}"),
        ]
        parts = {name: share for name, share in self._overheads().items() if share >= 0.005}
        if set(parts) - {_FIXED}:
            rows += [(f"- {name}", f"{share:.0%}") for name, share in parts.items()]
        for gpu in self.cards:
            if gpu.load is not None:
                rows.append((f"GPU {gpu.index} load", f"{gpu.load:.0%}"))
            if gpu.memory is not None and gpu.memory_total:
                memory = f"{gpu.memory / GIB:.1f} of {gpu.memory_total / GIB:.0f} GiB"
                rows.append((f"GPU {gpu.index} memory", memory))
        where = counted(self.devices, "device")
        title = f"{self.steps:,} steps of {self.batch_size:,} examples on {where}"
        return Table(("Measure", "Value"), rows, ("Value",), title, self._notes())

    def _shares(self) -> dict[Bottleneck, float]:
        return {
            "input": self.input_wait,
            "compute": self.compute,
            "communication": self.communication,
            "overhead": self.overhead,
        }

    def _overheads(self) -> dict[str, float]:
        named = {
            "validation": self.validation,
            "checkpoints": self.checkpoints,
            "the loop's own code" if self._setup.is_loop else "callbacks": self.callbacks,
            "between epochs": self.between_epochs,
        }
        return {_FIXED: max(self.overhead - sum(named.values()), 0.0), **named}

    def _cause(self) -> str:
        parts = self._overheads()
        is_overhead = self.bottleneck == "overhead"
        return max(parts, key=parts.__getitem__) if is_overhead else self.bottleneck

    def _advise(self, cause: str, share: float) -> str:
        setup = self._setup
        for_input = advice.for_input(setup) if cause == "input" else ""  # it traces the maps
        subject, remedy = {
            "input": ("Training waits for input", for_input),
            "compute": ("Computing takes", advice.for_compute(setup, is_split=self.split)),
            "communication": (
                "Keeping the devices in step takes",
                advice.for_communication(setup, self.batch_size),
            ),
            _FIXED: (
                "The fixed cost of each step takes",
                advice.for_fixed_cost(setup, self.batch_size, self.devices),
            ),
            "validation": ("Validation takes", advice.VALIDATION),
            "checkpoints": ("Checkpoints take", advice.CHECKPOINTS),
            "callbacks": ("Callbacks take", advice.for_callback(self.slowest_callback)),
            "the loop's own code": ("The code between steps takes", advice.OWN_CODE),
            "between epochs": ("Starting and ending epochs takes", advice.EPOCHS),
        }[cause]
        return f"{subject} {share:.0%} of the time. {remedy}"

    def _notes(self) -> list[str]:
        detail = f" ({self._cause()})" if self.bottleneck == "overhead" else ""
        notes = [f"Bottleneck: {self.bottleneck}{detail}. {self.advice}"]
        if self.startup_seconds >= 0.1 * self.seconds > 0:
            notes.append(
                f"Starting up, mostly tracing and compiling, took {self.startup_seconds:.1f} s of "
                f"{self.seconds:.1f} s. The shares leave it out, since a longer run does not "
                "repeat it."
            )
        if self.idle_devices:
            notes.append(
                f"The model is in no scope, so it used 1 of {self.idle_devices + 1} devices. "
                "Build it inside `with tfmulti.scope():`."
            )
        if self.shared:
            notes.append("These logical devices share one processor, so they add no speed.")
        if self.steps < FEW_STEPS:
            notes.append("So few steps say little. Train for longer.")
        return notes
