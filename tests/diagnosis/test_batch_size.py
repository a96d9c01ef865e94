import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tfmulti
from tests.diagnosis.kit import arrays, net, repeated, scope
from tfmulti.devices import group as groups
from tfmulti.diagnosis import batch_size


class Hungry(keras.layers.Layer):
    """Asks the real allocator for a petabyte when a batch has more than 16 examples."""

    def call(self, x):
        size = tf.where(tf.shape(x)[0] > 16, tf.constant(2**48, tf.int64), 1)
        return x + 0 * tf.reduce_sum(tf.random.stateless_uniform([size], [1, 2]))


@given(st.integers(0, 300), st.integers(1, 200))
def test_the_search_is_exact(room, most):
    assert batch_size.largest(lambda size: size <= room, most) == min(room, most)


@pytest.mark.core
def test_the_largest_that_fits_and_training_goes_on(path):
    with scope(3):
        model = net(8, extra=[Hungry()])
    group = groups.owner(model)
    assert tfmulti.find_batch_size(model, arrays(4)) == 15
    assert groups.owner(model) == group
    assert np.isfinite(model.train_on_batch(*arrays(15)))


@pytest.mark.parametrize(("devices", "trained"), [(0, True), (2, False), (2, True)])
def test_it_leaves_no_trace(devices, trained):
    def state(search):
        keras.utils.set_random_seed(3)
        with scope(devices):
            extra = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
            model = net(8, extra=extra, optimizer="adagrad")
        if trained:
            model.train_on_batch(*arrays(4))
        optimizer = model.optimizer
        if search:
            assert tfmulti.find_batch_size(model, repeated(3, 1), limit=4) == 4
        assert (model.optimizer is optimizer, optimizer.built) == (True, trained)
        loss = model.train_on_batch(*arrays(4))
        return [loss, *(variable.numpy() for variable in (*model.variables, *optimizer.variables))]

    for got, wanted in zip(state(True), state(False), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_split_model_and_an_unbuilt_one():
    with scope(2):
        split = tfmulti.split_model(net(8, 8, optimizer="adam"))
        unbuilt = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
        unbuilt.compile("sgd", "mse")
    before = split.get_weights()
    assert tfmulti.find_batch_size(split, arrays(4), limit=2) == 2
    assert tfmulti.find_batch_size(unbuilt, arrays(4), limit=3) == 2
    np.testing.assert_equal(split.get_weights(), before)
    np.testing.assert_array_equal(unbuilt.get_weights()[0], np.ones((8, 1)))


def test_it_stops_before_the_host_is_full(monkeypatch):
    monkeypatch.setattr(batch_size.limits, "spare_memory", lambda: 2**28)
    wide = [keras.layers.RepeatVector(2**16), keras.layers.GlobalMaxPooling1D()]  # 2 MiB a row
    assert 1 <= tfmulti.find_batch_size(net(8, extra=wide), arrays(2), limit=512) < 512


def test_refusals():
    with pytest.raises(tfmulti.Error, match=r"model\.compile"):
        tfmulti.find_batch_size(keras.Sequential([keras.layers.Dense(1)]), arrays(4))
    with pytest.raises(tfmulti.Error, match="no examples"):
        tfmulti.find_batch_size(net(8), repeated(4, 0))
    with pytest.raises(tfmulti.Error, match="cannot read"):
        tfmulti.find_batch_size(net(8), "train.csv")
