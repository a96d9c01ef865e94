"""What the sources of `tfmulti.dataset` have in common, and the order of an epoch."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from tfmulti.data.sharding import Part


@dataclasses.dataclass(frozen=True)
class Order:
    """How an epoch is shuffled. `shared` says that every worker was given the same seed."""

    seed: int
    shared: bool

    def epochs(self, read: Callable[[tf.Tensor], tf.data.Dataset]) -> tf.data.Dataset:
        """The dataset `read(seed)`, with a new pair of numbers as the seed for each iterator.

        `Dataset.random` would mix in TensorFlow's global seed, which workers need not share.
        """
        spec = tf.TensorSpec([], tf.int64)
        numbers = tf.raw_ops.RandomDatasetV2(
            seed=self.seed,
            seed2=1,
            seed_generator=tf.raw_ops.DummySeedGenerator(),
            output_types=[spec.dtype],
            output_shapes=[spec.shape],
            rerandomize_each_iteration=True,
        )
        seeds = tf.data.experimental.from_variant(numbers, spec).batch(2, True).take(1)
        return seeds.flat_map(tf.autograph.experimental.do_not_convert(read))


def permutation(size: int, seed: tf.Tensor) -> tf.Tensor:
    return tf.random.experimental.stateless_shuffle(tf.range(size, dtype=tf.int64), seed)


@dataclasses.dataclass(frozen=True)
class Indexed:
    """A source whose rows can be read in any order.

    `load` takes a dataset of batches of row numbers and the size of a full one, and gives the
    batches of those rows.
    """

    size: int
    load: Callable[[tf.data.Dataset, int], tf.data.Dataset]

    def batches(self, part: Part, order: Order | None) -> tf.data.Dataset:
        """A worker's part of each batch of an epoch."""
        rows = part.rows_of(self.size)
        count = -(-rows // part.size)

        def places(own: tf.Tensor) -> tf.Tensor:
            """Where the worker's rows with these numbers are in the whole epoch."""
            return own // part.size * part.batch_size + part.start + own % part.size

        def read(numbers: Callable[[tf.Tensor], tf.Tensor]) -> tf.data.Dataset:
            def batch(start: tf.Tensor) -> tf.Tensor:
                return numbers(tf.range(start, tf.minimum(start + part.size, rows)))

            return self.load(tf.data.Dataset.range(0, rows, part.size).map(batch), part.size)

        def shuffled(seed: tf.Tensor) -> tf.data.Dataset:
            if order and order.shared:
                mixed = permutation(self.size, seed)
                return read(lambda own: tf.gather(mixed, places(own)))
            mixed = permutation(rows, seed)  # it keeps its rows, so no other worker's seed matters
            return read(lambda own: places(tf.gather(mixed, own)))

        batches = order.epochs(shuffled) if order else read(places)
        return batches.apply(tf.data.experimental.assert_cardinality(count))


# A source that is read from start to end. It gives a worker's rows, shuffled in a buffer if there
# is an order, or None if there is no way to tell which rows those are.
Streamed = Callable[[Part, Order | None], tf.data.Dataset | None]


def buffer_rows(row_bytes: int) -> int:
    """How many rows a shuffle buffer holds: 64 MiB of them, but enough to mix."""
    return max(1000, 2**26 // (row_bytes + 256))  # tf.data keeps about this much beside each row
