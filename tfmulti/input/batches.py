"""One batch on its way to the step, taken apart into tensors and the structure around them."""

import argparse
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Sequence

import keras
import numpy as np
import tensorflow as tf

from tfmulti.aliases import Nest, Tensor
from tfmulti.devices import slices
from tfmulti.devices.group import HOST, Group
from tfmulti.devices.slices import example_count, has_examples, take_examples
from tfmulti.errors import Error

_TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)

# What a whole batch goes through before the step, such as a dataset's last maps.
Transform = Callable[[Nest], Nest]


class Form:
    """A batch without its tensors: the nesting, and any Python values in it."""

    def __init__(self, element: Nest, is_tensor: Callable[[object], bool]) -> None:
        flat = tf.nest.flatten(element)
        self._places = [i for i, leaf in enumerate(flat) if is_tensor(leaf)]
        self._flat = [... if i in self._places else leaf for i, leaf in enumerate(flat)]
        self._structure = tf.nest.pack_sequence_as(element, self._flat)
        nesting = repr(tf.nest.pack_sequence_as(element, [None] * len(flat)))
        self.key = (nesting, *map(_key, self._flat))

    def tensors(self, element: Nest) -> list[Tensor]:
        """The tensors of an element that has this form."""
        flat = tf.nest.flatten(element)
        return [flat[i] for i in self._places]

    def fill(self, tensors: Sequence[Tensor]) -> Nest:
        """The element with these tensors."""
        flat = list(self._flat)
        for place, tensor in zip(self._places, tensors, strict=True):
            flat[place] = tensor
        return tf.nest.pack_sequence_as(self._structure, flat)


