"""The batches of arrays that were given to `fit`, in an order that a resumed run can find again."""

import dataclasses
import secrets
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from tfmulti.compat.graph import tracing
from tfmulti.devices import model_state
from tfmulti.devices.group import Group
from tfmulti.multiworker import peers


@dataclasses.dataclass
class _ShuffledFits:
    """How many of a model's `fit` calls have shuffled arrays."""

    count: int = 0


def origin(group: Group, model: keras.Model) -> Sequence[int]:
    """The seed of one `fit`'s orders: new for each call, and the same for the same global seed."""
    seed = tracing.global_seed()
    fits = model_state.of(model).part(_ShuffledFits)
    fits.count += 1
    own = (secrets.randbits(31) if seed is None else seed, fits.count << 32)
    return list(peers.from_chief(group, "the order of the data", own))


class Arrays:
    """`gather` turns batches of indices into batches of examples. `shuffle` is as for `fit`."""

    def __init__(
        self,
        size: int,
        batch_size: int,
        gather: Callable[[tf.data.Dataset], tf.data.Dataset],
        shuffle: bool | str,
        origin: Sequence[int] | None,
    ) -> None:
        self.batch_size, self.origin = batch_size, origin
        self._size, self._gather, self._shuffle = size, gather, shuffle
        self._key = tf.Variable([0, 0], dtype=tf.int64, trainable=False)

    def choose(self, number: int) -> None:
        """Give the next iterator the order of the pass with this number."""
        if self.origin:
            self._key.assign([self.origin[0], self.origin[1] + number])

    def batches(self, skip: int = 0) -> tf.data.Dataset:
        """A pass without its first `skip` batches, whose examples are never gathered."""
        size, batch_size, within_batches = self._size, self.batch_size, self._shuffle == "batch"

        def shuffled(numbers: tf.Tensor) -> tf.Tensor:
            return tf.random.experimental.stateless_shuffle(numbers, self._key.read_value())

        def one_pass(_: tf.Tensor) -> tf.data.Dataset:
            numbers = tf.range(size, dtype=tf.int64)
            numbers = shuffled(numbers) if self._shuffle and not within_batches else numbers
            whole = size - size % batch_size
            full = tf.data.Dataset.from_tensor_slices(tf.reshape(numbers[:whole], [-1, batch_size]))
            rest = tf.data.Dataset.from_tensors(numbers[whole:])
            return full if whole == size else full.concatenate(rest)

        numbers = tf.data.Dataset.range(1).flat_map(one_pass)
        numbers = numbers.skip(skip) if skip else numbers
        numbers = numbers.map(shuffled) if within_batches else numbers
        options = tf.data.Options()
        # The optimizer would copy the arrays into its graph.
        options.experimental_optimization.apply_default_optimizations = False
        return self._gather(numbers).with_options(options).prefetch(tf.data.AUTOTUNE)
