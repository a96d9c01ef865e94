"""One batch on its way to the step, taken apart into tensors and the structure around them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfmulti.devices.group import HOST, Group
from tfmulti.devices.slices import divide, has_rows, row_count, take_rows, window
from tfmulti.engine import collectives
from tfmulti.errors import Error

_TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)
_VALUES = (bool, int, float, str, bytes)  # other Python objects count by identity


class Form:
    """A batch without its tensors: the nesting, and any Python values in it."""

    def __init__(self, element: Any, is_tensor: Callable[[Any], bool]) -> None:
        flat = tf.nest.flatten(element)
        self._places = [i for i, leaf in enumerate(flat) if is_tensor(leaf)]
        self._flat = [... if i in self._places else leaf for i, leaf in enumerate(flat)]
        self._structure = tf.nest.pack_sequence_as(element, self._flat)
        nesting = repr(tf.nest.pack_sequence_as(element, [None] * len(flat)))
        self.key = (nesting, *(repr(v) if isinstance(v, _VALUES) else id(v) for v in self._flat))

    def tensors(self, element: Any) -> list[Any]:
        """The tensors of an element that has this form."""
        flat = tf.nest.flatten(element)
        return [flat[i] for i in self._places]

    def fill(self, tensors: Sequence[Any]) -> Any:
        """The element with these tensors."""
        flat = list(self._flat)
        for place, tensor in zip(self._places, tensors, strict=True):
            flat[place] = tensor
        return tf.nest.pack_sequence_as(self._structure, flat)


@dataclasses.dataclass(frozen=True)
class Batch:
    """This worker's rows of one global batch."""

    form: Form
    parts: Sequence[Sequence[Any]]  # the tensors: whole, or already cut for each local replica
    rows: int  # how many are real; if none, the tensors still hold one row
    start: int  # of those rows in the global batch
    total: int  # rows in the global batch
    transform: Callable[[Any], Any] | None = None  # to run on each slice, on its device
    varies: bool = False  # trace for any batch size from the start

    def head(self, count: int) -> list[Any]:
        """The first `count` rows on the host, repeated if there are too few."""

        def first(column: Sequence[Any]) -> Any:
            if not has_rows(column[0]):
                return column[0]
            rows = take_rows(collectives.concat(column), 0, min(max(self.rows, 1), count))
            return take_rows(collectives.concat([rows] * -(-count // row_count(rows))), 0, count)

        with tf.device(HOST):
            return [first(column) for column in zip(*self.parts, strict=True)]

    def for_worker(self, group: Group) -> "Batch":
        """This worker's rows of a batch that every worker holds whole."""
        if group.workers == 1:
            return self
        start, rows = divide(self.total, group.workers, group.worker)
        span = window(self.total, group.workers, group.worker)
        with tf.device(HOST):
            tensors = [take_rows(t, *span) if has_rows(t) else t for t in self.parts[0]]
        return dataclasses.replace(self, parts=[tensors], rows=rows, start=start)


def count_rows(tensors: Sequence[Any]) -> int:
    """The batch's length, which all its tensors must agree on."""
    lengths = {int(row_count(tensor)) for tensor in tensors if has_rows(tensor)}
    if len(lengths) > 1:
        raise Error(
            f"The parts of a batch differ in length ({', '.join(map(str, sorted(lengths)))}), so "
            "it is not clear what a row is. Give every tensor of a batch the same first dimension, "
            "and let the step reach tables and constants by name. Or pass num_gpus=1."
        )
    if not any(lengths):
        raise Error(
            "The batch has no rows to divide among the devices. Pass arrays whose first axis is "
            "the batch, and call .batch(size) on a dataset."
        )
    return lengths.pop()


def of(element: Any, transform: Callable[[Any], Any] | None = None) -> Batch:
    """The batch for a nest of tensors or arrays that holds all its rows."""
    with tf.device(HOST):
        element = tf.nest.map_structure(_as_tensor, element)
    form = Form(element, lambda leaf: isinstance(leaf, _TENSORS))
    tensors = form.tensors(element)
    rows = count_rows(tensors)
    return Batch(form, [tensors], rows, 0, rows, transform)


def of_part(element: Any) -> Batch:
    """`of`, for this worker's part of a distributed dataset's batch, which may have no rows."""
    with tf.device(HOST):
        element = tf.nest.map_structure(_as_tensor, element)
    form = Form(element, lambda leaf: isinstance(leaf, _TENSORS))
    if any(has_rows(tensor) and row_count(tensor) for tensor in form.tensors(element)):
        return of(element)
    return Batch(form, (), 0, 0, 0)


def _as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, _TENSORS):
        return leaf
    if isinstance(leaf, tf.experimental.Optional):  # how Keras's generators carry a None
        return None
    if isinstance(leaf, tf.distribute.DistributedValues) and not isinstance(leaf, tf.Variable):
        return collectives.concat(leaf.values)
    if hasattr(leaf, "__array__") and not tf.is_tensor(leaf):
        return tf.convert_to_tensor(np.asarray(leaf))
    return leaf
