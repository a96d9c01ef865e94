"""Micro-batches give one device's result, whatever a custom gradient does."""

import keras
import pytest
import tensorflow as tf
from keras import layers

from tests.model_parallel.kit import assert_trains_the_same, mlp, one_batch

thorough = pytest.mark.thorough


def passing_back(change):
    @tf.custom_gradient
    def identity(x):
        return tf.identity(x), lambda upstream: change(upstream, x)

    return identity


def on_inputs(change, wrap=lambda function: function):
    return lambda: layers.Lambda(wrap(passing_back(change)), output_shape=(6,), name="odd")


def on_weight(change):
    class Quantized(layers.Dense):
        def call(self, x):
            return x @ passing_back(change)(tf.convert_to_tensor(self.kernel)) + self.bias

    return lambda: Quantized(6, name="odd")


def clipped(upstream, _):
    return tf.clip_by_norm(upstream, 0.01)


def assert_same(make):
    assert_trains_the_same(lambda: mlp(make()), one_batch(), micro_batches=2)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(on_inputs(clipped), marks=pytest.mark.core),
        on_weight(lambda g, _: tf.sign(g)),
        pytest.param(on_weight(lambda g, w: g + 0.1 * w), marks=thorough),
        pytest.param(on_weight(lambda g, w: 0.1 * w), marks=thorough),
        pytest.param(on_weight(lambda g, _: g * g), marks=thorough),
        pytest.param(on_inputs(lambda g, _: g[::-1]), marks=thorough),
        pytest.param(on_inputs(lambda g, _: g / tf.cast(tf.shape(g)[0], g.dtype)), marks=thorough),
        pytest.param(on_inputs(lambda g, _: g / g.shape[0]), marks=thorough),
        pytest.param(on_inputs(clipped, tf.function), marks=thorough),
        pytest.param(on_inputs(clipped, tf.recompute_grad), marks=thorough),
    ],
)
def test_a_gradient_that_needs_the_whole_batch_gets_it(make, caplog):
    assert_same(make)
    assert "because layer 'odd' has a custom gradient that" in caplog.text


@pytest.mark.parametrize(
    "make",
    [
        on_weight(lambda g, w: tf.where(tf.abs(w) < 0.5, -g * w, 0.0)),
        pytest.param(
            lambda: layers.Lambda(tf.recompute_grad(lambda x: tf.nn.silu(x))),
            marks=pytest.mark.core,
        ),
        pytest.param(on_inputs(lambda g, _: -g), marks=thorough),
        pytest.param(on_inputs(lambda g, _: tf.clip_by_norm(g, 0.01, axes=1)), marks=thorough),
        pytest.param(lambda: layers.Dense(6, keras.activations.silu), marks=thorough),
    ],
)
def test_a_gradient_that_treats_each_example_alone_takes_micro_batches(make, caplog):
    assert_same(make)
    assert "is not used" not in caplog.text
