"""What the partitioner is told of a step's arguments."""

import dataclasses
import math

import tensorflow as tf

from tfmulti.devices.grid import Axis
from tfmulti.devices.shards import Sharding


@dataclasses.dataclass(frozen=True)
class Varying:
    """A size that may change from call to call, and is never 0."""

    number: int  # its place among the sizes that a call is given
    plus: int = 0  # a ragged tensor has one more row split than it has examples


Dimension = int | Varying


@dataclasses.dataclass(frozen=True)
class Argument:
    """What is known of a tensor that the step is given. `shape` is that of the whole batch."""

    shape: tuple[Dimension | None, ...] | None
    divided: bool = False  # its first axis is a batch, to be split
    by_device: bool = False  # each device is given its own slice or copy
    on_first_device: bool = False  # a variable with a single copy, which lies there
    shardings: tuple[Sharding, ...] = ()  # a variable of which each device is given its shard
    holds: tf.DType | None = None  # the dtype of a variable that is given by device
    entries: tuple[Dimension | None, ...] | None = None  # if it spells out a shape

    def along(self, axis: Axis) -> Sharding | None:
        return next((sharding for sharding in self.shardings if sharding.along == axis), None)

    def as_held_along(self, axis: Axis) -> "Argument":
        """What each device along the axis has of it. Their shards are equally large."""
        if not (self.shape and (sharding := self.along(axis))):
            return self
        shape = list(self.shape)
        shape[sharding.axis] = sharding.counts[0]
        return dataclasses.replace(self, shape=tuple(shape))

    @property
    def bytes(self) -> int:
        """Of a variable."""
        assert self.holds
        return math.prod(n for n in self.shape or () if isinstance(n, int)) * int(self.holds.size)


@dataclasses.dataclass(frozen=True)
class Signature:
    """All that a partitioned step relies on. Calls with equal signatures share one."""

    arguments: tuple[Argument, ...]
    # The size of each batch, and the devices' numbers of examples unless those vary.
    batches: tuple[tuple[Dimension, tuple[int, ...] | None], ...]
