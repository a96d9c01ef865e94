"""A scope's devices as a mesh with named axes. They are numbered over all workers."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from tfmulti.aliases import Array


@dataclasses.dataclass(frozen=True)
class Axis:
    """The devices that differ only in their place along it form a *line*, and communicate."""

    lines: tuple[tuple[int, ...], ...]
    name: str = dataclasses.field(default="batch", compare=False)

    @classmethod
    def of_all(cls, devices: int) -> "Axis":
        return cls((tuple(range(devices)),))

    @property
    def size(self) -> int:
        return len(self.lines[0])

    @property
    def has_all(self) -> bool:
        """Whether all devices are in one line."""
        return len(self.lines) == 1

    def line(self, device: int) -> tuple[int, ...]:
        return self._by_device[device]

    def place(self, device: int) -> int:
        return self._by_device[device].index(device)

    @functools.cached_property
    def _by_device(self) -> dict[int, tuple[int, ...]]:
        return {device: line for line in self.lines for device in line}


@dataclasses.dataclass(frozen=True)
class Grid:
    """The axes that have several devices. A batch is divided along `batch`, which comes last."""

    axes: tuple[Axis, ...]
    batch: Axis | None

    @classmethod
    def flat(cls, devices: int) -> "Grid":
        """All devices share the batch."""
        axis = Axis.of_all(devices)
        return cls((axis,), axis)

    @classmethod
    def of(cls, devices: Array, names: Sequence[str], batch: str) -> "Grid":
        """For an array of device numbers that has an axis for each name."""
        axes = []
        for index, (name, size) in enumerate(zip(names, devices.shape, strict=True)):
            lines = np.moveaxis(devices, index, -1).reshape(-1, size).tolist()
            axes += [Axis(tuple(sorted(map(tuple, lines))), name)] if size > 1 else []
        axes.sort(key=lambda axis: axis.name == batch)
        return cls(tuple(axes), axes[-1] if axes and axes[-1].name == batch else None)

    @property
    def devices(self) -> int:
        return len(self.axes[0].lines) * self.axes[0].size

    @property
    def is_flat(self) -> bool:
        return self == Grid.flat(self.devices)
