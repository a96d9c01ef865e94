"""After an error or Ctrl-C all copies are equal, and training goes on."""

import itertools
import sys
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.training.kit import FIT, LABELS, X, assert_copies_equal, built, copies, mlp, on


def normalized(devices):
    hidden = (keras.layers.BatchNormalization(), keras.layers.Dropout(0.1))
    return built(on(devices), lambda: mlp(*hidden), keras.optimizers.Adam)


def state(model):
    return [*model.variables, *model.optimizer.variables]


@pytest.mark.core
def test_a_label_out_of_range_on_any_device_changes_no_weight(path):
    model = normalized(3)
    for place in [0, 5, 10] * 4:
        model.train_on_batch(X[:11], LABELS[:11])
        before = [
            weight.numpy() for weight in (*model.trainable_weights, model.optimizer.iterations)
        ]
        with pytest.raises(tf.errors.OpError, match="outside the valid range"):
            model.fit(X[:11], np.where(np.arange(11) == place, 7, LABELS[:11]), **FIT)
        assert_copies_equal(state(model))
        np.testing.assert_equal([w.numpy() for w in model.trainable_weights], before[:-1])
        assert int(model.optimizer.iterations) == before[-1]
    assert np.isfinite(model.fit(X, LABELS, **FIT).history["loss"]).all()


def test_copies_that_a_full_gpu_keeps_unequal_are_made_equal_before_the_next_step():
    model = built(on(2))
    model.train_on_batch(X, LABELS)
    second = model.weights[0].value.values[1]
    second.assign_add(tf.ones_like(second))
    full = tf.errors.InternalError(None, None, "Dst tensor is not initialized.")
    own_error = pytest.raises(tf.errors.OpError, match="outside the valid range")
    with mock.patch.object(second, "assign", side_effect=full), own_error:
        model.train_on_batch(X, LABELS + 7)
    model.train_on_batch(X, LABELS)
    assert_copies_equal(model.weights)


def interrupted(call, after):
    """Whether Ctrl-C came, when tfmulti made the call with this number."""
    numbers = itertools.count()

    def interrupt(frame, event, _):
        caller = frame.f_back.f_globals["__name__"]
        if caller.startswith("tfmulti.") and next(numbers) == after:
            raise KeyboardInterrupt

    usual = sys.gettrace()
    sys.settrace(interrupt)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(usual)
    return next(numbers) > after


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("lines", [41, pytest.param(13, marks=pytest.mark.thorough)])
def test_ctrl_c_at_any_moment(lines, path):
    model = normalized(2)
    rates = itertools.cycle([0.01, 0.02, 0.03])
    schedule = keras.callbacks.LearningRateScheduler(lambda _: next(rates))

    def fit():
        return model.fit(X[:22], LABELS[:22], **FIT | {"epochs": 1}, callbacks=[schedule])

    fit()
    for after in itertools.count(0, lines):
        if not interrupted(fit, after):
            break
        assert_copies_equal(state(model))
    assert after > 0
    assert np.isfinite(fit().history["loss"]).all()


def test_ctrl_c_between_the_copies_of_an_assignment():
    with on(3)():
        weight = keras.Variable(0.0)
    for after in itertools.count():
        if not interrupted(lambda: weight.assign_add(1.0), after):
            break
        assert_copies_equal([weight])
    assert after > 3


@pytest.mark.parametrize("path", ["rehearsal"], indirect=True)
def test_copies_that_drift_on_gpus_are_made_equal_at_the_end_of_an_epoch(path):
    model = built(on(2))
    kernel = model.weights[0]
    kernel.value.values[1].assign_add(tf.fill(kernel.shape, 1e-6))
    model.train_on_batch(X, LABELS)
    assert not np.array_equal(*copies(kernel))
    model.fit(X, LABELS, **FIT)
    assert_copies_equal(model.weights)
