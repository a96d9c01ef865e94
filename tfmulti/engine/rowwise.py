"""Whether a loss or a metric scores each row by itself. If not, it gets all the rows."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfmulti.compat import parts
from tfmulti.compat.hooks import is_library
from tfmulti.devices.slices import has_rows, row_count, take_rows
from tfmulti.engine import replica as replicas
from tfmulti.engine.replica import Replica

# Keras's functions that reduce over the batch or compare rows with each other.
_COUPLED = ("circle", "dice", "tversky")


def is_known(part: Any) -> bool:
    """Whether `part` is a loss, metric, function or name of Keras's that keeps rows apart."""
    if isinstance(part, str):
        return part.lower() not in _COUPLED
    if isinstance(part, keras.Loss | keras.Metric):
        function, options = parts.wrapped_function(part)
        axis = options.get("axis", getattr(part, "axis", -1))
        across_rows = axis is None or 0 in np.ravel(axis)
        return is_library(type(part)) and not across_rows and (not function or is_known(function))
    return is_library(part) and getattr(part, "__name__", "") not in _COUPLED


def holds(replica: Replica, part: Any, function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether `function`, which computes `part`, may be given this replica's rows alone."""
    if any(len(getattr(value, "shape", ())) < 2 for value in tf.nest.flatten(arguments[1])):
        return False  # Keras's functions reduce over the last axis, and here that is the batch
    if is_known(part):
        return True
    found = replica.run.findings.rowwise
    if replica.run.whole and found.get(part, True):
        with replicas.acting_as(None):
            found[part] = _is_rowwise(function, *arguments)
    return found.get(part, False)


def gathered(replica: Replica, purpose: str, arguments: Any) -> Any:
    """`arguments` with every replica's rows, and with their masks."""

    def whole(value: Any) -> Any:
        if isinstance(value, keras.Variable | tf.Variable) or not has_rows(value):
            return value
        joined = replica.join(purpose, value)
        if (mask := parts.get_mask(value)) is not None:
            joined = joined if replica.run.whole else tf.identity(joined)
            parts.set_mask(joined, replica.join(purpose, mask))
        return joined

    return tf.nest.map_structure(whole, arguments)


def _is_rowwise(function: Callable[..., Any], y_true: Any, y_pred: Any) -> bool:
    """Compare the function on the trial's rows with the function on each row alone."""

    def nudged(value: Any) -> Any:
        # A new model's outputs can be all alike, which would hide what the function does.
        if not isinstance(value, tf.Tensor) or not value.dtype.is_floating:
            return value
        factors = np.random.default_rng(0).uniform(0.5, 1, value.shape.as_list())
        return (value + 0.01) * tf.cast(factors, value.dtype)

    def score(arguments: Any) -> Any:
        return np.asarray(function(*tf.nest.map_structure(_as_float, arguments)), "float64")

    def row(arguments: Any, i: int) -> Any:
        return tf.nest.map_structure(lambda v: take_rows(v, i, 1) if has_rows(v) else v, arguments)

    # Whatever goes wrong on one row is a reason to gather, which is always right.
    with contextlib.suppress(Exception):
        rows = row_count(tf.nest.flatten(y_pred)[0])
        probes = [(y_true, y_pred), (y_true, tf.nest.map_structure(nudged, y_pred))]
        for arguments in probes:
            together = score(arguments)
            alone = np.concatenate([score(row(arguments, i)) for i in range(min(rows, 16))])
            if together.ndim == 0 or len(together) != rows:
                return False
            np.testing.assert_allclose(alone, together[:16], rtol=1e-4, atol=1e-7)
        return bool(rows > 1)
    return False


def _as_float(value: Any) -> Any:
    """Keras hands losses and metrics their arguments as float32."""
    return tf.cast(value, tf.float32) if tf.is_tensor(value) and value.dtype != tf.string else value
