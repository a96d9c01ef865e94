import dataclasses
import fractions

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmulti
from tests.graphs import executed
from tests.training.kit import LABELS, X, mlp, on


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


@pytest.mark.parametrize("devices", [1, 2])
def test_python_arguments_count_by_value(devices):
    @dataclasses.dataclass
    class Options:
        scale: float

    runs = []
    with on(devices)():

        @tfmulti.step
        def scaled(x, options, mode):
            runs.append(1)
            return tf.reduce_sum(x) * options.scale * mode.numerator

    options = Options(2.0)
    assert scaled(np.ones(4), options, fractions.Fraction(1)) == 8
    assert scaled(np.ones(4), Options(2.0), fractions.Fraction(1)) == 8
    assert len(runs) == 1
    options.scale = 3.0
    assert scaled(np.ones(4), options, fractions.Fraction(1)) == 12
    assert scaled(np.ones(4), options, fractions.Fraction(2)) == 24


@pytest.mark.parametrize("examples", [23, 3, 2])  # as many as the classes, and fewer
def test_takes_tensors_that_are_not_the_batch(examples, path):
    with on(2)():
        weighted = tfmulti.step(lambda w, x, y: tf.reduce_sum(tf.gather(w, y) * x[:, 0]))
        doubled = tfmulti.step(lambda rate: 2 * rate)
    weights, x, y = np.float32([1, 3, 0.5]), X[:examples], LABELS[:examples]
    np.testing.assert_allclose(weighted(weights, x, y), weights[y] @ x[:, 0], 1e-5)
    assert doubled(tf.constant(0.5)) == 1


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("compiles", [True, False])
def test_takes_jit_compile(devices, compiles):
    with on(devices)():
        total = tfmulti.step(jit_compile=compiles)(lambda x: tf.reduce_sum(tf.sin(x)))
    graphs = executed(lambda: np.testing.assert_allclose(total(X), np.sin(X).sum(), 1e-5))
    nodes = [node for graph in graphs for part in graph.partition_graphs for node in part.node]
    assert any("_XlaMustCompile" in node.attr for node in nodes) == compiles


@pytest.mark.parametrize("devices", [1, 2])
def test_a_subclass_reaches_its_own_step_and_its_parents(devices):
    class Parent(keras.Model):
        @tfmulti.step
        def score(self, x):
            return tf.reduce_sum(x)

    class Child(Parent):
        @tfmulti.step
        def score(self, x):
            return super().score(x) + 100

    with on(devices)():
        child = Child()
    assert [child.score(np.ones(4)) for _ in range(2)] == [104, 104]
    assert Parent.score.__get__(child)(np.ones(4)) == 4


def test_trains_a_variable_that_was_made_outside(path):
    outside, optimizer = tf.Variable(1.0), keras.optimizers.SGD(1.0, momentum=0.5)
    with on(2)():

        @tfmulti.step
        def train(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(x * outside)
            optimizer.apply([tape.gradient(loss, outside)], [outside])

    train(X), train(X)
    np.testing.assert_allclose(outside, 1 - 2.5 * X.mean(), 1e-5)


def test_mistakes_name_what_to_type():
    def train(x, y):
        return x

    with on(2)():
        step = tfmulti.step(train)
    for call, message in [
        (lambda: step(tf.data.Dataset.range(3)), r"train\.over\(dataset\)"),
        (lambda: step.over([X]), "takes a tf.data.Dataset"),
        (lambda: tf.function(lambda: step(X, LABELS))(), "Remove the @tf.function"),
        (lambda: tfmulti.step(3), "takes a function"),
    ]:
        with pytest.raises(tfmulti.Error, match=message):
            call()
