"""What a step returns on each replica, combined into what it returns on one device."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfmulti.devices.slices import has_rows
from tfmulti.engine import replica as replicas
from tfmulti.engine.dependence import may_differ
from tfmulti.engine.replica import Replica

_PURPOSE = "the step's results"


def combine(replica: Replica, outputs: Any, *, predicting: bool) -> Any:
    """Join rows and average scalars, unless the trial found another rule for an output."""
    flat = [as_tensor(replica, value) for value in tf.nest.flatten(outputs)]
    means = []
    for i, value in enumerate(flat):
        if not is_own(replica, value):
            continue
        rule = replica.run.findings.outputs.get(i) or _usual_rule(replica, value, predicting)
        if rule == "count":  # a whole number that was 0 in the trial
            rule = "sum" if may_differ(replica, value, set()) else "first"
        if rule == "mean":
            means.append(i)
        else:
            flat[i] = RULES[rule](replica, value)
    for i, mean in zip(means, _means(replica, [flat[i] for i in means]), strict=True):
        flat[i] = mean
    return tf.nest.pack_sequence_as(outputs, flat)


def is_own(replica: Replica, value: Any) -> bool:
    """Whether an output may differ between replicas."""
    return (
        isinstance(value, tf.Tensor | tf.RaggedTensor | tf.SparseTensor)
        and id(value) not in replica.agreed
    )


def as_tensor(replica: Replica, value: Any) -> Any:
    """Read a variable that a step returned, and leave anything else as it is."""
    if isinstance(value, tf.Variable | keras.Variable):
        value = tf.convert_to_tensor(value)
        replica.agreed[id(value)] = value
    return value


def _usual_rule(replica: Replica, value: Any, predicting: bool) -> str:
    if has_rows(value):
        length = value.shape[0] if value.shape.rank else None
        size = replica.share.size
        if predicting or length is None or (isinstance(size, int) and length == size):
            return "rows"
    return "first" if value.dtype == tf.string else "mean"


def _rows(replica: Replica, value: Any) -> Any:
    return replica.meet_all(_PURPOSE, replica.own_rows(value), on_host=True)


def _means(replica: Replica, values: list[tf.Tensor]) -> list[tf.Tensor]:
    floats = [v if v.dtype.is_floating else tf.cast(v, tf.float64) for v in values]
    sums = replica.add(_PURPOSE, [replicas.scaled(v, replica.share.weight) for v in floats])
    return [
        total if value.dtype.is_floating else tf.cast(tf.round(total), value.dtype)
        for value, total in zip(values, sums, strict=True)
    ]


def _over_replicas(reduce: Callable[..., tf.Tensor]) -> Callable[[Replica, Any], Any]:
    def rule(replica: Replica, value: tf.Tensor) -> tf.Tensor:
        numbers = tf.cast(value, tf.int64) if value.dtype == tf.bool else value
        return tf.cast(reduce(_rows(replica, numbers[None]), axis=0), value.dtype)

    return rule


# In the order that the trial prefers when several fit.
RULES: dict[str, Callable[[Replica, Any], Any]] = {
    "rows": _rows,
    "mean": lambda replica, value: _means(replica, [value])[0],
    "sum": _over_replicas(tf.reduce_sum),
    "max": _over_replicas(tf.reduce_max),
    "min": _over_replicas(tf.reduce_min),
    "first": lambda _, value: value,
}
