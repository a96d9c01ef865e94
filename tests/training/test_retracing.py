"""A trace with open sizes is used only if the user's Python has not looked at them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmulti
from tests.partition.steps import normal
from tests.training.kit import on

TABLE = np.arange(64, dtype="float32").reshape(16, 4)


def positions(x):
    return x + tf.constant(TABLE)[: x.shape[1]]


def unpacked(x):
    batch, _, _ = x.shape
    return x + tf.reduce_sum(tf.constant(TABLE)[:batch])


def in_a_branch(x):
    return tf.cond(x[0, 0, 0] < 99, lambda: unpacked(x), lambda: x)


READERS = {
    "bound": lambda: positions,
    "unpacked": lambda: unpacked,
    "compared": lambda: lambda x: x * (2.0 if x.shape[0] == 5 else 1.0),
    "whole": lambda: lambda x: x * (2.0 if x.shape[:2].as_list() == [5, 5] else 1.0),
    "method": lambda: lambda x: x * (x.get_shape()[1] or 1),
    "elements": lambda: lambda x: x * (x.shape.num_elements() or 1),
    "branch": lambda: in_a_branch,
    "function": lambda: (lambda inner: lambda x: inner(x))(tf.function(unpacked)),
    "layer": lambda: keras.layers.Lambda(unpacked),
}


@pytest.mark.core
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", READERS)
def test_python_that_reads_a_size_gets_the_real_one(name, devices):
    with on(devices)():
        step = tfmulti.step(READERS[name]())
    for x in (normal(6, 5, 4), normal(5, 5, 4), normal(4, 7, 4), normal(5, 3, 4)):
        np.testing.assert_allclose(step(x), READERS[name]()(tf.constant(x)), 1e-5)


@pytest.mark.parametrize("devices", [1, 2])
def test_only_the_sizes_that_are_read_cause_traces(devices):
    def total(x):
        return tf.reduce_sum(x) * x.shape[0] / x.shape[-1] * len(x.shape)

    with on(devices)():
        step = tfmulti.step(total)
    for length in range(1, 6):
        assert step(tf.ones((4, length, 2))) == 48 * length
    assert len(step.functions) == 2


def test_an_error_at_run_time_names_the_users_line():
    def look_up(x):
        return tf.gather(tf.ones(3), x)

    with on(2)():
        step = tfmulti.step(lambda x: tf.map_fn(look_up, x, fn_output_signature=tf.float32))
        straight = tfmulti.step(look_up)
    line = look_up.__code__.co_firstlineno + 1
    for run in (straight, step):
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf"(?s)line {line}, .*not in"):
            run(tf.fill([4, 2], 7))
