"""Which examples each worker takes, of a dataset made by `tfmulti.dataset`."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tfmulti.devices.slices import divide


@dataclasses.dataclass(frozen=True)
class Part:
    """Worker `index` of `count` takes the examples `start` to `stop` of every global batch."""

    batch_size: int
    index: int = 0
    count: int = 1

    @property
    def start(self) -> int:
        return int(divide(self.batch_size, self.count, self.index)[0])

    @property
    def stop(self) -> int:
        return self.start + self.size

    @property
    def size(self) -> int:
        return int(divide(self.batch_size, self.count, self.index)[1])

    @property
    def readers(self) -> int:
        """How many workers get any examples."""
        return min(self.count, self.batch_size)

    def examples_of(self, total: int) -> int:
        """How many of an epoch's `total` examples are this worker's."""
        batches, rest = divmod(total, self.batch_size)
        return batches * self.size + min(max(rest - self.start, 0), self.size)

    def owns(self, position: tf.Tensor) -> tf.Tensor:
        """Whether the examples at these places in an epoch are this worker's."""
        place = position % self.batch_size
        return (self.start <= place) & (place < self.stop)

    def by_position(self, examples: tf.data.Dataset) -> tf.data.Dataset:
        """This worker's examples, of a stream that every worker sees in the same order."""
        if self.count == 1:
            return examples
        return examples.enumerate().filter(lambda at, _: self.owns(at)).map(lambda _, each: each)

    def files(self, sizes: Sequence[int]) -> list[int]:
        """The numbers of this worker's files: largest first, each to whoever has least."""
        loads = [(0, 0, worker) for worker in range(self.readers)]
        mine = []
        for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
            size, files, worker = min(loads)
            loads[worker] = (size + sizes[number], files + 1, worker)
            if worker == self.index:
                mine.append(number)
        return sorted(mine)
