"""Let the workers compare their validation data before `fit` changes a weight.

Keras would open that data only after the first epoch.
"""

import contextlib
import contextvars
import random
from typing import Any

import keras
import numpy as np

from tfmulti import lifetimes
from tfmulti.devices import group as groups
from tfmulti.input import batches, samples
from tfmulti.input.batches import Batch

# What the running `fit` was called with.
_given: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("fit")


def fitting(given: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Around a `fit` with these arguments. Its iterator is not told of the validation data."""
    return lifetimes.holding(_given, given)


def arguments(model: keras.Model) -> dict[str, Any] | None:
    """What Keras would build the iterator of the running `fit`'s validation data from."""
    group, given = groups.owner(model), _given.get({})
    if not group or group.workers == 1 or given.get("validation_data") is None:
        return None
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(given["validation_data"])
    return {
        "x": x,
        "y": y,
        "sample_weight": sample_weight,
        "batch_size": given.get("validation_batch_size") or given.get("batch_size"),
        "steps_per_execution": model.steps_per_execution,
        "steps_per_epoch": given.get("validation_steps"),
        "shuffle": False,
    }


def first_item(items: keras.utils.PyDataset) -> Batch:
    """Its first batch. The global random state stays as it was, as in a run of one process."""
    states = random.getstate(), np.random.get_state()
    try:
        return batches.of(samples.first(items))
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
