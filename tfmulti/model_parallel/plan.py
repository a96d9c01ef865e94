"""Decide where to cut. Nothing here touches a model or a device."""

import dataclasses
import difflib
import itertools
from collections.abc import Sequence

import numpy as np
from rich.filesize import decimal

from tfmulti.errors import RequestError
from tfmulti.tables import Table, Tabular

_UNEVEN = 1.5  # times a device's even share
_NEGLIGIBLE = 1 << 20  # bytes


@dataclasses.dataclass(frozen=True)
class Unit:
    """One call of a layer: the smallest thing that is placed."""

    path: tuple[str, ...]  # the names of the models around it, then its own
    anchor: int  # the unit that it has to run beside: the first to use its weights, or itself
    parameters: int = 0
    weight_bytes: int = 0
    optimizer_bytes: int = 0  # slots and gradients
    activation_bytes: int = 0

    @property
    def bytes(self) -> int:
        return self.weight_bytes + self.optimizer_bytes + self.activation_bytes


@dataclasses.dataclass(frozen=True)
class Stage:
    """What one device holds."""

    device: str
    layers: tuple[str, ...]
    parameters: int
    weight_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    bytes: int


@dataclasses.dataclass(frozen=True)
class SplitPlan(Tabular):
    """The stages of a split model. Prints as a table."""

    stages: tuple[Stage, ...]
    batch_size: int
    micro_batches: int

    def table(self) -> Table:
        right = ("Count", "Parameters", "Weights", "Optimizer", "Activations", "Total")
        rows = []
        for stage in self.stages:
            ends = " to ".join(stage.layers[:1] + stage.layers[1:][-1:])
            sizes = (stage.weight_bytes, stage.optimizer_bytes, stage.activation_bytes, stage.bytes)
            counts = (len(stage.layers), f"{stage.parameters:,}")
            rows.append(
                (stage.device.removeprefix("/device:"), ends, *counts, *map(decimal, sizes))
            )
        note = f"Estimated for batch_size={self.batch_size}, micro_batches={self.micro_batches}."
        return Table(("Device", "Layers", *right), rows, right, notes=[note])


def balanced_cuts(units: Sequence[Unit], devices: int) -> list[int]:
    """The first unit of each stage after the first, for the least memory on the fullest device."""
    costs = dict.fromkeys(sorted({unit.anchor for unit in units}), 0)
    for unit in units:
        costs[unit.anchor] += unit.bytes
    anchors = list(costs)
    return [anchors[i] for i in partition(list(costs.values()), min(devices, len(costs)))]


def outsized(units: Sequence[Unit], devices: int) -> Unit | None:
    """The layer whose weights and optimizer's state alone far exceed a device's even share."""
    largest = max(units, key=lambda unit: unit.weight_bytes + unit.optimizer_bytes)
    own = largest.weight_bytes + largest.optimizer_bytes
    share = sum(unit.bytes for unit in units) / devices
    return largest if own > max(_UNEVEN * share, _NEGLIGIBLE) else None


def partition(costs: Sequence[int], parts: int) -> list[int]:
    """Where to cut `costs` into `parts` runs: the smallest largest sum, and then the most even."""
    edges = np.concatenate([[0], np.cumsum(costs, dtype="float64")])
    count = len(edges)

    # `best[j]` is the score of the best way to cut the first j costs into the runs made so far.
    best = np.array([0] + [np.inf] * (count - 1))
    for _ in range(parts):
        scores = (np.maximum(best[:j], edges[j] - edges[:j]).min() for j in range(1, count))
        best = np.array([np.inf, *scores])
    limit = best[-1]

    best = np.array([0] + [np.inf] * (count - 1))
    starts = np.zeros((parts, count), int)
    for part in range(parts):
        before, best = best, np.full(count, np.inf)
        for j in range(1, count):
            sums = edges[j] - edges[:j]
            squares = np.where(sums <= limit, before[:j] + sums**2, np.inf)
            starts[part, j], best[j] = squares.argmin(), squares.min()

    cuts = [count - 1]
    for part in range(parts - 1, 0, -1):
        cuts.append(int(starts[part, cuts[-1]]))
    return cuts[:0:-1]


def named_cuts(units: Sequence[Unit], names: Sequence[str]) -> list[int]:
    """The first unit of each of the layers or nested models in `names`, in the model's order."""
    cuts: dict[int, str] = {}
    for name in names:
        cut = _find(units, name)
        if cut == 0:
            raise RequestError(
                f"Cannot cut at {name!r}: the model starts there, so the first device would get "
                "nothing. Name the first layer of each stage after the first."
            )
        if cut in cuts:
            raise RequestError(
                f"at= has {cuts[cut]!r} and {name!r}, which are the same cut. Drop one."
            )
        cuts[cut] = name
    for start, stop in itertools.pairwise([*sorted(cuts), len(units)]):
        if all(unit.anchor < start for unit in units[start:stop]):
            raise RequestError(
                f"Cannot cut at {cuts[start]!r}: every layer of that stage shares weights with an "
                "earlier stage, and has to run there. Name another layer."
            )
    return sorted(cuts)


def _find(units: Sequence[Unit], name: str) -> int:
    first: dict[str, int] = {}
    for index, unit in enumerate(units):
        for depth in range(len(unit.path)):
            first.setdefault("/".join(unit.path[: depth + 1]), index)
    matches = [name] if name in first else [path for path in first if path.endswith(f"/{name}")]
    if len(matches) == 1:
        return first[matches[0]]
    if matches:
        raise RequestError(f"Several layers are named {name!r}. Pass one of: {', '.join(matches)}.")
    known = list(dict.fromkeys(path.rpartition("/")[2] for path in first))
    near = difflib.get_close_matches(name, known) or known[1:6]
    raise RequestError(
        f"Cannot cut at {name!r}: the model calls no layer of that name, leaving aside its inputs "
        f"and the insides of custom layers. Some that it does call: {', '.join(near or known)}.\n"
        "model.summary(expand_nested=True) lists them all."
    )


def assign(units: Sequence[Unit], cuts: Sequence[int], devices: Sequence[str]) -> list[str]:
    """The device of each unit."""
    return [devices[sum(cut <= unit.anchor for cut in cuts)] for unit in units]


def stages(units: Sequence[Unit], homes: Sequence[str]) -> tuple[Stage, ...]:
    """Add up the units of each device."""
    found = []
    for device in dict.fromkeys(homes):
        own = [unit for unit, home in zip(units, homes, strict=True) if home == device]
        stage = Stage(
            device,
            layers=tuple(dict.fromkeys("/".join(unit.path) for unit in own)),
            parameters=sum(unit.parameters for unit in own),
            weight_bytes=sum(unit.weight_bytes for unit in own),
            optimizer_bytes=sum(unit.optimizer_bytes for unit in own),
            activation_bytes=sum(unit.activation_bytes for unit in own),
            bytes=sum(unit.bytes for unit in own),
        )
        found.append(stage)
    return tuple(found)
