"""Batches from a dataset, cut and sent ahead to the devices where that pays.

A batch is fetched before the traced step and not inside it. That costs one eager op, and in
return the end of the data never interrupts a step, and the wait for input can be timed.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tfmulti.aliases import InputDataset, Tensor
from tfmulti.compat import epochs, iterators
from tfmulti.compat.datasets import padding_values
from tfmulti.compat.graph import tracing
from tfmulti.devices.group import HOST, Group
from tfmulti.devices.slices import divide
from tfmulti.input import batches, carriers
from tfmulti.input.batches import Batch, Form, Transform
from tfmulti.input.distribution import Distributor
from tfmulti.input.read_ahead import read_ahead
from tfmulti.input.starvation import Meter
from tfmulti.input.stopwatch import Stopwatch

_SPECS = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)


class Feed:
    """An iterable of `Batch`es for the step. Each iterator is one pass over the dataset."""

    def __init__(
        self,
        group: Group,
        dataset: InputDataset,
        transform: Transform | None = None,
        meter: Meter | None = None,
        distributor: Distributor | None = None,
        length: int | None = None,  # in batches, for a dataset that does not know its own
        compiled: bool = True,  # whether the step runs under XLA
    ) -> None:
        self._group, self._compiled = group, compiled
        self._distributor = distributor
        self._dataset = self._distributor.dataset if self._distributor else dataset
        self._length = None if self._distributor else length
        self.meter = meter
        self.keeps_whole = False  # the step's mesh divides batches in its own way
        # None stands for a part that is missing, however the dataset carries it.
        spec = tf.nest.map_structure(
            lambda leaf: leaf if isinstance(leaf, _SPECS) else None, dataset.element_spec
        )
        self._form = Form(spec, lambda leaf: leaf is not None)
        self._specs = self._form.tensors(spec)
        varies = not epochs.FETCHES_EAGERLY and any(
            part.shape.rank and part.shape[0] is None for part in self._specs
        )
        # A batch without tensors, of which every real one is a copy.
        self._template = Batch(self._form, (), transform=transform, varies=varies, zipped=True)
        self._senders: dict[tuple[bool, ...], tracing.FlatCaller] = {}

    def __iter__(self) -> Iterator[Batch]:
        return self.over(self._dataset, whole=True)

    def over(self, dataset: InputDataset, *, whole: bool) -> Iterator[Batch]:
        """One pass over `dataset`: the feed's own if it is `whole`, or else a part of that."""
        read = functools.partial(self._on_host, dataset, self._length if whole else None)
        sends_ahead = self._group.own_memory and self._specs and all(map(_can_be_sent, self._specs))
        if self._distributor:
            send = self._sent if sends_ahead else None
            source = self._distributor.batches(read, self._template, send)
        else:
            source = _ahead(map(self._sent, read())) if sends_ahead else read()
        # The first batch is not timed: it waits for the pipeline to start, and its step may trace.
        yield from itertools.islice(source, 1)
        watch = Stopwatch()
        while True:
            with watch.fetching():
                batch = next(source, None)
            if batch is None:
                return
            watch.begin()
            yield batch
            lap = watch.end()
            if self.meter:
                self.meter.record(lap.waited, lap.stepping - lap.waited)

    def _on_host(self, dataset: InputDataset, length: int | None) -> Iterator[Batch]:
        if not isinstance(dataset, tf.data.Dataset):  # the user has distributed it
            padding = padding_values(dataset)
            yield from (
                batches.of(element, self._template.transform, padding) for element in dataset
            )
            return
        yield from map(self._template.holding, _elements(dataset, self._form, length))

    def _sent(self, batch: Batch) -> Batch:
        batch = carriers.carried(batch) if self._compiled else batch
        if self.keeps_whole or 0 in batch.device_counts(self._group):
            return batch
        if batch.divided not in self._senders:
            self._senders[batch.divided] = self._sender(batch.divided, batch.parts[0])
        return dataclasses.replace(batch, parts=self._senders[batch.divided](list(batch.parts[0])))

    def _sender(self, divided: tuple[bool, ...], like: Sequence[tf.Tensor]) -> tracing.FlatCaller:
        """One call that cuts a batch and copies the slices to all devices at once."""
        devices = self._group.devices

        def send(*tensors: tf.Tensor) -> list[list[tf.Tensor]]:
            parts = []
            for index, device in enumerate(devices):
                with tf.device(HOST):
                    examples = tf.shape(tensors[divided.index(True)])[0]
                    start, count = divide(examples, len(devices), index)
                    cut = [
                        t[start : start + count] if d else t
                        for t, d in zip(tensors, divided, strict=True)
                    ]
                with tf.device(device):
                    parts.append(
                        [tf.identity(t) if d else t for t, d in zip(cut, divided, strict=True)]
                    )
            return parts

        specs = [tf.TensorSpec([None] * tensor.shape.rank, tensor.dtype) for tensor in like]
        return tracing.FlatCaller(tf.function(send, autograph=False).get_concrete_function(*specs))


def _elements(dataset: tf.data.Dataset, form: Form, length: int | None) -> Iterator[list[Tensor]]:
    """The tensors of one pass, whose iterator is freed on another thread once it is spent.

    Freeing one often waits for tf.data's tuner to wake, for up to as long as the pass took.
    """
    with tf.device(HOST):
        length = length or int(dataset.cardinality())
        held = [iterators.reader(dataset, form.tensors, length)]
    # Keras asks for no batch after the last that it expects, so that one is kept back.
    yield from itertools.islice(held[0], length - 1 if length > 0 else None)
    last = list(itertools.islice(held[0], 1))
    with contextlib.suppress(tf.errors.FailedPreconditionError):  # a wrong `assert_cardinality`
        last += itertools.islice(held[0], 1)  # reaching the end completes any cache
    threading.Thread(target=held.clear, name="tfmulti-release").start()
    yield from last


def _can_be_sent(spec: tf.TypeSpec) -> bool:
    """Text, ragged and sparse tensors stay on the host, so the step cuts those itself."""
    dense = isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None
    return dense and (spec.dtype.is_numeric or spec.dtype.is_bool)


def _ahead(source: Iterator[Batch]) -> Iterator[Batch]:
    """Advance `source` on another thread, so that its copies overlap the step."""
    pool = concurrent.futures.ThreadPoolExecutor(1, "tfmulti-feed")
    try:
        yield from read_ahead(source, pool)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
