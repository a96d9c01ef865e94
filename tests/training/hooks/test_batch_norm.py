"""Batch normalization over the whole batch, and on each device by itself."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfmulti
from tests.training.kit import (
    LABELS,
    X,
    assert_same,
    built,
    mlp,
    net,
    on,
    plain,
)


def test_batch_norm_keeps_its_digits_far_from_zero():
    def variance(scope):
        model = built(scope, lambda: net(layers.BatchNormalization(momentum=0.0)))
        model.train_on_batch(X + 3000, LABELS)
        return model.layers[0].moving_variance.numpy()

    np.testing.assert_allclose(variance(on(3)), X.var(axis=0), rtol=1e-3)


def test_batch_norm_per_device_normalizes_each_slice_by_itself(path):
    def build():
        return mlp(layers.BatchNormalization(momentum=0.5))

    model, twin = built(on(2, sync_batch_norm=False), build), built(plain, build)
    dense, norm, head = twin.layers
    with tf.GradientTape() as tape:
        slices = [dense(X[:4]), dense(X[4:7])]
        scores = head(tf.concat([norm(each, training=True) for each in slices], 0))
        loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(LABELS[:7], scores))
    twin.optimizer.apply(tape.gradient(loss, twin.trainable_weights), twin.trainable_weights)
    variance = sum(len(each) / 7 * np.var(each, axis=0) for each in slices)
    norm.moving_mean.assign(0.5 * np.concatenate(slices).mean(axis=0))
    norm.moving_variance.assign(0.5 + 0.5 * variance)

    np.testing.assert_allclose(model.train_on_batch(X[:7], LABELS[:7]), loss, 1e-5)
    assert_same(dict(enumerate(model.get_weights())), dict(enumerate(twin.get_weights())))
    assert tfmulti.explain(model, (X, LABELS)).collectives == 1
