"""Batches from the data that `check` and `explain` are given."""

from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from tfmulti.aliases import Data, Nest
from tfmulti.errors import Error


def batches(data: Data, batch_size: int) -> Iterator[Nest]:
    """The batches of an iterable, or arrays cut to `batch_size`."""
    if isinstance(data, keras.utils.PyDataset):
        return (data[i] for i in range(data.num_batches or 2**31))
    found = lengths(data)
    if not found:
        return (batch for batch in data)
    if len(found) > 1:
        raise Error(
            f"The arrays differ in length: {sorted(found)}. Pass one label for each example."
        )
    arrays = tf.nest.map_structure(np.asarray, tuple(data) if isinstance(data, list) else data)
    return (
        tf.nest.map_structure(lambda array, at=start: array[at : at + batch_size], arrays)
        for start in range(0, max(found), batch_size)
    )


def lengths(data: Data) -> set[int]:
    """The lengths in a nest of arrays, with 0 for a scalar. Anything else has none."""
    leaves = tf.nest.flatten(data)
    if not all(hasattr(leaf, "__array__") for leaf in leaves) or _is_list_of_batches(data):
        return set()
    return {len(leaf) if np.ndim(leaf) else 0 for leaf in leaves}


def _is_list_of_batches(data: Data) -> bool:
    """Batches are alike, where the parts of `[x, y]` or `[x, y, weights]` are not."""
    if not isinstance(data, list):
        return False
    if len(data) > 3 or all(isinstance(item, tuple) for item in data):
        return True
    return all(_outline(item) == _outline(data[0]) for item in data)


def _outline(batch: Nest) -> Nest:
    """What the batches of one source share. Those in a dict or list may differ in padding."""
    if tf.nest.is_nested(batch):
        return tf.nest.map_structure(np.ndim, batch)
    return np.shape(batch)[1:], np.asarray(batch).dtype.kind
