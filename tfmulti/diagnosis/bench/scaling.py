"""What a benchmark's measurements say. Pure functions."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from tfmulti.log import counted
from tfmulti.tables import Table, Tabular

GAIN = 1.1  # less than this is not worth another device or another batch size
CROWDED = 0.25  # of the CPU
STARVED = 0.7  # of the speed on replayed input


@dataclasses.dataclass(frozen=True)
class Point:
    """Examples a second in each timed window, on the script's input and on one batch replayed."""

    devices: int
    batch_size: int
    real: Sequence[float]
    replayed: Sequence[float]
    steps_per_execution: int = 1
    others: float = 0.0  # the share of the CPU that other programs used meanwhile

    @property
    def speed(self) -> float:
        return statistics.median(self.real)


@dataclasses.dataclass(frozen=True)
class Skipped:
    """A measurement that could not be made."""

    devices: int
    batch_size: int
    reason: str

    def __str__(self) -> str:
        return f"Not measured: batch {self.batch_size} on {_devices(self.devices)}: {self.reason}"


@dataclasses.dataclass(frozen=True)
class Figure:
    """A median, and half the range around it."""

    value: float
    spread: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Figure":
        return cls(statistics.median(samples), (max(samples) - min(samples)) / 2)

    def over(self, other: "Figure") -> "Figure":
        ratio = self.value / other.value
        return Figure(
            ratio, ratio * math.hypot(self.spread / self.value, other.spread / other.value)
        )

    def text(self, style: str) -> str:
        return f"{self.value:{style}} +/- {self.spread:{style}}"


def _devices(count: int) -> str:
    return counted(count, "device")


