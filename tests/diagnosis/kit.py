"""Small models and data with a bottleneck planted in them."""

import contextlib
import time

import keras
import numpy as np
import tensorflow as tf

import tfmulti


def scope(devices):
    """With 0, no scope at all."""
    if not devices:
        return contextlib.nullcontext()
    return tfmulti.scope(devices="cpu", virtual_devices=devices)


def net(*widths, extra=(), optimizer="sgd", **options):
    hidden = [keras.layers.Dense(width, activation="tanh") for width in widths]
    model = keras.Sequential([keras.Input(widths[:1]), *hidden, *extra, keras.layers.Dense(1)])
    model.compile(optimizer, "mse", **options)
    return model


def arrays(rows, width=8):
    x = np.random.default_rng(0).normal(size=(rows, width)).astype("float32")
    return x, x[:, :1]


def repeated(rows, steps, width=8, delay=0.0):
    """`steps` equal batches, each of which takes `delay` seconds to make."""

    def slow(x, y):
        late = tf.numpy_function(lambda x: time.sleep(delay) or x, [x], tf.float32)
        return tf.ensure_shape(late, x.shape), y

    data = tf.data.Dataset.from_tensors(arrays(rows, width)).repeat(steps)
    return data.map(tf.autograph.experimental.do_not_convert(slow)) if delay else data


def fit(model, data, *callbacks, **options):
    options = {"shuffle": False, "verbose": 0, **options}
    return model.fit(data, callbacks=list(callbacks), **options)


def watched(model, data, **options):
    monitor = tfmulti.Monitor()
    fit(model, data, monitor, **options)
    return monitor.report
