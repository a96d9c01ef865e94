import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmulti
from tests.engine.kit import LABELS, X, mlp, on


@pytest.mark.parametrize("devices", [1, 3])
def test_takes_keywords_python_values_and_tensor_branches(devices):
    with on(devices)():

        @tfmulti.step
        def describe(x, *, power, shift=0.0):
            if shift > 0:  # AutoGraph's business when it is a tensor
                x = x + shift
            return {"rows": x**power, "mean": tf.reduce_mean(x**power), "top": tf.reduce_max(x)}

    for power in (1, 2):
        got = describe(X, power=power, shift=tf.constant(1.0))
        np.testing.assert_allclose(got["rows"], (X + 1) ** power, 1e-5)
        np.testing.assert_allclose(got["mean"], ((X + 1) ** power).mean(), 1e-5)
        assert got["top"] == (X + 1).max()


def test_works_on_a_method_and_follows_a_model_argument():
    class Scorer:
        @tfmulti.step
        @tf.function
        def score(self, model, x):
            return model(x)

    with on(2)():
        models = [mlp(), mlp()]
        for model in models:
            np.testing.assert_allclose(Scorer().score(model, X), model(X), 1e-5)


def test_an_update_without_an_optimizer_uses_the_whole_gradient(path):
    with on(3)():
        weight = tf.Variable(tf.ones(4))

        @tfmulti.step
        def descend(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.reduce_sum(x * weight, axis=1))
            weight.assign_sub(tape.gradient(loss, weight))

    list(descend.over(tf.data.Dataset.from_tensor_slices(X).batch(22)))
    for copy in weight.values:
        np.testing.assert_allclose(copy, 1 - X[:22].mean(0) - X[22], 1e-5)


def test_mistakes_name_what_to_type():
    outside, optimizer = tf.Variable(1.0, name="stray"), keras.optimizers.SGD()

    def train(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(x * outside)
        optimizer.apply([tape.gradient(loss, outside)], [outside])

    with on(2)():
        step = tfmulti.step(train)
    for call, message in [
        (lambda: step(X, LABELS), "stray.*inside the block"),
        (lambda: step(tf.data.Dataset.range(3)), r"train\.over\(dataset\)"),
        (lambda: step.over([X]), "takes a tf.data.Dataset"),
        (lambda: step(1.0, 2), "no rows"),
        (lambda: tf.function(lambda: step(X, LABELS))(), "Remove the @tf.function"),
        (lambda: tfmulti.step(3), "takes a function"),
    ]:
        with pytest.raises(tfmulti.Error, match=message):
            call()
