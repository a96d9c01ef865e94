"""Adam's single kernel against Keras's own ops, moments included."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import tfmulti
from tests.graphs import executed
from tests.training.kit import assert_same, on, plain


class Halved(optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


# name: (optimizer, dtype, whether the kernel serves it)
KINDS = {
    "default": (lambda: optimizers.Adam(0.05), "float32", True),
    "float64": (lambda: optimizers.Adam(0.05, beta_2=0.99999), "float64", True),
    "decay": (lambda: optimizers.AdamW(0.05, 0.3, 0.5, 0.9, epsilon=1e-3), "float32", True),
    "schedule": (
        lambda: optimizers.Adam(optimizers.schedules.CosineDecay(0.1, 9)),
        "float32",
        True,
    ),
    "amsgrad": (lambda: optimizers.Adam(0.05, beta_2=0.5, amsgrad=True), "float32", False),
    "no_momentum": (lambda: optimizers.Adam(0.05, beta_1=0.0), "float32", False),
    "beta_near_one": (lambda: optimizers.Adam(0.05, beta_2=0.99999), "float32", False),
    "subclass": (lambda: Halved(0.05), "float32", False),
}
IDS = np.array([1, 1, 4, 1, 0, 4, 2])  # rows that repeat within a slice and across slices


def train(scope, make, dtype):
    """Two updates in each step, of a table with a sparse gradient and a vector with a dense one."""
    with scope():
        table = keras.Variable(np.linspace(-1, 1, 12).reshape(6, 2), dtype=dtype, name="table")
        vector = tf.Variable([0.5, -2.0], dtype=dtype)
        optimizer = make()
        optimizer.build([table, vector])

    def step(ids):
        for _ in range(2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.sin(tf.gather(table.value, ids) * vector))
            optimizer.apply(tape.gradient(loss, [table, vector]), [table, vector])

    run = tf.function(step) if scope is plain else tfmulti.step(step)
    graphs = executed(lambda: [run(IDS[start:]) for start in (0, 2, 0)])
    ops = {node.op for graph in graphs for part in graph.partition_graphs for node in part.node}
    state = [table, vector, *optimizer.variables]
    return {i: variable.numpy() for i, variable in enumerate(state)}, "ResourceApplyAdam" in ops


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.core if name == "default" else ()) for name in KINDS],
)
def test_weights_and_moments_are_those_of_keras(name):
    make, dtype, served = KINDS[name]
    want, _ = train(plain, make, dtype)
    got, used_kernel = train(on(3), make, dtype)
    assert used_kernel == served
    assert_same(got, want, 1e-10 if dtype == "float64" else 3e-5)
