"""Batches from a dataset, cut and sent ahead to the devices where that pays.

A batch is fetched before the traced step and not inside it. That costs one eager op for each
iterator, and in return the end of the data never interrupts a step, the trial can look at the
first batch without losing it, and the wait for input can be timed.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfmulti.compat import epochs
from tfmulti.engine import batches
from tfmulti.engine.batches import Batch, Form
from tfmulti.engine.group import HOST, Group
from tfmulti.engine.meter import Meter
from tfmulti.engine.rows import has_rows, row_count, window
from tfmulti.errors import Error

AHEAD = 2  # slices waiting on each device

_SPECS = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)


class Feed:
    """An iterable of `Batch`es. Each iterator is one pass over the dataset."""

    def __init__(
        self,
        group: Group,
        dataset: Any,
        transform: Callable[[Any], Any] | None = None,
        meter: Meter | None = None,
    ) -> None:
        self._group = group
        self._dataset = dataset
        self._transform = transform
        self._meter = meter or Meter()
        # None stands for a part that is missing, however the dataset carries it.
        spec = tf.nest.map_structure(
            lambda leaf: leaf if isinstance(leaf, _SPECS) else None, dataset.element_spec
        )
        self._form = Form(spec, lambda leaf: leaf is not None)
        self._specs = self._form.tensors(spec)
        self._varies = not epochs.FETCHES_EAGERLY and any(
            each.shape.rank and each.shape[0] is None for each in self._specs
        )

    def __iter__(self) -> Iterator[Batch]:
        if not isinstance(self._dataset, tf.data.Dataset):
            source = (batches.of(element) for element in self._dataset)  # already distributed
        else:
            source = self._dealt() if self._can_deal else self._whole()
        meter = self._meter
        while True:
            began = time.perf_counter()
            with tf.device(HOST):
                batch = next(source, None)
            if batch is None:
                return
            meter.waited += time.perf_counter() - began
            meter.batches += 1
            meter.rows += batch.total
            yield batch

    @property
    def _can_deal(self) -> bool:
        # Text, ragged and sparse tensors are the host's business, so the step cuts those itself.
        return (
            self._group.prefetch
            and all(
                isinstance(s, tf.TensorSpec) and s.dtype.is_numpy_compatible for s in self._specs
            )
            and all(s.dtype != tf.string and s.shape.rank is not None for s in self._specs)
            and any(s.shape.rank for s in self._specs)
        )

    def _batch(self, parts: list[Any], rows: int) -> Batch:
        return Batch(self._form, parts, rows, 0, rows, self._transform, self._varies)

    def _whole(self) -> Iterator[Batch]:
        for element in self._dataset:
            tensors = self._form.tensors(element)
            if self._group.replicas > 1:
                rows = batches.count_rows(tensors)
            else:
                rows = next((int(row_count(t)) for t in tensors if has_rows(t)), 1)
            yield self._batch([tensors], rows)

    def _dealt(self) -> Iterator[Batch]:
        devices = self._group.devices
        dealer = epochs.DealingIterator(self._slices, list(devices), AHEAD, AHEAD, HOST)
        try:
            for slices in dealer:
                yield self._batch([tensors for tensors, _ in slices], slices[0][1].shape[0])
        except tf.errors.InvalidArgumentError as error:
            if batches.UNEVEN_PARTS in error.message:
                raise Error(f"{batches.UNEVEN_PARTS}, {batches.UNEVEN_ADVICE}") from None
            raise

    @functools.cached_property
    def _slices(self) -> tf.data.Dataset:
        """Each batch as one element for each device, in the order that the dealer deals."""
        count = len(self._group.devices)
        single = not isinstance(self._dataset.element_spec, tuple)

        def cut(*element: Any) -> tuple[Any, ...]:
            tensors = self._form.tensors(element[0] if single else element)
            lengths = tf.stack([row_count(tensor) for tensor in tensors if has_rows(tensor)])
            rows = lengths[0]
            even = tf.Assert(tf.reduce_all(lengths == rows), [batches.UNEVEN_PARTS])
            with tf.control_dependencies([even]):
                # The batch's length rides in an empty tensor's shape, which the host can read
                # without waiting for a card.
                length = tf.zeros([rows, 0])
            spans = [window(rows, count, index) for index in range(count)]
            return tuple(
                (tuple(t[start : start + n] if has_rows(t) else t for t in tensors), length)
                for start, n in spans
            )

        def in_turn(*slices: Any) -> tf.data.Dataset:
            each = map(tf.data.Dataset.from_tensors, slices)
            return functools.reduce(tf.data.Dataset.concatenate, each)

        return self._dataset.map(cut).flat_map(in_turn).prefetch(count)
