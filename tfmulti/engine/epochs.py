"""The data of one `fit`, `evaluate` or `predict` call, epoch after epoch."""

import secrets
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfmulti.compat import epochs as compat
from tfmulti.compat import tracing
from tfmulti.data.device_maps import detach
from tfmulti.engine import meter
from tfmulti.engine.feed import Feed
from tfmulti.engine.group import HOST, Group

_shuffled_fits: weakref.WeakKeyDictionary[keras.Model, int] = weakref.WeakKeyDictionary()


class Epochs(compat.Epochs):
    """Keras's epoch iterator, built from the arguments that Keras gives its own."""

    def __init__(self, group: Group, model: keras.Model, **arguments: Any) -> None:
        training = "class_weight" in arguments  # only `fit` passes it, for its training data
        transform = None
        self._is_dataset = isinstance(arguments["x"], tf.data.Dataset)
        if self._is_dataset:
            arguments["x"], transform = detach(arguments["x"])
        if transform and arguments.get("class_weight"):
            transform = _then_weigh(transform, arguments.pop("class_weight"))
        with tf.device(HOST):
            super().__init__(**arguments)
            self._order: Order | None = None
            if arguments["shuffle"] and compat.holds_arrays(self):
                self._order = Order(model, within_batches=arguments["shuffle"] == "batch")
                self._dataset = self._order.dataset(*compat.arrays(self))
            else:
                self._dataset = self.data_adapter.get_tf_dataset()
        self._feed = Feed(group, self._dataset, transform, meter.of(model) if training else None)
        # On one device Keras is fastest when it can fetch inside its own graph.
        in_graph = self.steps_per_execution > 1 or not compat.FETCHES_EAGERLY
        self._leave_to_keras = group.replicas == 1 and in_graph and not transform

    def start_pass(self, *, spare: bool) -> Iterator[Any]:
        with tf.device(HOST):
            if spare:
                # Starting an iterator moves a seeded `shuffle` on, so start one as Keras does.
                return iter(self._dataset if self._is_dataset else ())
            if self._order:
                self._order.advance()
            if self._leave_to_keras:
                return iter(self._dataset)
        return iter(self._feed)


class Order:
    """The order of an array's rows: new for each pass, and the same again for the same seed."""

    def __init__(self, model: keras.Model, *, within_batches: bool) -> None:
        seed = tracing.global_seed()
        _shuffled_fits[model] = fits = _shuffled_fits.get(model, 0) + 1
        self._within_batches = within_batches
        self._seed = secrets.randbits(31) if seed is None else seed
        self._position = fits << 32
        self._key = tf.Variable([0, 0], dtype=tf.int64, trainable=False)

    def advance(self) -> None:
        """Choose the order of the next pass."""
        self._position += 1
        self._key.assign([self._seed, self._position])

    def dataset(
        self, rows: int, batch_size: int, gather: Callable[[tf.data.Dataset], tf.data.Dataset]
    ) -> tf.data.Dataset:
        """The batches that `gather` makes of the row numbers in this order."""

        def shuffled(numbers: tf.Tensor) -> tf.Tensor:
            return tf.random.experimental.stateless_shuffle(numbers, self._key.read_value())

        def one_pass(_: tf.Tensor) -> tf.data.Dataset:
            numbers = tf.range(rows, dtype=tf.int64)
            numbers = numbers if self._within_batches else shuffled(numbers)
            whole = rows - rows % batch_size
            full = tf.data.Dataset.from_tensor_slices(tf.reshape(numbers[:whole], [-1, batch_size]))
            rest = tf.data.Dataset.from_tensors(numbers[whole:])
            return full if whole == rows else full.concatenate(rest)

        numbers = tf.data.Dataset.range(1).flat_map(one_pass)
        numbers = numbers.map(shuffled) if self._within_batches else numbers
        options = tf.data.Options()
        # The optimizer would copy the arrays into its graph.
        options.experimental_optimization.apply_default_optimizations = False
        return gather(numbers).with_options(options).prefetch(tf.data.AUTOTUNE)


def _then_weigh(transform: Callable[[Any], Any], class_weight: Any) -> Callable[[Any], Any]:
    weigh = compat.weigh_classes(class_weight)
    return lambda element: weigh(*transform(element))
