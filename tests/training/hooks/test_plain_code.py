"""Code that does not go through tfmulti's step gives one device's result all the same."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import tfmulti
from tests.training.kit import (
    FIT,
    LABELS,
    SPARSE,
    TOKENS,
    X,
    assert_copies_equal,
    assert_same,
    built,
    embedded,
    every_variable_checked,
    mlp,
    on,
    plain,
    result,
    trained,
)

OPTIMIZERS = {
    "adam": lambda: optimizers.AdamW(0.01, epsilon=1e-3, clipnorm=0.5, use_ema=True),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.1, momentum=0.9)),
}


def loop(scope, wrap, inside, make):
    keras.utils.set_random_seed(3)
    with scope():
        model = embedded(layers.BatchNormalization(), layers.Dropout(0.2))
        optimizer, loss_of = make(), keras.losses.SparseCategoricalCrossentropy()
        mean = keras.metrics.Mean()

    @wrap
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(x, training=True))
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)
        mean.update_state(loss)

    with scope() if inside else contextlib.nullcontext():
        for start in (0, 8):
            step(TOKENS[start : start + 8], TOKENS[start : start + 8] % 3)
        return result(model) | {"loss": mean.result()}


@pytest.mark.parametrize("name", [pytest.param("adam", marks=pytest.mark.core), "scaled"])
@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "traced"])
def test_a_loop_without_the_decorator_says_so_once(wrap, inside, name, caplog):
    with every_variable_checked():
        got = loop(on(3), wrap, inside, OPTIMIZERS[name])
    assert_same(got, loop(plain, wrap, inside, OPTIMIZERS[name]))
    assert caplog.text.count("tfmulti.step") == 1


def test_a_compiled_loop_is_told_what_to_type():
    with pytest.raises(tfmulti.Error, match=r"tfmulti.step\(jit_compile=True\)"):
        loop(on(2), tf.function(jit_compile=True), False, optimizers.SGD)


def test_an_eager_step_says_once_that_it_uses_one_device(caplog):
    with every_variable_checked():
        got = trained(on(2), run_eagerly=True, optimizer=optimizers.Adam)
    assert_same(got, trained(plain, optimizer=optimizers.Adam))
    assert caplog.text.count("runs eagerly") == 1


def test_a_function_that_a_step_has_used_still_writes_all_copies():
    with every_variable_checked():
        with on(2)():
            count = tf.Variable(0.0)
        bump = tf.function(lambda: count.assign_add(1.0))
        step = tfmulti.step(lambda x: bump() + x)
        bump(), step(X), bump()
    assert float(count) == 3


def test_a_variable_is_an_array_and_takes_every_kind_of_write():
    with every_variable_checked(), on(2)():
        variable = keras.Variable(np.zeros((3, 2), "float32"))
        variable.value[0].assign([1, 2])
        variable.value.scatter_nd_add([[2, 1]], [5])
        variable.value.assign_add(variable.value).assign_sub(tf.ones((3, 2)))
    np.testing.assert_array_equal(np.array(variable.value), [[1, 3], [-1, -1], [-1, 9]])


def test_code_that_meets_no_scope_is_plain_keras():
    trained(on(2))

    class Share(keras.metrics.Mean):
        def result(self, percent=False):
            return super().result() * (100 if percent else 1)

    class Scaling(optimizers.SGD):
        def apply(self, grads, weights=None, scale=1):
            return super().apply([grad * scale for grad in grads], weights)

    class Late(keras.Sequential):
        def compile(self, *args):
            super().compile(*args)
            self.seen = keras.metrics.Mean()

        @property
        def metrics(self):
            return [self.seen]

    share, weight = Share(), keras.Variable(0.0)
    share.update_state(0.5)
    Scaling(1.0).apply([tf.constant(1.0)], [weight], scale=2)
    assert (share.result(percent=True), weight.numpy()) == (50, -2)
    for scope in (plain, on(2)):
        with scope():
            model = Late([keras.Input((4,)), layers.Dense(3)])
            model.compile("sgd", "mse")
        assert model.metrics == [model.seen]


@pytest.mark.core
@pytest.mark.parametrize("devices", [1, 2])
def test_clear_session_leaves_the_block_open(devices):
    with on(devices, dtype="bf16")() as strategy:
        for _ in range(2):
            keras.backend.clear_session()
            model = mlp()
            model.compile("sgd", SPARSE)
            model.fit(X[:4], LABELS[:4], verbose=0)
            assert model.layers[0].compute_dtype == "bfloat16"
            assert model.distribute_strategy.num_replicas_in_sync == devices
        assert strategy.num_replicas_in_sync == devices
    assert not tf.distribute.has_strategy()
    assert keras.config.dtype_policy().name == "float32"


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("first", [[], [(4,)]], ids=["unbuilt", "built"])
def test_a_model_of_the_strategys_own_scope_belongs_to_it(devices, first):
    def run(scope):
        def build():
            return keras.Sequential([*map(keras.Input, first), layers.Dense(3, "softmax")])

        model = built(scope, build)
        return model, result(model, model.fit(X, LABELS, **FIT))

    with on(devices, dtype="bf16")() as strategy:
        pass
    with on(devices)():  # a later scope must not change what the first one's strategy means
        pass
    model, got = run(strategy.scope)
    assert model.layers[0].compute_dtype == "bfloat16"
    assert len(getattr(model.weights[0].value, "values", [None])) == devices
    assert keras.config.dtype_policy().name == "float32"
    np.testing.assert_equal(got, run(on(devices, dtype="bf16"))[1])


def test_a_compiled_function_may_write_seeds_and_statistics_between_fits():
    """As keras-hub's `generate` does with its sampler's seed."""

    def run(scope):
        model = built(scope, lambda: mlp(keras.layers.BatchNormalization()))
        with scope():
            seeds = keras.random.SeedGenerator(1)

        @tf.function(jit_compile=True)
        def draw():
            return keras.random.categorical(model(X, training=True), 1, seed=seeds)

        drawn = []
        for _ in range(2):
            drawn.append(draw())
            model.fit(X, LABELS, **FIT)
        return model, {**result(model), "drawn": np.stack(drawn)}

    model, got = run(on(2))
    assert_same(got, run(plain)[1])
    assert_copies_equal(model.weights)
