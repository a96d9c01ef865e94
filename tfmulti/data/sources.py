"""What the sources of `tfmulti.dataset` have in common, and the order of an epoch.

Random datasets are made from raw ops. Their `Dataset` methods would mix in TensorFlow's global
seed, which workers need not share.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfmulti.compat import datasets
from tfmulti.data.sharding import Part


@dataclasses.dataclass(frozen=True)
class Order:
    """How an epoch is shuffled. `shared` says that every worker was given the same seed."""

    seed: int
    shared: bool

    def epochs(self, read: Callable[[tf.Tensor], tf.data.Dataset]) -> tf.data.Dataset:
        """The dataset `read(seed)`, with a new pair of numbers as the seed for each iterator."""
        numbers = _seeded(
            tf.raw_ops.RandomDatasetV2,
            tf.TensorSpec([], tf.int64),
            seed=self.seed,
            seed2=1,
            rerandomize_each_iteration=True,
        )
        seeds = numbers.batch(2, True).take(1)
        return seeds.flat_map(tf.autograph.experimental.do_not_convert(read))


def _seeded(op: Callable[..., Any], spec: Any, **arguments: Any) -> tf.data.Dataset:
    flat = datasets.tensor_specs(spec)
    variant = op(
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        output_types=[part.dtype for part in flat],
        output_shapes=[part.shape for part in flat],
        **arguments,
    )
    return tf.data.experimental.from_variant(variant, spec)


def shuffle_rows(rows: tf.data.Dataset, buffer: Any, seed: Any, part: Part) -> tf.data.Dataset:
    """`rows.shuffle(buffer, seed)`, in another order for each worker."""
    result = _seeded(
        tf.raw_ops.ShuffleDatasetV3,
        rows.element_spec,
        input_dataset=tf.data.experimental.to_variant(rows),
        buffer_size=buffer,
        seed=seed,
        seed2=part.index + 1,
    )
    return datasets.reading(result, rows)


def permutation(size: int, seed: tf.Tensor) -> tf.Tensor:
    return tf.random.experimental.stateless_shuffle(tf.range(size, dtype=tf.int64), seed)


@dataclasses.dataclass(frozen=True)
class Indexed:
    """A source whose rows can be read in any order.

    `load` takes a dataset of batches of row numbers and the size of a full one, and gives the
    batches of those rows. Where each call costs more than a small batch does, `together` says how
    many rows to load at once.
    """

    size: int
    load: Callable[[tf.data.Dataset, int], tf.data.Dataset]
    together: int = 1
    sample: Callable[[], Any] = tuple  # rows that tell this source from another of its size

    def batches(self, part: Part, order: Order | None) -> tf.data.Dataset:
        """A worker's part of each batch of an epoch."""
        rows = part.rows_of(self.size)
        count = -(-rows // part.size)
        step = max(self.together // part.size, 1) * part.size

        def places(own: tf.Tensor) -> tf.Tensor:
            """Where the worker's rows with these numbers are in the whole epoch."""
            return own // part.size * part.batch_size + part.start + own % part.size

        def read(numbers: Callable[[tf.Tensor], tf.Tensor]) -> tf.data.Dataset:
            def batch(start: tf.Tensor) -> tf.Tensor:
                return numbers(tf.range(start, tf.minimum(start + step, rows)))

            loaded = self.load(tf.data.Dataset.range(0, rows, step).map(batch), step)
            return loaded.rebatch(part.size) if step > part.size else loaded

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
