"""Batches from the data that `check` and `explain` are given."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfmulti.errors import Error


def batches(data: Any, batch_size: int) -> Iterator[Any]:
    """Those of an iterable, or arrays cut to `batch_size`."""
    if isinstance(data, keras.utils.PyDataset):
        return (data[i] for i in range(data.num_batches or 2**31))
    if not all(hasattr(leaf, "__array__") for leaf in tf.nest.flatten(data)):
        return (batch for batch in data)
    arrays = tf.nest.map_structure(np.asarray, tuple(data) if isinstance(data, list) else data)
    lengths = {len(array) for array in tf.nest.flatten(arrays)}
    if len(lengths) > 1:
        raise Error(
            f"The arrays differ in length: {sorted(lengths)}. Pass one label for each example."
        )
    return (
        tf.nest.map_structure(lambda array, at=start: array[at : at + batch_size], arrays)
        for start in range(0, max(lengths, default=0), batch_size)
    )
