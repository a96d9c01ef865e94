import itertools

import numpy as np
import pytest
import tensorflow as tf

import tfmulti
from tests.null_driver import record


def on(gpus, **settings):
    return lambda: tfmulti.scope(devices=list(range(gpus)), **settings)


def crossed(names, first, second):
    """Parameters for each value of two settings. Their other pairs are `thorough`."""
    pairs = itertools.product(enumerate(first), enumerate(second))
    cases = [
        pytest.param(a, b, marks=() if i == j else pytest.mark.thorough) for (i, a), (j, b) in pairs
    ]
    return pytest.mark.parametrize(names, cases)


def repeated(*columns):
    """Batches of one static shape."""
    with tf.device("CPU:0"):
        return tf.data.Dataset.from_tensors(columns).repeat()


def each_step(model, data, gpus=2):
    """The calls on each GPU in a steady step. The difference leaves out what an epoch adds."""

    def fit(steps):
        with record.counting(gpus) as calls:
            model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0)
        return calls

    _, short, long = fit(4), fit(4), fit(24)
    return {kind: np.round((long[kind] - short[kind]) / 20).tolist() for kind in long}


def peaks(run, gpus=2):
    """The bytes that `run` takes on each GPU at its height."""
    names = [f"GPU:{i}" for i in range(gpus)]
    before = [tf.config.experimental.get_memory_info(name)["current"] for name in names]
    for name in names:
        tf.config.experimental.reset_memory_stats(name)
    run()
    after = [tf.config.experimental.get_memory_info(name)["peak"] for name in names]
    return np.subtract(after, before)
