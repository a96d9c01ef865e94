"""What a monitored `fit` spent its time on, and what to change. Pure functions."""

import dataclasses
from typing import Literal

from tfmulti.diagnosis.gauges import CardUse
from tfmulti.hardware.cards import GIB
from tfmulti.tables import Table, Tabular

Bottleneck = Literal["input", "compute", "communication", "overhead"]

STARVED = 0.3  # of the time
COMPUTING, COMMUNICATING = 0.4, 0.25  # of a step
FEW_STEPS = 5


@dataclasses.dataclass(frozen=True)
class Report(Tabular):
    """`Monitor.report`. The four shares are fractions of the training time, and add up to 1."""

    examples_per_second: float
    input_wait: float
    compute: float
    communication: float
    overhead: float
    callbacks: float  # the part of `overhead` that passed between steps
    steps: int  # those that were measured
    batch_size: int
    devices: int
    shared: bool = False  # the devices are cuts of one processor
    split: bool = False
    idle_devices: int = 0  # that the process has, and the model does not use
    cards: tuple[CardUse, ...] = ()

    @property
    def bottleneck(self) -> Bottleneck:
        if self.input_wait >= STARVED:
            return "input"
        step = (self.compute + self.communication + self.overhead) or 1.0
        if self.communication >= COMMUNICATING * step:
            return "communication"
        return "compute" if self.compute >= COMPUTING * step else "overhead"

    @property
    def advice(self) -> str:
        larger = (
            f"Raise the batch size from {self.batch_size}: tfmulti.find_batch_size gives the "
            "limit, and tfmulti.scaled_learning_rate the rate to go with it."
        )
        if self.bottleneck == "input":
            return (
                f"Training waits for input {self.input_wait:.0%} of the time, so more devices "
                "will not help. Give `map` num_parallel_calls=tf.data.AUTOTUNE, add .cache() and "
                ".prefetch(), or move preprocessing to the devices with tfmulti.offload(dataset)."
            )
        if self.bottleneck == "communication":
            return (
                "The gradients are large for so few rows, and keeping the devices in step takes "
                f"{self.communication:.0%} of the time. {larger} Or use fewer devices."
            )
        if self.bottleneck == "compute":
            more = "Use more cards" if not self.split else "Raise micro_batches"
            return (
                f"The time goes into computing. {more}, or mixed precision with "
                'tfmulti.scope(dtype="fp16"). `tfmulti bench` measures what more cards give.'
            )
        if self.callbacks >= STARVED:
            return (
                f"Callbacks take {self.callbacks:.0%} of the time, between steps. Have them run "
                "once an epoch, or pass verbose=2 if it is the progress bar."
            )
        other = "Or use fewer devices." if self.devices > 1 else "Or raise steps_per_execution."
        return f"The batches are too small: most of a step is its fixed cost. {larger} {other}"

    def table(self) -> Table:
        rows = [
            ("Examples a second", f"{self.examples_per_second:,.0f}"),
            ("Waiting for input", f"{self.input_wait:.0%}"),
            ("Compute", f"{self.compute:.0%}"),
            ("Communication", f"{self.communication:.0%}"),
            ("Overhead", f"{self.overhead:.0%}"),
        ]
        for card in self.cards:
            if card.load is not None:
                rows.append((f"GPU {card.index} load", f"{card.load:.0%}"))
            if card.memory is not None and card.memory_total:
                memory = f"{card.memory / GIB:.1f} of {card.memory_total / GIB:.0f} GiB"
                rows.append((f"GPU {card.index} memory", memory))
        notes = [f"Bottleneck: {self.bottleneck}. {self.advice}"]
        if self.idle_devices:
            notes.append(
                f"The model is in no scope, so it used 1 of {self.idle_devices + 1} devices. "
                "Build it inside `with tfmulti.scope():`."
            )
        if self.shared:
            notes.append("These logical devices share one processor, so they add no speed.")
        if self.steps < FEW_STEPS:
            notes.append("So few steps say little. Train for longer.")
        where = "1 device" if self.devices == 1 else f"{self.devices} devices"
        title = f"{self.steps:,} steps of {self.batch_size:,} rows on {where}"
        return Table(("Measure", "Value"), rows, right=("Value",), title=title, notes=notes)
