"""Small models and data."""

import contextlib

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


def repeated(rows, steps, width=8):
    """`steps` equal batches."""
    return tf.data.Dataset.from_tensors(arrays(rows, width)).repeat(steps)


def fit(model, data, *callbacks, **options):
    options = {"shuffle": False, "verbose": 0, **options}
    return model.fit(data, callbacks=list(callbacks), **options)


def watched(model, data, **options):
    monitor = tfmulti.Monitor()
    fit(model, data, monitor, **options)
    return monitor.report
