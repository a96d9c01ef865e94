"""Time what a partitioned step sends between the devices, on an all-reduce of that size."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import keras
import tensorflow as tf

from tfmulti.aliases import Nest
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.input import batches, stopwatch
from tfmulti.log import logger
from tfmulti.multiworker import peers
from tfmulti.partition.summary import Summary
from tfmulti.training import trainer
from tfmulti.training.program import Program

_LEAST, _MOST = 40_000, 16 << 20  # bytes. Fewer take no time, and more are timed on this many.
_CALLS = 5  # a fixed number, since all workers must make the same calls


@runtime_checkable
class Listener(Protocol):
    """A callback that wants to know how long the training step communicates."""

    def on_traffic_timed(self, seconds: float, took: float) -> None:
        """Just before `on_train_end`: a step's `seconds`, and how long timing them `took`."""


def time_for_listeners(group: Group, callbacks: keras.callbacks.CallbackList) -> None:
    """At the end of `fit`. If any worker has a listener, all take part."""
    listeners = [callback for callback in callbacks.callbacks if isinstance(callback, Listener)]
    function, began = callbacks.model.train_function, stopwatch.now()
    is_wanted = listeners and isinstance(function, trainer.Mirrored)
    size = bytes_of([form.summary for form in function.program.partitioned]) if is_wanted else 0
    if group.workers > 1:
        size = max(peers.program().exchange("the end of training", size))
    measured = seconds(group, size)
    for listener in listeners:
        listener.on_traffic_timed(measured, stopwatch.now() - began)


def bytes_of(summaries: Sequence[Summary]) -> int:
    """The size of an all-reduce that sends as much as the largest of these steps.

    An all-gather and a reduce-scatter each send half as much as an all-reduce of their size.
    """
    return max(
        ((summary.by_axis.total() + summary.reduced) // 2 for summary in summaries), default=0
    )


def seconds(group: Group, size: int) -> float:
    """What all-reducing so many bytes takes longer than all-reducing one number."""
    if size < _LEAST:
        return 0.0

    def timed(floats: int) -> float:
        return fastest(all_reduce(group, lambda _: tf.ones([floats])))

    part = min(size, _MOST)
    try:
        with groups.outside_scope():
            return max(timed(part // 4) - timed(1), 0.0) * size / part
    except tf.errors.ResourceExhaustedError:
        logger.warning("The devices have no memory left to time their communication in.")
        return 0.0


def all_reduce(
    group: Group, vector_of: Callable[[int], tf.Tensor], *, from_each: bool = False
) -> Callable[[], Nest]:
    """A call that sums a vector of each of this worker's devices over all, as a step does.

    It returns the sum, or `from_each` device the sum that it got.
    """
    parts = []
    for index, device in enumerate(group.devices):
        with tf.device(device):
            parts.append([tf.expand_dims(vector_of(index), 0)])

    def step(rows: tf.Tensor) -> tf.Tensor:
        total = tf.reduce_sum(rows, 0)
        return tf.zeros_like(rows) + total if from_each else total

    batch = dataclasses.replace(batches.of(parts[0][0]), parts=parts, total=group.replicas)
    return functools.partial(Program(group, step, "The sum"), batch)


def fastest(call: Callable[[], object]) -> float:
    """The seconds of the quickest of a few calls."""
    times = []
    for _ in range(_CALLS):
        began = stopwatch.now()
        call()
        tf.test.experimental.sync_devices()
        times.append(stopwatch.now() - began)
    return min(times)
