"""`tfmulti.step` takes what `tf.function` takes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmulti
from tests.partition.steps import normal, summaries
from tests.training.kit import X, mlp, on
from tfmulti.training import drift


@pytest.mark.core
@pytest.mark.parametrize("devices", [1, 2])
def test_an_input_signature_converts_checks_and_is_traced_once(devices):
    shapes = []

    class Summer:
        @tfmulti.step(input_signature=[tf.TensorSpec([None], tf.float32)])
        def total(self, x):
            shapes.append(x.shape.as_list())
            return tf.reduce_sum(2 * x)

    with on(devices)():
        total = Summer().total
        assert [total(np.ones(4)), total([1, 2, 3, 4, 5]), total(x=[7])] == [8, 30, 14]
    assert shapes == [[None]]
    assert total([1, 2]).dtype == tf.float32
    with pytest.raises(TypeError, match="Binding inputs"):
        total(tf.ones((2, 2)))


def test_the_options_of_a_tf_function_carry_over():
    with on(2)():
        doubled = tfmulti.step(tf.function(lambda x: 2 * x, [tf.TensorSpec([None])]))
        plain = tfmulti.step(lambda x: x if x[0, 0] > 0 else -x, autograph=False)
    assert doubled([1, 2, 3]).numpy().tolist() == [2.0, 4.0, 6.0]
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        plain(X)


def test_reduce_retracing_takes_one_trace_for_all_batch_sizes():
    with on(2)():
        mean = tfmulti.step(tf.reduce_mean, reduce_retracing=True)
    for rows in (6, 7, 1):
        np.testing.assert_allclose(mean(X[:rows]), X[:rows].mean(), 1e-5)
    assert len(mean.functions) == 1


@pytest.mark.parametrize("devices", [1, 2])
def test_frequent_retracing_is_warned_of_once(devices, caplog):
    with on(devices)():
        scaled = tfmulti.step(lambda x, rate: tf.reduce_sum(x) * rate)
    for rate in range(7):
        scaled(X[: rate + 2], tf.constant(1.0))
    assert "retracing" not in caplog.text
    for rate in range(7):
        scaled(X, rate)
    assert caplog.text.count("retracing is slow") == 1


@pytest.mark.parametrize("devices", [1, 2])
def test_a_tape_around_a_step_gives_the_gradient(devices, caplog):
    with on(devices)():
        model, x = mlp(), tf.constant(X)
        loss = tfmulti.step(lambda x: tf.reduce_sum(model(x) ** 2))
    loss(x)
    gradients = []
    for function in (loss, loss.__wrapped__):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = function(x)
        gradients.append(tape.gradient(value, [x, *model.trainable_weights]))
    for got, want in zip(*gradients, strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-6)
    assert ("runs on one device" in caplog.text) == (devices > 1)


def test_a_tape_is_refused_where_one_device_cannot_stand_in():
    with on(2, shard="weights")():
        total = tfmulti.step(tf.reduce_sum)
    with tf.GradientTape() as tape:
        for call in (lambda: total(X), lambda: next(total.over(tf.data.Dataset.from_tensors(X)))):
            with pytest.raises(tfmulti.Error, match="Open the tape in"):
                call()
        with tape.stop_recording():
            np.testing.assert_allclose(total(X), X.sum(), 1e-5)


@pytest.mark.parametrize("over", [False, True])
def test_copies_that_have_drifted_are_made_equal(over, monkeypatch):
    monkeypatch.setattr(drift, "_CALLS", 5)
    with on(2)():
        weight = keras.Variable(np.float32(1))
        grow = tfmulti.step(lambda x: weight.assign_add(tf.reduce_sum(x)))
    weight.value.values[1].assign(1.5)
    if over:
        list(grow.over(tf.data.Dataset.from_tensors(tf.ones(2)).repeat(3)))
    else:
        for _ in range(5):
            grow(tf.ones(2))
    assert [float(copy) for copy in weight.value.values] == [7 if over else 11] * 2


def test_an_extension_type_counts_by_its_spec():
    class Masked(tf.experimental.ExtensionType):
        values: tf.Tensor
        mask: tf.Tensor

    with on(2)():
        total = tfmulti.step(lambda m: tf.reduce_sum(m.values * m.mask))
    assert [total(Masked(tf.ones(4), tf.fill([4], n))) for n in (1.0, 2.0)] == [4, 8]
    assert len(total.functions) == 1


def convolved(x, y):
    hidden = tf.nn.conv1d(x, tf.ones((2, 3, 4)), 1, "SAME")
    return tf.reduce_mean((tf.reduce_mean(hidden, [1, 2]) - y) ** 2), hidden[:, 0]


def once(iterator):
    return convolved(*next(iterator))


def twice(iterator):
    (x, _), (_, y) = next(iterator), next(iterator)
    return convolved(x, tf.reduce_mean(y))


def in_a_range(iterator):
    total = 0.0
    for _ in tf.range(2):
        total += once(iterator)[0]
    return total


def to_the_end(iterator):
    total = 0.0
    for x, y in iterator:
        total += convolved(x, y)[0]
    return total


@pytest.mark.parametrize("size", [7, pytest.param(6, marks=pytest.mark.slow)])
@pytest.mark.parametrize("read", [once, twice, in_a_range, to_the_end])
def test_a_batch_from_an_iterator_is_divided(read, size, monkeypatch):
    """Batches of 6 have a fixed size. Of the others, the last is shorter than the devices."""
    monkeypatch.setenv("TFMULTI_REHEARSE", "true")
    data = tf.data.Dataset.from_tensor_slices((normal(9, 5, 3), normal(9)))
    data = data.batch(size, drop_remainder=size == 6).repeat(4)
    with on(3)():
        step = tfmulti.step(read)
    for _ in range(2):
        ours, theirs = iter(data), iter(data)
        for _ in range(2):
            got, want = tf.nest.flatten(step(ours)), tf.nest.flatten(read(theirs))
            for pair in zip(got, want, strict=True):
                np.testing.assert_allclose(*pair, 1e-4, 1e-6)
    [summary] = summaries(step)
    assert summary.split_share == 1
    assert {gather.op.type for gather in summary.gathers} <= {"If"}  # a result that leaves it


def test_an_iterator_may_give_text_ragged_tensors_and_tables():
    def read(iterator):
        text, ragged, x, table = next(iterator)
        lengths = tf.cast(tf.strings.length(text), tf.float32) + tf.reduce_sum(ragged, 1)
        return tf.reduce_sum(tf.matmul(x * lengths[:, None], table))

    ragged = tf.ragged.constant([[1.0] * n for n in range(5)])
    data = tf.data.Dataset.from_tensor_slices((["a" * n for n in range(5)], ragged, X[:5]))
    data = data.batch(4).map(lambda *batch: (*batch, X[:4]))
    with on(2)():
        step = tfmulti.step(read)
    ours, theirs = iter(data), iter(data)
    for _ in range(2):
        np.testing.assert_allclose(step(ours), read(theirs), 1e-5)
    with pytest.raises(tf.errors.OutOfRangeError):
        step(ours)
