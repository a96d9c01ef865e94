"""A starved user is told only what keeps the batches of the pipeline at hand."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tfmulti.data.advice import remedies


def files():
    return tf.data.Dataset.from_tensor_slices(["a", "b"])


def load(name):
    return tf.reshape(tf.io.decode_raw(tf.io.read_file(name), tf.float32), [4, 4, 3])


def noise(image):
    return image + tf.random.normal([])


def python(image):
    return tf.numpy_function(np.flip, [image], image.dtype)


CACHE, PARALLEL = ".cache() right after `load`", "the map of `load`"


@pytest.mark.parametrize(
    ("make", "offloads", "said", "unsaid"),
    [
        (lambda: files().map(load).batch(2), True, [CACHE, PARALLEL, "prefetch"], ["offload"]),
        (lambda: files().map(load).map(noise).batch(2), False, [CACHE, "Move `noise`"], []),
        (lambda: files().map(load).map(noise).batch(2), True, [CACHE], ["noise"]),
        (
            lambda: files().shuffle(2).map(load).batch(2).prefetch(1),
            True,
            [],
            ["cache", "prefetch"],
        ),
        (lambda: files().repeat().map(load, 2), True, [], ["cache", "parallel"]),
        (lambda: files().map(lambda name: noise(load(name))), True, [], ["cache", "parallel"]),
        (lambda: files().map(load).cache().map(python), True, ["if its Python"], ["cache"]),
        (
            lambda: files().map(load, 2).cache().map(layers.RandomFlip()).shuffle(2).prefetch(1),
            True,
            ["`RandomFlip`", "a later shuffle"],
            ["cache", "parallel"],
        ),
    ],
)
def test_the_advice_fits_the_pipeline(make, offloads, said, unsaid):
    text = remedies(make(), offloads=offloads)
    assert [part for part in (*said, *unsaid) if part in text] == said