def _key(leaf: object) -> Hashable:
    """Equal for equal Python values, even if one is a later state of the same object."""
    if isinstance(leaf, float):
        return repr(leaf)  # NaN differs from itself, and 0.0 equals -0.0
    if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        fields = {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
        return type(leaf), Form(fields, lambda _: False).key
    if isinstance(leaf, set):
        return frozenset(leaf)
    if isinstance(leaf, slice | types.SimpleNamespace | argparse.Namespace):
        return repr(leaf)
    if isinstance(leaf, Hashable) and not tf.is_tensor(leaf):
        return type(leaf), leaf
    return id(leaf)  # the form keeps it alive


@dataclasses.dataclass(frozen=True)
class Batch:
    """This worker's examples of one global batch."""

    form: Form
    parts: Sequence[Sequence[Tensor]]  # the tensors: in one piece, or cut for each of its devices
    total: int = 0  # examples in the global batch
    divided: tuple[bool, ...] = ()  # which tensors hold examples; all workers have the rest whole
    counts: tuple[int, ...] = ()  # the examples of each device of all workers, if not even
    transform: Transform | None = None  # it is traced with the step
    varies: bool = False  # trace for any batch size from the start
    zipped: bool = False  # tensors of other lengths are batches too, as they are in a dataset

    def holding(self, tensors: Sequence[Tensor]) -> "Batch":
        """A batch like this one, of which these are all the tensors, whole.

        Its length is that of the first matrix, or else vector. No result depends on the choice.
        """
        lengths = [
            int(example_count(tensor)) if has_examples(tensor) else None for tensor in tensors
        ]
        ranked = zip(tensors, lengths, strict=True)
        total = max(ranked, key=lambda pair: min(pair[0].shape.rank, 2), default=(None, 0))[1] or 0
        divided = tuple(length == total for length in lengths)
        return dataclasses.replace(self, parts=[tensors], total=total, divided=divided, counts=())

    def device_counts(self, group: Group) -> tuple[int, ...]:
        """The examples of each device of all workers."""
        return self.counts or _even(self.total, group.workers, len(group.devices))

    def concatenated(self) -> list[Tensor]:
        """This worker's tensors in one piece each, on the host."""
        columns = zip(zip(*self.parts, strict=True), self.divided, strict=True)
        with tf.device(HOST):
            return [slices.concat(column) if divided else column[0] for column, divided in columns]

    def head(self, count: int) -> list[Tensor]:
        """The first `count` examples, repeated if there are too few."""

        def first(tensor: Tensor) -> Tensor:
            some = take_examples(tensor, 0, min(int(example_count(tensor)), count))
            repeats = -(-count // int(example_count(some)))
            return take_examples(slices.concat([some] * repeats), 0, count)

        with tf.device(HOST):
            return [
                first(t) if d else t for t, d in zip(self.concatenated(), self.divided, strict=True)
            ]

    def cut(self, examples: int, parts: int, index: int) -> list[Tensor]:
        """Part `index` of the tensors, which are in one piece and hold `examples`."""
        span = slices.divide(examples, parts, index)
        pairs = zip(self.parts[0], self.divided, strict=True)
        with tf.device(HOST):
            return [
                take_examples(tensor, *span) if divided else tensor for tensor, divided in pairs
            ]

    def by_device(self, group: Group) -> Sequence[Sequence[Tensor]]:
        """The tensors of each of this worker's devices."""
        own = len(group.devices)
        if len(self.parts) == own:
            return self.parts
        examples = sum(self.device_counts(group)[group.worker * own :][:own])
        return [self.cut(examples, own, index) for index in range(own)]

    def for_worker(self, group: Group) -> "Batch":
        """This worker's examples of a batch that every worker holds whole."""
        if group.workers == 1:
            return self
        return dataclasses.replace(self, parts=[self.cut(self.total, group.workers, group.worker)])


@functools.lru_cache(256)
def _even(total: int, workers: int, devices: int) -> tuple[int, ...]:
    return spread(slices.counts(total, workers), devices)


def spread(by_worker: Sequence[int], devices: int) -> tuple[int, ...]:
    """The examples of each device, from those of each worker."""
    return tuple(count for own in by_worker for count in slices.counts(own, devices))


def of(
    element: Nest, transform: Transform | None = None, padding: Sequence[Tensor] | None = None
) -> Batch:
    """The batch for a nest of tensors or arrays that holds all its examples.

    `padding` has a value for each of them, by which the parts of a distributed one are evened out.
    """
    flat = tf.nest.flatten(element)
    with tf.device(HOST):
        flat = list(map(_as_tensor, flat, padding or [None] * len(flat)))
    element = tf.nest.pack_sequence_as(element, flat)
    form = Form(element, lambda leaf: isinstance(leaf, _TENSORS))
    return Batch(form, (), transform=transform).holding(form.tensors(element))


def examples_in(batch: object) -> int:
    """The length of a batch's first tensor or array."""
    if isinstance(batch, Batch):
        return batch.total
    for leaf in tf.nest.flatten(batch):
        pieces = leaf.values if isinstance(leaf, tf.distribute.DistributedValues) else [leaf]
        if isinstance(leaf, np.ndarray) and leaf.ndim:
            return len(leaf)
        if has_examples(pieces[0]) and not isinstance(leaf, tf.Variable | keras.Variable):
            return sum(int(example_count(piece)) for piece in pieces)
    return 1


def join(parts: Sequence[Tensor], padding: tf.Tensor | None) -> Tensor:
    """One tensor of a batch's parts. Narrower ones need the value that the user pads with."""
    widths = sorted({tuple(part.shape[1:]) for part in parts if isinstance(part, tf.Tensor)})
    if len(widths) <= 1:
        return slices.concat(parts)
    if padding is None:
        raise Error(
            f"The parts of one batch have examples of the shapes {widths[0]} and {widths[-1]}, and "
            "tfmulti cannot know which value you pad with. Pad every part to one length, as with "
            "padded_batch(size, padded_shapes=...), or give `fit` or a step's `over` a plain "
            "tf.data.Dataset of whole batches."
        )
    widest = np.max(widths, axis=0)
    missing = [[[0, 0], *([0, n] for n in widest - part.shape[1:])] for part in parts]
    pairs = zip(parts, missing, strict=True)
    return slices.concat([tf.pad(each, more, constant_values=padding) for each, more in pairs])


def _as_tensor(leaf: object, padding: tf.Tensor | None) -> object:
    if isinstance(leaf, _TENSORS):
        return leaf
    if isinstance(leaf, tf.experimental.Optional):  # how Keras's generators carry a None
        return None
    if isinstance(leaf, tf.distribute.DistributedValues) and not isinstance(leaf, tf.Variable):
        # A device whose data has run out gets a part that is empty along every open axis.
        parts = [value for value in leaf.values if not has_examples(value) or example_count(value)]
        return join(parts or leaf.values[:1], padding)
    if hasattr(leaf, "__array__") and not tf.is_tensor(leaf):
        return tf.convert_to_tensor(np.asarray(leaf))
    return leaf
