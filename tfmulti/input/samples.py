"""A few batches of a user's data, for whatever looks at a step without training on all of it."""

from collections.abc import Iterable, Iterator

import keras
import numpy as np
import tensorflow as tf

from tfmulti.aliases import Data, Nest
from tfmulti.compat import callbacks
from tfmulti.errors import RequestError

_TAKES = "Pass arrays as (x, y), or a batched dataset that is not used up."


def first(data: Data, batch_size: int = 32) -> Nest:
    return some(data, batch_size, 1)[0]


def some(data: Data, batch_size: int, most: int) -> list[Nest]:
    """The first batches of an iterable, or of arrays that are cut to `batch_size`."""
    found = [batch for _, batch in zip(range(most), _batches(data, batch_size), strict=False)]
    if not found:
        raise RequestError(f"The data has no examples. {_TAKES}")
    return found


def _batches(data: Data, batch_size: int) -> Iterator[Nest]:
    if isinstance(data, keras.utils.PyDataset):
        return (data[i] for i in range(data.num_batches or 2**31))
    found = lengths(data)
    if len(found) > 1:
        raise RequestError(
            f"The arrays differ in length: {sorted(found)}. Pass one label for each example."
        )
    if found:
        return _cut(tuple(data) if isinstance(data, list) else data, max(found), batch_size)
    if isinstance(data, str) or not isinstance(data, Iterable):
        raise RequestError(f"tfmulti cannot read data from a {type(data).__name__}. {_TAKES}")
    return iter(data)


def _cut(arrays: Nest, length: int, batch_size: int) -> Iterator[Nest]:
    """NumPy's arrays are not copied. Keras converts the other kinds, such as ragged ones."""
    if not all(isinstance(leaf, np.ndarray | tf.Tensor) for leaf in tf.nest.flatten(arrays)):
        for batch in callbacks.as_dataset(arrays, batch_size=batch_size)[0]:
            yield batch[0] if isinstance(arrays, tuple) else batch  # Keras wraps a tuple in another
        return
    for start in range(0, length, batch_size):
        yield tf.nest.map_structure(lambda array, at=start: array[at : at + batch_size], arrays)


def lengths(data: Data) -> set[int]:
    """The lengths in a nest of arrays, with 0 for a scalar. Anything else has none."""
    leaves = [leaf for leaf in tf.nest.flatten(data) if leaf is not None]
    if not all(hasattr(leaf, "shape") for leaf in leaves) or _is_list_of_batches(data):
        return set()
    return {leaf.shape[0] if len(leaf.shape) else 0 for leaf in leaves}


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
