"""What the sources of `tfmulti.dataset` have in common."""

import dataclasses
import os
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfmulti.data.order import Order, permutation, with_length
from tfmulti.data.sharding import Part
from tfmulti.data.sources.subsets import Subset


@dataclasses.dataclass(frozen=True)
class Hidden:
    """What a source was given, for workers to compare."""

    arrays: Sequence[NDArray[np.generic] | tf.Tensor | tf.RaggedTensor] = ()
    files: Sequence[str] = ()
    dataset: tf.data.Dataset | None = None

    @property
    def outline(self) -> object:
        """Equal for two sources that were given the same."""
        return [tuple(array.shape) for array in self.arrays], list(self.files)


@dataclasses.dataclass(frozen=True)
class Indexed:
    """A source whose examples can be read in any order.

    `load` takes a dataset of batches of example numbers and the size of a full one, and gives the
    batches of those examples. Where each call costs more than a small batch does, `together`
    says how many examples to load at once.
    """

    size: int
    load: Callable[[tf.data.Dataset, int], tf.data.Dataset]
    hidden: Hidden
    together: int = 1

    def only(self, subset: Subset) -> "Indexed":
        """The source of these examples, in their order."""
        chosen = tf.constant(subset.numbers(self.size))

        def load(batches: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
            return self.load(batches.map(lambda own: tf.gather(chosen, own)), batch_size)

        return dataclasses.replace(self, size=len(chosen), load=load)

    def batches(self, part: Part, order: Order | None, skip: int = 0) -> tf.data.Dataset:
        """A worker's part of each batch of an epoch. The first `skip` are never loaded."""
        length = part.examples_of(self.size)
        first = min(skip * part.size, length)
        step = max(self.together // part.size, 1) * part.size

        def places(own: tf.Tensor) -> tf.Tensor:
            """Where the worker's examples with these numbers are in the whole epoch."""
            return own // part.size * part.batch_size + part.start + own % part.size

        def read(numbers: Callable[[tf.Tensor], tf.Tensor]) -> tf.data.Dataset:
            def batch(start: tf.Tensor) -> tf.Tensor:
                return numbers(tf.range(start, tf.minimum(start + step, length)))

            loaded = self.load(tf.data.Dataset.range(first, length, step).map(batch), step)
            return loaded.rebatch(part.size) if step > part.size else loaded

        def shuffled(pair: tf.Tensor) -> tf.data.Dataset:
            if order and order.shared:
                mixed = permutation(self.size, pair)
                return read(lambda own: tf.gather(mixed, places(own)))
            # The worker keeps its own examples, so no other worker's seed matters.
            mixed = permutation(length, pair)
            return read(lambda own: places(tf.gather(mixed, own)))

        batches = order.epochs(shuffled) if order else read(places)
        return with_length(batches, -(-(length - first) // part.size))


@dataclasses.dataclass(frozen=True)
class Streamed:
    """A source that is read from start to end.

    `examples` gives a worker's examples, or those of them in a subset, shuffled in a buffer if
    there is an order. It gives None if there is no way to tell which are the worker's. `repeats`
    says that an epoch does not depend on the epochs before it.
    """

    examples: Callable[[Part, Order | None, Subset | None], tf.data.Dataset | None]
    hidden: Hidden = Hidden()
    repeats: bool = True


def printable(path: str | bytes | os.PathLike[str]) -> str:
    """A path for a message. TensorFlow drops a message that is not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def buffer_examples(example_bytes: int) -> int:
    """How many examples a shuffle buffer holds: 64 MiB of them, but enough to mix."""
    overhead = 256  # tf.data keeps about this many bytes beside each example
    return max(1000, 2**26 // (example_bytes + overhead))
