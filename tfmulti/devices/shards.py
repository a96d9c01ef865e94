"""How a variable is divided among the devices, and the shards that this worker holds."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Protocol

import tensorflow as tf

from tfmulti import lifetimes
from tfmulti.compat.strategy import plain_init_scope
from tfmulti.devices.grid import Axis, Grid
from tfmulti.devices.group import HOST, Group

SMALLEST = 1 << 14  # elements. A smaller variable saves less than its transfers cost.
_UNEVEN = 1.125  # how much larger than an even share a shard may be, before another axis is tried
_QUANTIZED = (tf.int8, tf.uint8)  # Keras packs int4 into these

_is_state = contextvars.ContextVar("optimizer state", default=False)
_layout: contextvars.ContextVar["VariableLayout | None"] = contextvars.ContextVar(
    "layout", default=None
)


@dataclasses.dataclass(frozen=True)
class Sharding:
    """The i-th device `along` an axis of the mesh has `counts[i]` entries of the variable's `axis`.

    All counts are equal, except a smaller last.
    """

    axis: int
    counts: tuple[int, ...]
    along: Axis

    def entries(self, device: int) -> slice:
        start = self.along.place(device) * self.counts[0]
        return slice(start, start + self.counts[0])


@dataclasses.dataclass(frozen=True)
class VariableLayout:
    """How a variable lies on a mesh. Along the axes that do not shard it, it is copied."""

    grid: Grid
    shardings: tuple[Sharding, ...] = ()

    def cut(self, whole: tf.Tensor) -> list[tf.Tensor]:
        """The shards of all workers' devices, on the host."""
        with tf.device(HOST):
            return [whole[self._index(n, whole.shape.rank)] for n in range(self.grid.devices)]

    def join(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        """The whole of all workers' devices' shards, on the host."""

        def block(device: int, shardings: Sequence[Sharding]) -> tf.Tensor:
            if not shardings:
                return parts[device]
            first, *others = shardings
            return tf.concat([block(n, others) for n in first.along.line(device)], first.axis)

        with tf.device(HOST):
            return block(0, self.shardings)

    def _index(self, device: int, rank: int) -> tuple[slice, ...]:
        entries = {sharding.axis: sharding.entries(device) for sharding in self.shardings}
        return tuple(entries.get(axis, slice(None)) for axis in range(rank))


def sharding_of(shape: Sequence[int], along: Axis, taken: Collection[int] = ()) -> Sharding | None:
    """It depends on the shape alone, so that a weight and its slots are divided alike.

    The last axis comes first: every device then has a part of each row of an embedding table.
    """
    if math.prod(shape) < SMALLEST:
        return None
    found, devices = {}, along.size
    for axis, length in enumerate(shape):
        most = -(-length // devices)
        if (last := length - most * (devices - 1)) > 0 and axis not in taken:
            excess = max(most * devices / length, _UNEVEN)
            found[excess, -axis] = Sharding(axis, (*[most] * (devices - 1), last), along)
    return found[min(found)] if found else None


def optimizer_state() -> contextlib.AbstractContextManager[None]:
    """The variables that are made or moved in this block are an optimizer's."""
    return lifetimes.holding(_is_state, True)


def is_optimizer_state() -> bool:
    return _is_state.get()


def laid_out(layout: VariableLayout | None) -> contextlib.AbstractContextManager[None]:
    """The variable that is made in this block lies so, and `shard` may divide it further."""
    return lifetimes.holding(_layout, layout)


def is_asked(group: Group) -> bool:
    """Whether a layout or the group's setting covers a variable that is made now."""
    layout = _layout.get()
    return group.replicas > 1 and (bool(layout and layout.shardings) or _is_covered(group))


def wanted(group: Group, variable: tf.Variable) -> VariableLayout | None:
    """How the group would divide such a variable, if at all."""
    if not (is_asked(group) and variable.shape.is_fully_defined()):
        return None
    layout = _layout.get() or VariableLayout(Grid.flat(group.replicas))
    batch, shardings = layout.grid.batch, layout.shardings
    is_weight = variable.dtype.is_floating or variable.dtype in _QUANTIZED
    if _is_covered(group) and is_weight and batch and all(s.along != batch for s in shardings):
        more = sharding_of(tuple(variable.shape), batch, [sharding.axis for sharding in shardings])
        shardings += (more,) if more else ()
    return VariableLayout(layout.grid, shardings) if shardings else None


def _is_covered(group: Group) -> bool:
    return group.settings.shard in (("optimizer", "weights") if _is_state.get() else ("weights",))


class Others(Protocol):
    """The other workers."""

    def read(self, shards: "Shards") -> list[tf.Tensor]:
        """The shards of all workers' devices. The others need not make this call."""


class Shards:
    """One variable's shards on this worker's devices."""

    def __init__(
        self, group: Group, layout: VariableLayout, own: Sequence[tf.Tensor], others: Others | None
    ) -> None:
        self.layout, self._others = layout, others
        self._first = group.worker * len(group.devices)
        self.parts: list[tf.Variable] = []
        for device, part in zip(group.devices, own, strict=True):
            with plain_init_scope(), tf.device(device):
                self.parts.append(tf.Variable(part, trainable=False, name="shard"))

    @property
    def is_local(self) -> bool:
        return self._others is None

    def own(self) -> list[tf.Tensor]:
        """The values of this worker's shards, on the host."""
        with tf.device(HOST):
            return [tf.identity(part) for part in self.parts]

    def read(self) -> tf.Tensor:
        """The whole value, on the host."""
        return self.layout.join(self._others.read(self) if self._others else self.own())

    def equalize(self) -> None:
        """Give this worker's copies of each shard the value of the first."""
        leaders: dict[tuple[int, ...], tf.Variable] = {}
        for device, part in enumerate(self.parts, self._first):
            places = tuple(sharding.along.place(device) for sharding in self.layout.shardings)
            if (leader := leaders.setdefault(places, part)) is not part:
                part.assign(leader, read_value=False)

    def write(self, whole: tf.Tensor) -> None:
        """Only where all shards are this worker's."""
        self.write_own(self.layout.cut(whole))

    def write_own(self, own: Sequence[tf.Tensor]) -> None:
        for part, value in zip(self.parts, own, strict=True):
            part.assign(value, read_value=False)
