"""The order of each epoch of a `tfmulti.dataset`.

Random datasets are made from raw ops. Their `Dataset` methods would mix in TensorFlow's global
seed, which workers need not share.
"""

import collections
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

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
        self._seed, self._pairs = key.seed, _pairs(key.seed)
        self._resumed: Iterator[list[int]] | None = None  # takes the place of those pairs
        self._restored: tuple[int, dict[str, Any]] | None = None  # after how many draws, and what
        self._unsalted: list[list[int]] = []  # of each draw

    def epochs(self, read: Callable[[tf.Tensor], tf.data.Dataset]) -> tf.data.Dataset:
        """The dataset `read(pair)`. A restored iterator calls `read` again, and draws nothing."""

        @tf.autograph.experimental.do_not_convert
        def draw(pair: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(tf.numpy_function(self._draw, [pair], tf.int64), [2])

        @tf.autograph.experimental.do_not_convert
        def epoch(pair: tf.Tensor) -> tf.data.Dataset:
            return read(pair)

        return self._pairs.map(draw).flat_map(epoch)

    def state(self, first: int | None = None) -> dict[str, Any]:
        """As JSON, what makes `resume` go on from now, or from the draw with the number `first`."""
        again = first is not None and first < len(self.drawn)
        pair = self._unsalted[first if again else -1] if self.drawn else None  # type: ignore[index]
        if self._restored and not again and self._restored[0] == len(self.drawn):
            return self._restored[1]
        return {"seed": self._seed, "salt": self.salt, "pair": pair, "again": again}

    def resume(self, state: dict[str, Any]) -> None:
        """Draw from now on what the run that had this `state` drew next."""
        self._seed, self.salt = state["seed"], state["salt"]
        self._restored = len(self.drawn), state
        pairs: Iterator[list[int]]
        with tf.device("CPU:0"):
            pairs = (pair.tolist() for pair in _pairs(self._seed).repeat().as_numpy_iterator())
        if state["pair"]:
            found = next(pair for pair in pairs if pair == state["pair"])
            pairs = itertools.chain([found] if state["again"] else [], pairs)
        self._resumed = pairs

    def pass_over(self, epochs: int, unread: int = 0) -> None:
        """Move on as if so many iterators had been read, and so many more only started."""
        for _ in range(unread):
            iter(self._pairs)
        for _ in range(epochs):
            self._draw(next(iter(self._pairs)).numpy())

    def _draw(self, pair: NDArray[np.int64]) -> NDArray[np.int64]:
        pair = np.array(next(self._resumed), np.int64) if self._resumed else pair
        self._unsalted.append(pair.tolist())
        self.drawn.append(self.planned.popleft() if self.planned else (pair ^ self.salt).tolist())
        return np.array(self.drawn[-1], np.int64)


def _pairs(seed: int) -> tf.data.Dataset:
    """A dataset of one pair of numbers, which is another for each iterator."""
    spec = tf.TensorSpec([], tf.int64)
    options = {"seed": seed, "seed2": 1, "rerandomize_each_iteration": True}
    return _seeded(tf.raw_ops.RandomDatasetV2, spec, **options).batch(2, True).take(1)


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
    return with_length(datasets.with_input(result, examples), int(examples.cardinality()))


def with_length(dataset: tf.data.Dataset, length: int) -> tf.data.Dataset:
    """The dataset, which now knows its length if that is known."""
    if length == tf.data.UNKNOWN_CARDINALITY:
        return dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(length))


def permutation(size: int, pair: tf.Tensor) -> tf.Tensor:
    return tf.random.experimental.stateless_shuffle(tf.range(size, dtype=tf.int64), pair)
