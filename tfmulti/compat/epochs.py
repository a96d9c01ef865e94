"""Keras's epoch bookkeeping and data adapters, without its distributed dataset."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeAlias

import keras
import tensorflow as tf

from tfmulti.aliases import Nest, NestFunction
from tfmulti.compat.patching.hooks import find

_adapters = "keras.src.trainers.data_adapters"
_slicing = find(f"{_adapters}.array_slicing")
_ArrayAdapter = find(f"{_adapters}.array_data_adapter:ArrayDataAdapter")
_Plain = find("keras.src.trainers.epoch_iterator:EpochIterator")
_Stock = find("keras.src.backend.tensorflow.trainer:TFEpochIterator")

# What Keras's loops read a pass through: ours yields `Batch`es, and TensorFlow's yields nests.
PassIterator: TypeAlias = Iterator[Any]
# A step's numbers, which differ between releases of Keras, and last the iterator that it reads.
Step: TypeAlias = tuple[Any, ...]

weigh_classes: Callable[[dict[int, float]], NestFunction] = find(
    f"{_adapters}.tf_dataset_adapter:make_class_weight_map_fn"
)

# From 3.16 Keras fetches a batch before the step, and so first traces for its exact shape.
FETCHES_EAGERLY = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)


class EpochCounter(_Stock):  # type: ignore[misc,valid-type]
    """Counts steps and epochs for Keras's loops, over the iterators of `start_pass`."""

    def __init__(self, **arguments: object) -> None:
        _Plain.__init__(self, **arguments)
        self._stepped = False
        self._early: Iterator[Step] | None = None

    def epoch(self) -> Iterator[Step]:
        """What Keras's loop gets for an epoch. It runs when the first step is asked for."""
        return self.steps()

    def begin_early(self) -> None:
        """Run `epoch` now, and so before the callbacks of the epoch's start."""
        self._early = self.epoch()

    def start_pass(self, *, spare: bool) -> PassIterator:
        """A new iterator over the data. Keras starts a `spare` one and never reads it."""
        raise NotImplementedError

    def _get_iterator(self) -> PassIterator:
        return self.start_pass(spare=self._stepped and self.steps_per_epoch is None)

    def _enumerate_iterator(self) -> Iterator[Step]:
        early, self._early = self._early, None
        yield from early or self.epoch()

    def steps(self) -> Iterator[Step]:
        """One epoch's steps, each of which ends with the iterator that it reads."""
        self._stepped = False
        for step in super()._enumerate_iterator():
            self._stepped = True
            yield step


class _Adapter(Protocol):
    def on_epoch_begin(self) -> None: ...


class _Recounted:
    """A data adapter with another length."""

    def __init__(
        self, adapter: _Adapter, count: Callable[[], int | None], begin: Callable[[], None] | None
    ) -> None:
        self._adapter, self._count, self._begin = adapter, count, begin

    def __getattr__(self, name: str) -> object:
        return self._count() if name == "num_batches" else getattr(self._adapter, name)

    def on_epoch_begin(self) -> None:
        self._adapter.on_epoch_begin()
        begin, self._begin = self._begin, None
        if begin:
            begin()


def recount(
    epochs: EpochCounter, count: Callable[[], int | None], peek: Callable[[], None]
) -> None:
    """Make a pass `count()` steps long. That is asked again after `peek`, in the first epoch."""

    def begin() -> None:
        peek()
        epochs._num_batches = count()

    epochs.data_adapter = _Recounted(epochs.data_adapter, count, begin)
    epochs._num_batches = count()


def validate_with(model: keras.Model, epochs: EpochCounter) -> None:
    """Give the running `fit` the iterator of its validation data."""
    model._eval_epoch_iterator = epochs


def carries_on(epochs: EpochCounter) -> bool:
    """Whether the next epoch goes on with the current pass."""
    return bool(epochs.steps_per_epoch) and epochs._current_iterator is not None


def carry_on(epochs: EpochCounter, iterator: PassIterator, used: int) -> None:
    """Make it go on with this pass, of which earlier epochs have `used` so many batches."""
    epochs._current_iterator, epochs._steps_seen = iterator, used


def given_as(epochs: EpochCounter) -> str:
    """Whether the data is "arrays", a "dataset", a PyDataset's "items", or else a "generator"."""
    kinds = {"Array": "arrays", "TFDataset": "dataset", "PyDataset": "items"}
    return kinds.get(
        type(epochs.data_adapter).__name__.replace("DataAdapter", "").removesuffix("Adapter"),
        "generator",
    )


def holds_arrays(epochs: EpochCounter) -> bool:
    """Whether the data was given as arrays."""
    return isinstance(epochs.data_adapter, _ArrayAdapter)


def arrays(epochs: EpochCounter) -> tuple[int, int, Callable[[tf.data.Dataset], tf.data.Dataset]]:
    """The number of examples, the batch size, and a function from their indices to batches."""
    adapter = epochs.data_adapter
    inputs = _slicing.convert_to_sliceable(adapter._inputs, target_backend="tensorflow")
    inputs = keras.tree.lists_to_tuples(inputs)

    def gather(indices: tf.Tensor, data: Nest) -> Nest:
        def one(part: Nest) -> Nest:
            if isinstance(part, _slicing.TensorflowSparseWrapper):
                return _slicing.slice_tensorflow_sparse_wrapper(part, indices)
            return tf.gather(part, indices) if tf.is_tensor(part) else None

        return keras.tree.traverse(one, data)

    def batches(indices: tf.data.Dataset) -> tf.data.Dataset:
        everything = tf.data.Dataset.from_tensors(inputs).repeat()
        return tf.data.Dataset.zip(indices, everything).map(gather, tf.data.AUTOTUNE)

    return adapter._num_samples, adapter._batch_size, batches
