"""A run that was stopped inside an epoch ends as an uninterrupted one does."""

import json
import logging
import random
import shutil

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers
from PIL import Image

import tfmulti
from tests.checkpoint import write_format_1
from tests.checkpoint.kit import (
    ARRAYS,
    DATA,
    REPLAYED,
    RESTORED,
    At,
    crash,
    fit,
    model_in,
    ours,
    outcome,
    rows,
    wide,
)
from tests.training.kit import LABELS, ROWS, X, assert_same, built, mlp, net, on, plain, result

STEP = "on_train_batch_end"
pytestmark = pytest.mark.filterwarnings("ignore:.*(ran out of data|`shuffle=True` was passed)")


@pytest.fixture(autouse=True)
def says(caplog):
    caplog.set_level(logging.INFO, "tfmulti")


def warnings_in(caplog):
    said = [
        each.getMessage()
        for each in caplog.records
        if (each.name, each.levelname) == ("tfmulti", "WARNING")
    ]
    return [text for text in said if not text.startswith(("Stopped by", "The devices are starved"))]


def check(make, folder, data, *stops, first_epoch, **options):
    """Stop a new model at each of `stops`, finish, and compare with one that never stopped."""
    want = make()
    assert fit(want, folder, data, **options) is None
    for stop in stops:
        assert fit(make(), folder, data, stop, **options) in (143, "crashed")
    resumed = make()
    assert fit(resumed, folder, data, **options) is None
    assert resumed.history.epoch == [each for each in want.history.epoch if each >= first_epoch]
    assert_same(outcome(resumed), outcome(want, first_epoch), 1e-6)
    return resumed


QUICK = {"arrays": 2, "ours": 1, "records_repeated": 1, "dataset": 1}


@pytest.mark.parametrize(
    ("data", "devices"),
    [
        pytest.param(
            data, n, marks=pytest.mark.core if QUICK.get(data) == n else pytest.mark.thorough
        )
        for data in DATA
        for n in (1, 2)
    ],
)
def test_every_input_resumes_at_its_step(tmp_path, data, devices, caplog):
    check(lambda: model_in(on(devices)), tmp_path, data, At(STEP, 7), first_epoch=1)
    assert "of epoch 2, from" in caplog.text and not warnings_in(caplog)
    assert data in RESTORED or ("Replaying the input" in caplog.text) == (data in REPLAYED)


@pytest.mark.thorough
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("execution", [1, 2])
def test_a_run_that_is_stopped_after_every_step_still_ends_there(tmp_path, data, execution, caplog):
    def make():
        return model_in(on(1), steps_per_execution=execution)

    want, validation = make(), {"validation_data": (X, LABELS)}
    fit(want, tmp_path, data, **validation)
    model, start = make(), tmp_path / "start.weights.h5"
    model.save_weights(start)
    logs = {}
    while True:
        keras.utils.set_random_seed(3)
        mlp(layers.Dropout(0.3))  # draws from Python's generator what a new process would
        code = fit(model, tmp_path, data, At(STEP, 1), **validation)
        for name, values in model.history.history.items():
            logs.setdefault(name, []).extend(values)
        if code is None:
            break
        model.set_weights([np.zeros_like(each) for each in model.get_weights()])
    assert_same({**result(model), **logs}, result(want, want.history), 1e-6)
    assert not warnings_in(caplog)


def test_an_integer_save_freq_repeats_no_step_and_keeps_its_beat(tmp_path, caplog):
    stops = At(STEP, 5, crash), At(STEP, 4, crash)  # after steps 5 and 7, so back to 3 and 6
    options = {"save_freq": 3, "initial_epoch": 1, "epochs": 4}
    check(lambda: model_in(on(1)), tmp_path, "arrays", *stops, first_epoch=2, **options)
    assert "step 3 of epoch 2" in caplog.text and "step 2 of epoch 3" in caplog.text


