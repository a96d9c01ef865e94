"""How a variable is divided among the devices, and the shards that this worker holds."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import tensorflow as tf

from tfmulti.compat.strategy import plain_init_scope
from tfmulti.devices.group import HOST, Group

SMALLEST = 1 << 14  # elements. A smaller variable saves less than its transfers cost.
_UNEVEN = 1.125  # how much larger than an even share a shard may be, before another axis is tried

_is_state = contextvars.ContextVar("optimizer state", default=False)


@dataclasses.dataclass(frozen=True)
class Sharding:
    """Device i has `counts[i]` entries of `axis`. All counts are equal, except a smaller last."""

    axis: int
    counts: tuple[int, ...]


def sharding_of(shape: Sequence[int], devices: int) -> Sharding | None:
    """It depends on the shape alone, so that a weight and its slots are divided alike.

    The last axis comes first: every device then has a part of each row of an embedding table.
    """
    if math.prod(shape) < SMALLEST:
        return None
    found = []
    for axis, length in enumerate(shape):
        most = -(-length // devices)
        if (last := length - most * (devices - 1)) > 0:
            excess = max(most * devices / length, _UNEVEN)
            found.append((excess, -axis, Sharding(axis, (*[most] * (devices - 1), last))))
    return min(found)[-1] if found else None


@contextlib.contextmanager
def optimizer_state() -> Iterator[None]:
    """The variables that are made or moved in this block are an optimizer's."""
    token = _is_state.set(True)
    try:
        yield
    finally:
        _is_state.reset(token)


def is_asked(group: Group) -> bool:
    """Whether the group's setting covers a variable that is made now."""
    covered = ("optimizer", "weights") if _is_state.get() else ("weights",)
    return group.replicas > 1 and group.settings.shard in covered


def wanted(group: Group, variable: tf.Variable) -> Sharding | None:
    """How the group would divide such a variable, if at all."""
    if not (is_asked(group) and variable.dtype.is_floating and variable.shape.is_fully_defined()):
        return None
    return sharding_of(tuple(variable.shape), group.replicas)


class Others(Protocol):
    """The other workers."""

    def read(self, shards: "Shards") -> list[tf.Tensor]:
        """The shards of all workers' devices. The others need not make this call."""


class Shards:
    """One variable's shards on this worker's devices."""

    def __init__(
        self, group: Group, sharding: Sharding, own: Sequence[tf.Tensor], others: Others | None
    ) -> None:
        self.sharding, self._others = sharding, others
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
        parts = self._others.read(self) if self._others else self.own()
        with tf.device(HOST):
            return tf.concat(parts, self.sharding.axis)

    def write(self, whole: tf.Tensor) -> None:
        """Only where all shards are this worker's."""
        self.write_own(cut(whole, self.sharding))

    def write_own(self, own: Sequence[tf.Tensor]) -> None:
        for part, value in zip(self.parts, own, strict=True):
            part.assign(value, read_value=False)


def cut(whole: tf.Tensor, sharding: Sharding) -> list[tf.Tensor]:
    """The shards of all workers' devices, on the host."""
    with tf.device(HOST):
        return list(tf.split(whole, sharding.counts, sharding.axis))
