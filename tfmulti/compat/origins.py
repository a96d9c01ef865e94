"""What a link of a tf.data pipeline was given, for which tf.data has no public way to ask."""

from typing import Any

import tensorflow as tf

from tfmulti.compat import datasets

# Not buffer sizes, thread counts or cache files, which may differ from machine to machine.
_CHOOSING = ("_tensors", "_filenames", "_index", "_count", "_start", "_stop", "_step")


def tensors(link: tf.data.Dataset) -> list[Any]:
    """The arrays, file names and numbers that decide which rows the link passes on."""
    given = tf.nest.flatten([vars(link).get(name) for name in _CHOOSING])
    # Some readers keep their file names in a dataset that they do not report as an input.
    if isinstance(names := vars(link).get("_filenames"), tf.data.Dataset):
        given += [tensor for inner in datasets.links(names) for tensor in tensors(inner)]
    return [value for value in given if tf.is_tensor(value)]


def shuffle_seeds(link: tf.data.Dataset) -> list[int]:
    """The pair of seeds of a `shuffle`, both 0 if it has none."""
    return [int(link._seed), int(link._seed2)]
