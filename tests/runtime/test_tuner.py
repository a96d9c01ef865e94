"""KerasTuner, which calls `clear_session` before each trial and copies its callbacks."""

import contextlib

import keras
import keras_tuner
import pytest
import tensorflow as tf

import tfmulti
from tests.training.kit import FIT, LABELS, X, assert_copies_equal, built, plain
from tfmulti.compat.state import variables

RATES = [0.3, 0.01]


def search(folder, policy=None, **options):
    """Each trial's loss, each model's copies and dtype, and the best model."""
    seen = []

    def build(hp):
        if policy:
            keras.config.set_dtype_policy(policy)
        model = built(plain, optimizer=lambda: keras.optimizers.SGD(hp.Choice("rate", RATES)))
        seen.append((len(variables.copies(model.weights[0])), model.dtype_policy.name))
        return model

    tuner = keras_tuner.GridSearch(build, "val_loss", directory=folder, overwrite=True, **options)
    seen.clear()  # the constructor builds a model that only shows it the hyperparameters
    monitor = tfmulti.Monitor(verbose=False)
    tuner.search(X, LABELS, validation_data=(X, LABELS), callbacks=[monitor], **FIT)
    [best] = tuner.get_best_models()
    return [trial.score for trial in tuner.oracle.get_best_trials(2)], seen, best


@contextlib.contextmanager
def in_the_block(**settings):
    with tfmulti.scope(**settings):
        yield {}


@contextlib.contextmanager
def under_init(**settings):
    tfmulti.init(**settings)
    yield {}


@contextlib.contextmanager
def as_its_strategy(**settings):
    with tfmulti.scope(**settings) as strategy:
        pass
    yield {"distribution_strategy": strategy}


@contextlib.contextmanager
def as_its_strategy_in_the_block(**settings):
    with tfmulti.scope(**settings) as strategy:
        yield {"distribution_strategy": strategy}


@contextlib.contextmanager
def as_a_mirrored_strategy_under_init(**settings):
    tfmulti.init(**settings)
    yield {"distribution_strategy": tf.distribute.MirroredStrategy()}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    try:
        return search(tmp_path_factory.mktemp("plain"), "mixed_float16")[0]
    finally:
        keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize(
    ("way", "devices"),
    [
        (in_the_block, 2),
        (as_its_strategy, 2),
        pytest.param(under_init, 3, marks=pytest.mark.thorough),
        pytest.param(as_its_strategy, 1, marks=pytest.mark.thorough),
        pytest.param(as_its_strategy_in_the_block, 3, marks=pytest.mark.thorough),
        pytest.param(as_a_mirrored_strategy_under_init, 2, marks=pytest.mark.thorough),
    ],
)
def test_every_trial_has_the_devices_and_the_dtype(way, devices, expected, tmp_path):
    with way(devices="cpu", virtual_devices=devices, dtype="fp16") as options:
        losses, seen, best = search(tmp_path, **options)
    assert set(seen) == {(devices, "mixed_float16")}
    assert isinstance(best.optimizer, keras.optimizers.LossScaleOptimizer)
    assert losses == pytest.approx(expected, rel=0.01)
    assert best.evaluate(X, LABELS, verbose=0, return_dict=True)["loss"] == pytest.approx(
        losses[0], rel=0.01
    )
    if devices > 1:
        assert_copies_equal(best.weights)
