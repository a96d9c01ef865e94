"""Batches on their way from a dataset to the step."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import core

import tfmulti
from tests.training.kit import (
    LABELS,
    SPARSE,
    X,
    built,
    on,
    plain,
    trained,
)


def test_a_second_fit_with_class_weights_and_a_map_is_not_traced_again():
    data = tf.data.Dataset.from_tensor_slices((X[:22], LABELS[:22])).batch(11, drop_remainder=True)
    data = tfmulti.map_on_device(data, lambda x, y: (x * 2, y))
    model, counts = built(on(2)), []
    for weight in (3.0, 3.0, 4.0):
        model.fit(data, class_weight={0: weight, 1: 1, 2: 1}, shuffle=False, verbose=0)
        counts.append(len(model.train_function.program.functions))
    assert counts == [1, 1, 2]  # the weights follow the map, and so are constants of the step


@pytest.mark.core
def test_dense_batches_keep_their_names_when_read_flat():
    Pair = collections.namedtuple("Pair", "second first")
    named = collections.OrderedDict(z=X[:, 0], a=X[:, 1], m=Pair(X[:, 2], X[:, 3]))
    with on(2)():
        echo = tfmulti.step(lambda batch: batch)
    [got] = echo.over(tf.data.Dataset.from_tensors(named))
    tf.nest.map_structure(np.testing.assert_array_equal, got, named)


@pytest.mark.parametrize("ragged", [False, True])
def test_no_op_fails_where_the_data_ends(path, ragged, monkeypatch):
    """TensorFlow would pass the feed's OutOfRangeError to an op of the training thread."""
    failures, usual = [], core._status_to_exception
    monkeypatch.setattr(core, "_status_to_exception", lambda s: failures.append(s) or usual(s))
    data = tf.data.Dataset.from_tensor_slices(X).batch(11)
    data = data.filter(lambda _: True) if ragged else data  # which hides its length
    with on(2)():
        count = tfmulti.step(lambda x: tf.reduce_sum(tf.ones_like(x)))
    counts = count.over(data.map(tf.RaggedTensor.from_tensor) if ragged else data)
    assert (list(map(float, counts)), failures) == ([44, 44, 4], [])
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.ones(2) + tf.ones(3)
    assert len(failures) == 1


def test_fit_takes_a_dataset_that_the_user_distributed():
    data = tf.data.Dataset.from_tensor_slices((X, LABELS)).batch(11)
    model = built(on(3))
    spread = model.distribute_strategy.experimental_distribute_dataset(data)
    history = model.fit(spread, epochs=2, shuffle=False, verbose=0).history
    np.testing.assert_allclose(history["loss"], trained(plain, loss=SPARSE)["loss"], 1e-5)
