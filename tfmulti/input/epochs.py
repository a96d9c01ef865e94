"""The data of one `fit`, `evaluate` or `predict` call, epoch after epoch."""

import dataclasses
import itertools
import secrets
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfmulti.compat import epochs as compat
from tfmulti.compat import tracing
from tfmulti.data.device_maps import detach
from tfmulti.devices.group import HOST, Group
from tfmulti.input import starvation
from tfmulti.input.batches import Transform
from tfmulti.input.distribution import Dealer
from tfmulti.input.feed import Feed
from tfmulti.log import logger
from tfmulti.multiworker import peers

REPLAY_SECONDS = 60.0  # spent at most on reading the epochs that a resumed `fit` skips

_shuffled_fits: weakref.WeakKeyDictionary[keras.Model, int] = weakref.WeakKeyDictionary()
_training: weakref.WeakKeyDictionary[keras.Model, Callable[[], "Epochs | None"]] = (
    weakref.WeakKeyDictionary()
)


def of_training(model: keras.Model) -> "Epochs | None":
    """The training data of the model's running `fit`."""
    return _training[model]() if model in _training else None


class Epochs(compat.Epochs):
    """Keras's epoch iterator, built from the arguments that Keras gives its own."""

    def __init__(self, group: Group, model: keras.Model, **arguments: Any) -> None:
        training = "class_weight" in arguments  # only `fit` passes it, for its training data
        transform: Transform | None = None
        self._group = group
        self._begun = self._skipped = 0  # epochs
        self._opened: Iterator[Any] | None = None
        if training:
            _training[model] = weakref.ref(self)
        self._is_dataset = isinstance(arguments["x"], tf.data.Dataset)
        if self._is_dataset:
            arguments["x"], transform = detach(arguments["x"])
        is_distributed = isinstance(arguments["x"], tf.distribute.DistributedDataset)
        if (transform or is_distributed) and arguments.get("class_weight"):
            weights = arguments.pop("class_weight").items()
            transform = _ThenWeigh(transform, tuple((k, float(v)) for k, v in weights))
        with tf.device(HOST):
            super().__init__(**arguments)
            self._given_as = compat.given_as(self)
            self._order: Order | None = None
            if arguments["shuffle"] and compat.holds_arrays(self):
                self._order = Order(group, model, within_batches=arguments["shuffle"] == "batch")
                self._dataset = self._order.dataset(*compat.arrays(self))
            else:
                self._dataset = self.data_adapter.get_tf_dataset()
        dealer = None
        if group.workers > 1:
            count, predicting = self.data_adapter.num_batches, "y" not in arguments
            dealer = Dealer(
                group, self._dataset, count, given_as=self._given_as, predicting=predicting
            )
            self._dataset = dealer.dataset
            compat.recount(self, lambda: dealer.count, self._peek)
        timer = starvation.of(model) if training else None
        length = self.data_adapter.num_batches if compat.holds_arrays(self) else None
        self._feed = Feed(group, self._dataset, transform, timer, dealer, length)
        # On one device Keras is fastest when it can fetch inside its own graph.
        in_graph = self.steps_per_execution > 1 or not compat.FETCHES_EAGERLY
        timed = training and not in_graph
        self._leave_to_keras = group.replicas == 1 and not timed and not transform

    def keep_whole(self, is_whole: bool) -> None:
        """Whether later batches stay on the host, uncut."""
        self._feed.keeps_whole = is_whole

    def position(self, *, within_epoch: bool) -> dict[str, Any]:
        """What `resume` takes."""
        return {"finished": self._begun - within_epoch, "order": self._order and self._order.origin}

    def resume(self, position: dict[str, Any]) -> None:
        """Start where a run that had reached `position` would go on."""
        self._skipped = position["finished"]
        if self._order and position.get("order"):
            self._order.origin = tuple(position["order"])

    def before_epoch(self) -> None:
        if self._skipped:
            self._begun, self._skipped = self._skipped, 0
            self._replay(self._begun)
        self._begun += 1

    def _replay(self, epochs: int) -> None:
        """Go through the data as the skipped epochs did, since no iterator can be saved."""
        timer, self._feed.meter = self._feed.meter, None  # with no steps, all time is waiting
        deadline = time.monotonic() + REPLAY_SECONDS
        # The order of a pass over arrays depends only on how many were started.
        reading = needed = bool(self.steps_per_epoch) or self._given_as != "arrays"
        for _ in range(epochs):
            with self.catch_stop_iteration():
                for number, (*_, iterator) in enumerate(self.steps()):
                    if reading and number % 16 == 15:
                        reading = peers.chiefs(
                            self._group, "the order of the data", time.monotonic() < deadline
                        )
                    if reading or not number:
                        next(iterator)
                        list(itertools.islice(iterator, self.steps_per_execution - 1))
                    elif self.num_batches is None:
                        break
        self._feed.meter = timer
        if needed and not reading and not self._group.worker:
            logger.warning(
                "Reading the %d finished epochs again took over %g s and was cut short, so the "
                "order and random draws of the data may differ from an uninterrupted run's.",
                epochs,
                REPLAY_SECONDS,
            )

    def _peek(self) -> None:
        """Start the first pass early, for the workers to compare their first batches."""
        batches = self.start_pass(spare=False)
        self._opened = itertools.chain(list(itertools.islice(batches, 1)), batches)

    def start_pass(self, *, spare: bool) -> Iterator[Any]:
        opened: Iterator[Any] | None = self._opened
        if opened:
            self._opened = None
            return opened
        with tf.device(HOST):
            if spare:
                # Starting an iterator moves a seeded `shuffle` on, so start one as Keras does.
                return iter(self._dataset if self._is_dataset else ())
            if self._order:
                self._order.advance()
            if self._leave_to_keras:
                return iter(self._dataset)  # type: ignore[no-any-return]
        return iter(self._feed)


class Order:
    """The order of an array's rows: new for each pass, and the same again for the same seed."""

    def __init__(self, group: Group, model: keras.Model, *, within_batches: bool) -> None:
        seed = tracing.global_seed()
        _shuffled_fits[model] = fits = _shuffled_fits.get(model, 0) + 1
        self._within_batches = within_batches
        self.origin = peers.chiefs(
            group,
            "the order of the data",
            (secrets.randbits(31) if seed is None else seed, fits << 32),
        )
        self._passes = 0
        self._key = tf.Variable([0, 0], dtype=tf.int64, trainable=False)

    def advance(self) -> None:
        """Choose the order of the next pass."""
        self._passes += 1
        self._key.assign([self.origin[0], self.origin[1] + self._passes])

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


@dataclasses.dataclass(frozen=True)
class _ThenWeigh:
    """Any on-device map and then `class_weight`. Equal ones share a trace."""

    transform: Transform | None
    weights: tuple[tuple[int, float], ...]

    def __call__(self, element: Any, device: int = 0) -> Any:
        element = self.transform(element, device) if self.transform else element
        return compat.weigh_classes(dict(self.weights))(*element)
