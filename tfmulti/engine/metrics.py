"""A metric has one state for the whole batch, and is updated once for all replicas."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfmulti.compat import parts
from tfmulti.compat.hooks import is_library
from tfmulti.compat.strategy import no_strategy
from tfmulti.devices import mirroring
from tfmulti.devices.slices import has_rows
from tfmulti.engine import collectives, rowwise
from tfmulti.engine import replica as replicas
from tfmulti.engine.replica import Replica

_PURPOSE = "a metric"


def update(original: Callable[..., Any], metric: keras.Metric, *args: Any, **kwargs: Any) -> Any:
    """Queue this replica's part of an update, so that a step's updates travel together."""
    replica = replicas.current()
    if replica is None or isinstance(metric, parts.METRIC_LISTS):
        return original(metric, *args, **kwargs)
    replica.require_top_level(_PURPOSE)
    mirroring.adopt_variables(replica.group, metric.variables, single=True)

    if (
        type(metric).update_state is keras.metrics.Mean.update_state
        or type(metric) is keras.metrics.Sum
    ):
        args, kwargs = _with_batch_weight(replica, *args, **kwargs), {}
    arguments = (args, kwargs)
    rows = [has_rows(value) for value in tf.nest.flatten(arguments) if value is not None]
    if not any(rows):
        _queue_scalars(replica, lambda a, k: original(metric, *a, **k), arguments)
    elif all(rows) and _adds_up(replica, metric, args):  # a scalar weight counts once a batch
        _queue_increments(replica, metric, lambda: original(metric, *args, **kwargs))
    else:
        args, kwargs = rowwise.gathered(replica, _PURPOSE, arguments)
        once(replica, lambda: original(metric, *args, **kwargs))
    return None


def read_or_reset(original: Callable[..., Any], metric: keras.Metric, *args: Any) -> Any:
    """Give every replica the whole batch's result, or reset the one state."""
    replica = replicas.current()
    if replica is None:
        return original(metric, *args)
    mirroring.adopt_variables(replica.group, metric.variables, single=True)
    return once(replica, lambda: original(metric, *args))


def once(replica: Replica, action: Callable[[], Any]) -> Any:
    """Carry out the queued updates and then `action`, once on each worker."""
    group = replica.group

    def merge(queues: list[Any]) -> list[Any]:
        values = [[tensor for tensors, _ in queue for tensor in tensors] for queue in queues]
        local = replica.run.whole or not values[0]
        sums = iter(values[0] if local else collectives.add(group, values)[0])
        with no_strategy(), tf.device(group.devices[0]):
            for tensors, finish in queues[0]:
                finish([next(sums) for _ in tensors])
            return [action()] * len(queues)

    queue, replica.updates = replica.updates, []
    result = replica.meet(_PURPOSE, queue, merge)
    replica.agreed.update((id(value), value) for value in tf.nest.flatten(result))
    # Each replica gets its own containers, since steps add to the dict that they are given.
    return tf.nest.map_structure(lambda value: value, result)


def _with_batch_weight(replica: Replica, values: Any, sample_weight: Any = None) -> tuple[Any, Any]:
    """Keras weighs a batch's loss by its number of rows, and that must be the whole batch's."""
    size, total = replica.share.size, replica.share.total
    values = tf.constant(float(values)) if isinstance(values, int) else values  # a row count?
    weight = sample_weight
    if isinstance(weight, tf.Tensor) and weight.shape.rank == 0 and weight.dtype.is_integer:
        known = tf.get_static_value(weight)
        weight = tf.cast(weight, tf.int32) if known is None else int(known)
    elif not isinstance(weight, int):
        return values, sample_weight
    if isinstance(weight, int) and isinstance(size, int):
        return values, tf.constant(float(total if weight == size else weight))
    return values, tf.cast(tf.where(tf.equal(weight, size), total, weight), tf.float32)


def _adds_up(replica: Replica, metric: keras.Metric, args: tuple[Any, ...]) -> bool:
    """Whether the states for parts of a batch sum to the state for all of it."""
    if not isinstance(metric, keras.metrics.MeanMetricWrapper):
        return rowwise.is_known(metric)
    if len(args) < 2 or not is_library(type(metric)):
        return False
    function, options = parts.wrapped_function(metric)
    return rowwise.holds(replica, metric, lambda *pair: function(*pair, **options), *args[:2])


def _queue_scalars(replica: Replica, finish: Callable[..., Any], arguments: Any) -> None:
    """Values that describe the batch, such as its loss: combine them, then update."""
    flat = tf.nest.flatten(arguments)
    places = [i for i, value in enumerate(flat) if isinstance(value, tf.Tensor)]
    values = [replica.scalar("a metric's input", tf.cast(flat[i], tf.float32)) for i in places]

    def with_sums(sums: list[tf.Tensor]) -> None:
        for i, total in zip(places, sums, strict=True):
            dtype = flat[i].dtype
            flat[i] = tf.cast(total if dtype.is_floating else tf.round(total), dtype)
        finish(*tf.nest.pack_sequence_as(arguments, flat))

    replica.updates.append(([replicas.scaled(v, replica.share.weight) for v in values], with_sums))


def _queue_increments(replica: Replica, metric: keras.Metric, run: Callable[[], Any]) -> None:
    """Update an empty state with this replica's rows. No rows leave the device."""
    with replicas.acting_as(None), no_strategy():
        empty = [(v, tf.zeros(v.shape, v.dtype)) for v in metric.variables]
        with keras.StatelessScope(empty) as scope:
            run()
    pairs = [(v, scope.get_current_value(v)) for v in metric.variables]
    pairs = [(v, increment) for v, increment in pairs if increment is not None]

    def with_sums(sums: list[tf.Tensor]) -> None:
        for (variable, _), total in zip(pairs, sums, strict=True):
            variable.value.assign_add(total)

    increments = [replicas.scaled(increment, replica.share.real) for _, increment in pairs]
    replica.updates.append((increments, with_sums))
