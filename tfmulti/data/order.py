"""The order of each epoch of a `tfmulti.dataset`.

Random datasets are made from raw ops. Their `Dataset` methods would mix in TensorFlow's global
seed, which workers need not share.
"""

import collections
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfmulti.aliases import Nest
from tfmulti.compat import datasets
from tfmulti.data.maps import draws


class Key(NamedTuple):
    """What decides the orders. The salt stands in for a seed that the user did not give."""

    seed: int
    salt: int = 0

    @staticmethod
    def of(seed: int | None) -> "Key":
        if seed is not None:
            return Key(draws.mix(int(seed)))
        return Key(1, draws.mix(random.getrandbits(63)))  # keras.utils.set_random_seed seeds this


class Order:
    """Gives each iterator of a pipeline a new pair of numbers to shuffle by.

    `shared` says that every worker has the same key. A resumed run sets `salt` and `planned` from
    its backup, so that it gets the pairs which the first run has `drawn`.
    """

    def __init__(self, key: Key, *, shared: bool) -> None:
        self.shared = shared
        self.salt = key.salt
        self.drawn: list[Sequence[int]] = []
        self.planned: collections.deque[Sequence[int]] = collections.deque()
        numbers = _seeded(
            tf.raw_ops.RandomDatasetV2,
            tf.TensorSpec([], tf.int64),
            seed=key.seed,
            seed2=1,
            rerandomize_each_iteration=True,
        )
        self._pairs = numbers.batch(2, True).take(1)

    def epochs(self, read: Callable[[tf.Tensor], tf.data.Dataset]) -> tf.data.Dataset:
        """The dataset `read(pair)`."""

        @tf.autograph.experimental.do_not_convert
        def epoch(pair: tf.Tensor) -> tf.data.Dataset:
            return read(tf.ensure_shape(tf.numpy_function(self._draw, [pair], tf.int64), [2]))

        return self._pairs.flat_map(epoch)

    def pass_over(self, epochs: int, unread: int = 0) -> None:
        """Move on as if so many iterators had been read, and so many more only started."""
        for _ in range(unread):
            iter(self._pairs)
        for _ in range(epochs):
            self._draw(next(iter(self._pairs)).numpy())

    def _draw(self, pair: NDArray[np.int64]) -> NDArray[np.int64]:
        self.drawn.append(self.planned.popleft() if self.planned else (pair ^ self.salt).tolist())
        return np.array(self.drawn[-1], np.int64)


def _seeded(op: Callable[..., tf.Tensor], spec: Nest, **arguments: object) -> tf.data.Dataset:
    flat = datasets.tensor_specs(spec)
    variant = op(
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        output_types=[part.dtype for part in flat],
        output_shapes=[part.shape for part in flat],
        **arguments,
    )
    return tf.data.experimental.from_variant(variant, spec)


def shuffle_examples(
    examples: tf.data.Dataset, buffer: int | tf.Tensor, pair: tf.Tensor, worker: int
) -> tf.data.Dataset:
    """`examples.shuffle(buffer)` by an epoch's pair, in another order for each worker."""
    return _seeded(
        tf.raw_ops.ShuffleDatasetV3,
        examples.element_spec,
        input_dataset=tf.data.experimental.to_variant(examples),
        buffer_size=buffer,
        seed=pair[0],
        seed2=worker + 1,
    )


def shuffled(examples: tf.data.Dataset, buffer: int, order: Order, worker: int) -> tf.data.Dataset:
    """`examples.shuffle(buffer)`, anew for each epoch."""
    result = order.epochs(lambda pair: shuffle_examples(examples, buffer, pair, worker))
    return with_length(datasets.reading(result, examples), int(examples.cardinality()))


def with_length(dataset: tf.data.Dataset, length: int) -> tf.data.Dataset:
    """The dataset, which now knows its length if that is known."""
    if length == tf.data.UNKNOWN_CARDINALITY:
        return dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(length))


def permutation(size: int, pair: tf.Tensor) -> tf.Tensor:
    return tf.random.experimental.stateless_shuffle(tf.range(size, dtype=tf.int64), pair)
