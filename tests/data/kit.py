"""Small data and ways to read it back."""

import numpy as np
import tensorflow as tf

from tfmulti.data.builders import for_worker
from tfmulti.data.maps.device_maps import detach


def epoch(dataset):
    """An epoch's batches of numbers, as lists."""
    return [batch.tolist() for batch in dataset.as_numpy_iterator()]


def flat(batches):
    return [row for batch in batches for row in batch]


def worker_epochs(make, count):
    """Each worker's epoch, from a dataset of its own as in a process of its own."""
    return [epoch(for_worker(make(), index, count)) for index in range(count)]


def write_records(path, numbers):
    with tf.io.TFRecordWriter(str(path), "GZIP" if path.suffix == ".gz" else "") as writer:
        for number in numbers:
            writer.write(b"%08d" % number)
    return path


def parse_number(record):
    return tf.strings.to_number(record, tf.int64)


def images(rows=12, same=False):
    """uint8 images of 8 by 8 by 3, all different or all the same, and labels."""
    pixels = np.random.default_rng(0).integers(0, 256, (rows, 8, 8, 3), np.uint8)
    return (pixels[[0] * rows] if same else pixels), np.arange(rows) % 3


def on_device(dataset, rows=slice(None)):
    """What the detached maps make of some rows of the first batch."""
    source, maps = detach(dataset)
    assert maps is not None
    element = tf.nest.map_structure(lambda part: part[rows], next(iter(source)))
    return tf.nest.map_structure(np.asarray, maps(element))


def distinct(rows):
    return len({np.asarray(row).tobytes() for row in rows})