class Noise(layers.Layer):
    """Draws in validation too."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x):
        return x + keras.random.normal(tf.shape(x), seed=self.seeds)


@pytest.mark.parametrize(
    ("hook", "count", "first_epoch"),
    [
        ("on_test_batch_begin", 6, 1),
        pytest.param(STEP, 8, 1, marks=pytest.mark.thorough),
        pytest.param("on_train_begin", 1, 0, marks=pytest.mark.thorough),
        pytest.param("on_epoch_end", 2, 2, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize("data", ["ours", pytest.param("records", marks=pytest.mark.thorough)])
def test_so_does_a_signal_at_any_other_moment(tmp_path, data, hook, count, first_epoch):
    def make():
        return built(on(1), lambda: mlp(Noise()), metrics=["accuracy"])

    stop = At(hook, count)
    options = {"validation_data": (X, LABELS), "validation_batch_size": 6}
    check(make, tmp_path, data, stop, first_epoch=first_epoch, **options)
    assert stop.calls == count


@pytest.mark.parametrize(
    "hook", ["on_epoch_end", pytest.param("on_train_end", marks=pytest.mark.thorough)]
)
def test_a_signal_as_training_ends_early_loses_nothing_and_trains_no_further(tmp_path, hook):
    def run(*more):
        model = model_in(on(1))
        never = callbacks.EarlyStopping("loss", 9, patience=1, restore_best_weights=True)
        return fit(model, tmp_path, "arrays", never, *more), model

    want = run()[1]
    assert run(At(hook, 2 if hook == "on_epoch_end" else 1))[0] == 143
    code, resumed = run()
    assert code is None and resumed.history.epoch == []
    assert_same(result(resumed), result(want), 0)


class Pair(keras.Model):
    """Has an optimizer and metrics that only its first step builds."""

    def __init__(self):
        super().__init__()
        self.inner, self.built = mlp(), True
        self.second, self.score = keras.optimizers.Adam(0.05), keras.metrics.F1Score("macro")

    def train_step(self, data):
        with tf.GradientTape() as tape:
            answers = self.inner(data[0])
            loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(data[1], answers))
        weights = self.inner.trainable_weights
        self.second.apply(tape.gradient(loss, weights), weights)
        self.score.update_state(tf.one_hot(data[1], 3), answers)
        return {"last": loss, "score": self.score.result()}


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize(
    ("devices", "stop", "options"),
    [
        (1, (STEP, 6), {}),
        pytest.param(3, (STEP, 6), {}, marks=pytest.mark.thorough),
        pytest.param(2, ("on_epoch_end", 1), {}, marks=pytest.mark.thorough),
        pytest.param(1, (STEP, 6), {"run_eagerly": True}, marks=pytest.mark.thorough),
        pytest.param(2, (STEP, 6), {"run_eagerly": True}, marks=pytest.mark.thorough),
        pytest.param(2, (STEP, 3), {"steps_per_execution": 2}, marks=pytest.mark.thorough),
    ],
)
def test_what_the_first_step_builds_is_restored_too(tmp_path, devices, stop, options):
    def make():
        return built(on(devices), Pair, **options)

    check(make, tmp_path, "arrays", At(*stop), first_epoch=1)


@pytest.mark.thorough
@pytest.mark.parametrize("data", ["arrays", "ours_repeated", "dataset"])
def test_so_it_is_with_the_feed_that_gpus_get(tmp_path, data, monkeypatch, caplog):
    monkeypatch.setenv("TFMULTI_REHEARSE", "true")
    check(lambda: model_in(on(3)), tmp_path, data, At(STEP, 7), first_epoch=1)
    assert not warnings_in(caplog)


@pytest.mark.thorough
@pytest.mark.parametrize("shard", ["optimizer", "weights"])
def test_sharded_state_is_backed_up_whole(tmp_path, shard):
    want = wide(plain)
    fit(want, tmp_path, "ours")
    assert fit(wide(on(3, shard=shard)), tmp_path, "ours", At(STEP, 6)) == 143
    shutil.copytree(tmp_path / "backup", tmp_path / "copy/backup")
    for scope, folder in (on(2, shard=shard), tmp_path), (on(1), tmp_path / "copy"):
        fit(resumed := wide(scope), folder, "ours")
        assert_same(outcome(resumed), outcome(want, 1), 1e-3)


@pytest.mark.parametrize("data", ["arrays", "ours", "ours_mapped"])
def test_an_order_with_no_seed_is_found_again(tmp_path, data, caplog):
    def run(*more, peeks=0):
        model = built(on(1))
        random.seed()
        tf.random.set_seed(None)
        given = DATA[data](tmp_path)
        for _ in range(peeks * (data != "arrays")):
            next(iter(given["x"]))
        fit(model, tmp_path, given, *more, save_freq=6, epochs=2)
        return model

    want = run(
        At(STEP, 7, lambda: shutil.copytree(tmp_path / "backup", tmp_path / "copy")), peeks=2
    )
    (tmp_path / "copy").rename(tmp_path / "backup")
    assert_same(outcome(run()), outcome(want, 1), 1e-6)
    assert not warnings_in(caplog)


def test_a_replay_in_another_order_is_warned_of(tmp_path, caplog):
    for more in [At(STEP, 2)], []:
        model = built(on(1))
        tf.random.set_seed(None)
        fit(model, tmp_path, {"x": rows().cache().shuffle(ROWS).batch(6)}, *more, epochs=1)
    assert "repeats some examples and misses others" in caplog.text


def test_images_that_are_done_are_not_opened_again(tmp_path):
    paths = [tmp_path / f"images/{number % 3}/{number:02}.png" for number in range(ROWS)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), number).save(path)

    def run(*more):
        model = built(on(1), lambda: net(layers.Flatten(), shape=(2, 2, 3)))
        data = ours(tmp_path / "images", image_size=2, seed=1)
        fit(model, tmp_path, {"x": data}, *more, epochs=1)
        return model

    want = run()
    run(At(STEP, 3))
    for image, _ in ours(tmp_path / "images", image_size=2, seed=1).take(3).unbatch():
        paths[int(image[0, 0, 0])].write_bytes(b"")
    assert_same(outcome(run()), outcome(want), 1e-6)


def test_another_batch_size_starts_the_epoch_again_and_says_so(tmp_path, caplog):
    fit(model_in(on(1)), tmp_path, "arrays", At(STEP, 6))
    model = model_in(on(1))
    fit(model, tmp_path, {**ARRAYS, "batch_size": 12})
    assert int(model.optimizer.iterations) == 6 + 2 * 2
    assert "its epoch starts again" in caplog.text


@pytest.mark.thorough
def test_a_step_resumes_on_other_devices_and_its_epoch_in_plain_keras(tmp_path):
    want = built(plain)
    fit(want, tmp_path, "ours")
    fit(built(on(3)), tmp_path, "ours", At(STEP, 6))
    shutil.copytree(tmp_path / "backup", tmp_path / "plain/backup")
    resumed, theirs = built(on(2)), built(plain)
    fit(resumed, tmp_path, "ours")
    assert_same(outcome(resumed), outcome(want, 1))
    fit(theirs, tmp_path / "plain", "ours")
    assert theirs.history.epoch == [1, 2]


@pytest.mark.core
def test_a_backup_of_format_1_resumes_and_one_of_a_later_format_is_refused(tmp_path):
    want = write_format_1.train(tmp_path / "whole")
    resumed = write_format_1.train(shutil.copytree(write_format_1.FOLDER, tmp_path / "old"))
    assert resumed.history.epoch == [2, 3]
    assert_same(outcome(resumed), outcome(want, 2), 1e-5)
    later = shutil.copytree(write_format_1.FOLDER, tmp_path / "later")
    with h5py.File(later / "latest.weights.h5", "r+") as file:
        assert json.loads(file["tfmulti/state"][()])["format"] == 1
        file["tfmulti/state"][()] = json.dumps({"format": 99})
    with pytest.raises(tfmulti.Error, match=r"format 99.*Upgrade"):
        write_format_1.train(later)
    assert (later / "latest.weights.h5").exists()
