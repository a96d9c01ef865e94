"""What a step may do besides arithmetic: draw, write, fail, and ask for the number of replicas."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfmulti
from tests.training import programs
from tests.training.kit import (
    FIT,
    TARGETS,
    TOKENS,
    X,
    assert_same,
    built,
    every_variable_checked,
    net,
    on,
    trained,
)
from tests.training.programs import Custom, Penalty, Tally, mean_error


def with_noise(grads):
    return [grad + tf.random.normal(grad.shape, stddev=0.01) for grad in grads]


def numpy_noise(model, x, y):
    noise = tf.numpy_function(lambda: np.random.rand(4).astype("float32"), [], tf.float32)
    return mean_error(model, x + tf.ensure_shape(noise, [4]), y)


RANDOM = {
    "gan": lambda: programs.Gan(draw=True),
    "gradient_noise": lambda: Custom(mean_error, with_noise),
    "numpy_noise": lambda: Custom(numpy_noise),
    "state": lambda: Custom(mean_error, hidden=[Tally(lambda _: tf.random.normal(()))]),
}


@pytest.mark.parametrize("name", RANDOM)
def test_unseeded_draws_keep_the_copies_equal(name, path):
    with every_variable_checked():
        model = built(on(2), RANDOM[name], loss=None)
        tf.random.set_seed(None)
        before = model.get_weights()[0]
        model.fit(X[:22], TARGETS[:22], **FIT)
    assert not np.allclose(model.get_weights()[0], before)


@pytest.mark.parametrize("xla", [False, True])
def test_python_and_summaries_run_once_with_the_whole_batch(xla, tmp_path):
    seen, writer = [], tf.summary.create_file_writer(str(tmp_path))

    def objective(model, x, y):
        tf.py_function(lambda x: seen.append(x.numpy()), [x], [])
        with writer.as_default():
            tf.summary.write("mean", tf.reduce_mean(x), len(seen))
        return mean_error(model, x, y)

    built(on(3, xla=xla), lambda: Custom(objective), loss=None).train_on_batch(X, TARGETS)
    writer.close()
    np.testing.assert_array_equal(seen, [X])
    events = map(tf.compat.v1.Event.FromString, _records(next(tmp_path.iterdir())))
    written = [tf.make_ndarray(value.tensor) for event in events for value in event.summary.value]
    np.testing.assert_allclose(written, [X.mean()], 1e-5)


def _records(path):
    return tf.data.TFRecordDataset(str(path)).as_numpy_iterator()


def test_an_assertion_sees_every_slice():
    with on(3)():
        positive = tfmulti.step(lambda x: tf.debugging.assert_positive(x, "not positive") and None)
    positive(np.ones(7))
    with pytest.raises(tf.errors.InvalidArgumentError, match="not positive"):
        positive(np.float64([1, 1, 1, 1, 1, 1, -1]))


@pytest.mark.parametrize(
    "count",
    [
        lambda model: tf.distribute.get_strategy().num_replicas_in_sync,
        lambda model: tf.distribute.get_replica_context().num_replicas_in_sync ** 2,
        lambda model: model.distribute_strategy.num_replicas_in_sync,
    ],
)
@pytest.mark.parametrize(
    "divide", [lambda loss, n: loss / n, lambda loss, n: loss * (1 / n), keras.ops.divide]
)
def test_a_step_that_divides_by_the_replicas_is_refused(count, divide):
    model = built(
        on(2), lambda: Custom(lambda m, *b: divide(mean_error(m, *b), count(m))), loss=None
    )
    before = model.get_weights()
    with pytest.raises(tfmulti.Error, match="remove the division"):
        model.fit(X, TARGETS, **FIT)
    np.testing.assert_equal(model.get_weights(), before)


def test_a_fault_of_the_step_is_shown_as_it_is():
    model = built(on(2), lambda: Custom(lambda *_: {}["missing"]), loss=None)
    with pytest.raises(KeyError, match="missing"):
        model.fit(X, TARGETS, **FIT)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_mixed_precision_learns_what_it_learns_on_one_device(dtype, path):
    def build():
        hidden = [layers.BatchNormalization(), Penalty(keras.ops.mean, dtype="float32")]
        return net(layers.Embedding(8, 16), *hidden, shape=(5,))

    def run(devices):
        return trained(on(devices, dtype=dtype), (TOKENS[:22], TOKENS[:22] % 3), build=build)

    assert_same(run(3), run(1), 0.1)
