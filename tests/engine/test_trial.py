"""Programs that cannot equal one device are refused, and sound ones are not."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfmulti
from tests.engine import programs
from tests.engine.kit import (
    FIT,
    LABELS,
    TARGETS,
    TOKENS,
    X,
    assert_copies_equal,
    built,
    embedded,
    mlp,
    net,
    on,
    trained,
)
from tests.engine.programs import Custom, Penalty, errors, mean_error


def centred():
    return mlp(layers.Lambda(lambda x: x - ops.mean(x, axis=0)))


def centred_by_ops():
    inputs = keras.Input((4,))
    return keras.Model(inputs, net()(inputs - ops.mean(inputs, axis=0, keepdims=True)))


class Tally(layers.Layer):
    def __init__(self, value):
        super().__init__()
        self.value, self.tally = value, self.add_weight((), "zeros", trainable=False, name="tally")

    def call(self, x):
        self.tally.assign(self.value(x))
        return x


def per_replica_scale(*batch):
    return mean_error(*batch) / tf.distribute.get_strategy().num_replicas_in_sync ** 2


def fixed_size(model, x, y):
    return mean_error(model, x + tf.ones((11, 4)), y)


def in_a_branch(model, x, y):
    return tf.cond(
        model.weights[0][0, 0] > 0,
        lambda: mean_error(model, x, y),
        lambda: mean_error(model, -x, y),
    )


def stateful():
    inputs = keras.Input(batch_shape=(11, 4))
    return keras.Model(inputs, net(shape=(2,))(layers.GRU(2, stateful=True)(inputs[:, None])))


REFUSED = {
    "layer_mixes_rows": (centred, "whole and split"),
    "op_mixes_rows": (centred_by_ops, "whole and split"),
    "softmax_over_rows": (lambda: mlp(layers.Softmax(axis=0)), "whole and split"),
    "penalty_on_the_batch": (lambda: mlp(Penalty(lambda x: ops.std(x) / 100)), "add_loss"),
    "state_from_rows": (lambda: mlp(Tally(ops.max)), "tally"),
    "state_from_noise": (lambda: mlp(Tally(lambda _: tf.random.normal(()))), "tally"),
    "root_of_a_mean": (lambda: Custom(lambda *b: ops.sqrt(mean_error(*b))), "the loss is"),
    "sum_plus_mean": (lambda: Custom(lambda *b: ops.sum(errors(*b)) + 9), "the loss is"),
    "divides_by_replicas": (lambda: Custom(per_replica_scale), "number of devices"),
    "log_of_the_batch": (lambda: Custom(mean_error, logs=lambda x, _: {"s": ops.std(x)}), "'s'"),
    "fixed_batch_size": (lambda: Custom(fixed_size), "fixed batch size"),
    "batch_norm_in_a_branch": (
        lambda: Custom(in_a_branch, hidden=[layers.BatchNormalization()]),
        "tf.cond.*sync_batch_norm=False",
    ),
    "stateful_rnn": (stateful, "stateful.*num_gpus=1"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refuses_before_any_weight_changes(name):
    build, reason = REFUSED[name]
    model = built(on(2), build, loss="mse")
    before = model.get_weights()
    with pytest.raises(tfmulti.Error, match=reason):
        model.fit(X[:22], TARGETS[:22], **FIT)
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.core
def test_the_refusal_names_a_way_to_overrule_it():
    model = built(on(3), centred)
    with pytest.raises(tfmulti.Error, match=r"scope\(trial=False\)"):
        model.predict(X, verbose=0)
    assert built(on(3, trial=False), centred).predict(X, verbose=0).shape == (len(X), 3)


def test_a_first_batch_of_one_row_hides_nothing():
    model = built(on(2), lambda: embedded(layers.Lambda(lambda x: x - ops.mean(x, axis=0))))
    model.train_on_batch(TOKENS[:1], TOKENS[:1] % 3)
    with pytest.raises(tfmulti.Error, match="whole and split"):
        model.train_on_batch(TOKENS, TOKENS % 3)


def test_a_fault_of_the_step_is_shown_as_it_is():
    model = built(on(2), lambda: Custom(lambda *_: {}["missing"]), loss=None)
    with pytest.raises(KeyError, match="missing"):
        model.fit(X, TARGETS, **FIT)


def test_parts_of_unequal_length_are_refused(path):
    data = tf.data.Dataset.from_tensors((X, LABELS[:5]))
    with pytest.raises(tfmulti.Error, match=r"differ in length \(5, 23\)"):
        built(on(2)).fit(data, shuffle=False, verbose=0)


def mixed_up(model, x, y):
    order, blend = tf.random.shuffle(tf.range(tf.shape(x)[0])), keras.random.beta((), 1.0, 1.0)
    x, y = (blend * each + (1 - blend) * tf.gather(each, order) for each in (x, y))
    return mean_error(model, x, y)


def with_noise(grads):
    return [grad + tf.random.normal(grad.shape, stddev=0.01) for grad in grads]


SOUND = {
    "dropout": lambda: Custom(mean_error, hidden=[layers.Dropout(0.5), layers.GaussianNoise(1)]),
    "gan": lambda: programs.Gan(draw=True),
    "mixup": lambda: Custom(mixed_up),
    "gradient_noise": lambda: Custom(mean_error, with_noise),
    "numpy_noise": lambda: Custom(lambda m, x, y: mean_error(m, x + np.random.rand(4), y)),
}


@pytest.mark.parametrize("name", SOUND)
def test_accepts_random_programs_and_keeps_the_copies_equal(name):
    model = built(on(2), SOUND[name], loss=None)
    before = model.get_weights()[0]
    model.fit(X[:22], TARGETS[:22], **FIT)
    assert not np.allclose(model.get_weights()[0], before)
    assert_copies_equal(model.weights)


@pytest.mark.core
def test_the_trial_leaves_no_trace():
    def build():
        return mlp(layers.Dropout(0.5), layers.BatchNormalization(), layers.Lambda(noisy))

    def noisy(x):
        return x + tf.random.normal(tf.shape(x)) + keras.random.normal(ops.shape(x), seed=seeds[0])

    runs = []
    for trial in (True, False):
        seeds = [keras.random.SeedGenerator(1)]
        runs.append(trained(on(2, trial=trial), (X[:22], LABELS[:22]), build=build))
        runs[-1]["next draw"] = tf.random.normal([2]).numpy()
    np.testing.assert_equal(*runs)


def test_half_precision_is_not_refused():
    def build():
        return net(
            layers.Embedding(8, 16),
            layers.BatchNormalization(),
            Penalty(ops.mean, dtype="float32"),
            shape=(5,),
        )

    model = built(on(3, dtype="fp16"), build, metrics=["accuracy"])
    history = model.fit(TOKENS[:22], TOKENS[:22] % 3, **FIT).history
    assert history["loss"][1] < history["loss"][0]


def test_identical_rows_neither_hide_mixing_nor_alarm():
    def convolutional():
        hidden = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Conv2D(4, 3)]
        pooled = layers.GlobalAveragePooling2D()
        return net(*hidden, pooled, shape=(6, 6, 1), activity_regularizer="l2")

    assert np.isfinite(
        built(on(2), convolutional).train_on_batch(np.ones((8, 6, 6, 1)), LABELS[:8])
    )
    with pytest.raises(tfmulti.Error, match="whole and split"):
        built(on(2), centred).predict_on_batch(np.zeros((8, 4)))