@dataclasses.dataclass(frozen=True)
class Scaling(Tabular):
    """The result of `tfmulti bench`. Every batch size in `points` has a point on one device."""

    script: str
    batch_size: int  # the script's own
    points: tuple[Point, ...]
    skipped: tuple[Skipped, ...] = ()
    processor: str = "GPU"
    shared: bool = False
    scoped: bool = True
    is_loop: bool = False  # of `tfmulti.step` calls

    @property
    def label(self) -> str:
        if self.shared:
            return f"logical {self.processor} devices sharing one processor"
        return "GPUs" if self.processor == "GPU" else "the CPU"

    @property
    def sizes(self) -> list[int]:
        return sorted({point.batch_size for point in self.points})

    def at(self, size: int) -> list[Point]:
        return sorted((p for p in self.points if p.batch_size == size), key=lambda p: p.devices)

    def figures(self, point: Point, source: str) -> dict[str, Figure]:
        """For "real" or "replayed" input, against one device at the same batch size."""
        speed = Figure.of(getattr(point, source))
        gain = speed.over(Figure.of(getattr(self.at(point.batch_size)[0], source)))
        gain = gain if point.devices > 1 else Figure(1, 0)
        efficiency = gain.over(Figure(point.devices, 0))
        return {"examples_per_second": speed, "speedup": gain, "efficiency": efficiency}

    def best(self, size: int) -> Point:
        """More devices must win by a margin and by more than the noise, and be real ones."""
        best, *others = self.at(size)
        for point in () if self.shared else others:
            best = point if _beats(point, best) else best
        return best

    @property
    def chosen(self) -> Point:
        """The best point at the script's batch size, or at the nearest that was measured."""
        return self.best(min(self.sizes, key=lambda size: abs(math.log(size / self.batch_size))))

    @property
    def starved(self) -> Point | None:
        """The point at that batch size that its input holds back, if one does."""
        point = max(self.at(self.chosen.batch_size), key=lambda p: statistics.median(p.replayed))
        fastest = max(other.speed for other in self.at(point.batch_size))
        slow = fastest < STARVED * statistics.median(point.replayed)
        return point if slow and max(point.real) < min(point.replayed) else None

    def advice(self) -> list[str]:
        chosen = self.chosen
        line = f"Use {_devices(chosen.devices)} at batch {chosen.batch_size}: "
        if chosen.devices > 1:
            line += f"{self.figures(chosen, 'real')['speedup'].value:.2f} times as fast as one."
        elif self.shared:
            line += (
                "logical devices share one processor, so they cannot show what more GPUs would "
                "give. For that, run bench on two or more GPUs."
            )
        elif len(self.at(chosen.batch_size)) > 1:
            line += "more are not clearly faster."
        else:
            line += "no more were measured."
        lines = [line]
        if (others := max(point.others for point in self.points)) >= CROWDED:
            lines.append(
                f"Other programs used up to {others:.0%} of the CPU meanwhile, which can outweigh "
                "these differences. Measure again when the machine is quiet."
            )
        if chosen.devices > 1 and not self.scoped:
            lines.append("For that, build the model inside `with tfmulti.scope():`.")
        if point := self.starved:
            gain = statistics.median(point.replayed) / point.speed
            own = ", or the loop's own code," if self.is_loop else ""
            lines.append(
                f"The input{own} is the bottleneck: replayed input is {gain:.1f} times as fast on "
                f"{_devices(point.devices)}. Add tfmulti.Monitor() to the callbacks for advice "
                "on this pipeline."
            )
        larger = [self.best(size) for size in self.sizes if size > chosen.batch_size]
        fastest = max(larger, key=lambda point: point.speed, default=chosen)
        if _beats(fastest, chosen):
            lines.append(
                f"Batch {fastest.batch_size} on {_devices(fastest.devices)} is "
                f"{fastest.speed / chosen.speed:.1f} times as fast as that. It changes what is "
                "learned, so adjust the rate with tfmulti.scaled_learning_rate."
            )
        return lines

    def table(self) -> Table:
        headings = ("Batch", "Devices", "Input", "Examples/s", "Speed-up", "Efficiency")
        rows = []
        for point in (point for size in self.sizes for point in self.at(size)):
            for source in ("real", "replayed"):
                speed, gain, efficiency = self.figures(point, source).values()
                cells = [speed.text(",.0f" if speed.value >= 100 else ".1f"), "1.00", "100%"]
                if point.devices > 1:
                    cells[1:] = gain.text(".2f"), efficiency.text(".0%")
                rows.append((point.batch_size, point.devices, source, *cells))
        baseline = f"One device is {'a plain tf.function' if self.is_loop else 'plain Keras'}"
        grouped = [p for p in self.points if p.devices == 1 and p.steps_per_execution > 1]
        if grouped:
            where = ", ".join(str(point.batch_size) for point in grouped)
            baseline += (
                f", with steps_per_execution={grouped[0].steps_per_execution} at batch {where}"
            )
        notes = [f"{baseline}.", *map(str, self.skipped)]
        first, *rest = self.advice()
        notes += [f"Recommendation: {first}", *rest]
        right = set(headings) - {"Input"}
        return Table(headings, rows, right, f"{self.script} on {self.label}", notes)

    def record(self) -> dict[str, object]:
        """For JSON."""
        results = []
        for point in self.points:
            for source in ("real", "replayed"):
                row: dict[str, object] = {"devices": point.devices, "batch_size": point.batch_size}
                row["input"] = source
                for name, figure in self.figures(point, source).items():
                    row |= {name: figure.value, f"{name}_spread": figure.spread}
                row["steps_per_execution"] = point.steps_per_execution
                results.append({**row, "samples": getattr(point, source)})
        return {
            "script": self.script,
            "batch_size": self.batch_size,
            "hardware": self.label,
            "shared_processor": self.shared,
            "results": results,
            "skipped": [dataclasses.asdict(skip) for skip in self.skipped],
            "recommendation": {
                "devices": self.chosen.devices,
                "batch_size": self.chosen.batch_size,
                "input_bound": self.starved is not None,
                "text": " ".join(self.advice()),
            },
        }


def _beats(point: Point, other: Point) -> bool:
    gain = Figure.of(point.real).over(Figure.of(other.real))
    return gain.value >= GAIN and gain.value - gain.spread > 1
