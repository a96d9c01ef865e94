"""Whole-or-nothing files, and resuming, in one process."""

import contextlib
import json
import resource
import shutil
import signal
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers

from tests.training.kit import FIT, LABELS, ROWS, X, assert_same, built, mlp, net, on, plain, result

NAMES = ["model.keras", "model.weights.h5", "model.h5"]


def save(model, path):
    (model.save_weights if "weights" in path.name else model.save)(path)


@contextlib.contextmanager
def disk_of(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.core
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", NAMES)
def test_a_full_disk_leaves_the_previous_file(tmp_path, name):
    model = built(on(1), lambda: mlp(layers.Dense(1000), layers.Dense(1000)))
    save(model, tmp_path / name)
    before = (tmp_path / name).read_bytes()
    with disk_of(len(before) // 2), pytest.raises((OSError, RuntimeError)):
        save(model, tmp_path / name)
    assert (tmp_path / name).read_bytes() == before
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_links_modes_folders_and_shards_are_as_in_keras(tmp_path):
    model = built(on(2))
    (tmp_path / "blob").touch(0o640)
    (tmp_path / "link.keras").symlink_to("blob")
    model.save(tmp_path / "link.keras")
    assert (tmp_path / "link.keras").is_symlink()
    assert (tmp_path / "blob").stat().st_mode & 0o777 == 0o640
    model.save(tmp_path / "new/folder", zipped=False)
    model.save_weights(tmp_path / "parts.weights.json", max_shard_size=1e-7)
    sharded = mlp()
    sharded.load_weights(tmp_path / "parts.weights.json")
    loaded = [keras.saving.load_model(tmp_path / name) for name in ("link.keras", "new/folder")]
    for other in (sharded, *loaded):
        assert_same(result(other), result(model), 0)
    with pytest.raises(FileNotFoundError, match=r"missing/model\.keras"):
        model.save(tmp_path / "missing/model.keras")


class Interrupt(callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise KeyboardInterrupt


def shuffled():
    return tf.data.Dataset.from_tensor_slices((X, LABELS)).shuffle(ROWS, seed=1)


DATA = {
    "arrays": lambda: {"x": X, "y": LABELS, "batch_size": 12},
    "dataset": lambda: {"x": shuffled().batch(12)},
    "unknown_length": lambda: {"x": shuffled().filter(lambda x, y: True).batch(12)},
    "repeated": lambda: {"x": shuffled().repeat().batch(6), "steps_per_epoch": 3},
}


def train(scope, folder, data="arrays", more=(), dropout=0.3):
    model = built(scope, lambda: mlp(layers.Dropout(dropout)), lambda: keras.optimizers.Adam(0.01))
    listed = [callbacks.BackupAndRestore(folder), *more]
    with contextlib.suppress(KeyboardInterrupt):
        model.fit(**DATA[data](), epochs=4, verbose=0, callbacks=listed)
    return model


@pytest.mark.parametrize(
    ("devices", "data"),
    [
        pytest.param(1, "dataset", marks=pytest.mark.core),
        (1, "unknown_length"),
        (1, "repeated"),
        (2, "arrays"),
    ],
)
def test_resumes_to_the_weights_of_an_uninterrupted_run(tmp_path, devices, data):
    want = train(plain if devices == 1 else on(devices), tmp_path / "backup", data)
    train(on(devices), tmp_path / "backup", data, [Interrupt()])
    resumed = train(on(devices), tmp_path / "backup", data)
    assert resumed.history.epoch == [2, 3]
    assert_same(result(resumed), result(want), 1e-6)
    assert resumed.fit(X, LABELS, **FIT).epoch == [0, 1]


def test_callbacks_go_on_counting(tmp_path):
    def counting():
        never = {"monitor": "loss", "min_delta": 9}
        return [
            callbacks.ReduceLROnPlateau(**never, patience=1, factor=0.5),
            callbacks.EarlyStopping(**never, patience=2, restore_best_weights=True),
        ]

    want = train(on(1), tmp_path / "backup", more=counting())
    train(on(1), tmp_path / "backup", more=[*counting(), Interrupt()])
    resumed = train(on(1), tmp_path / "backup", more=counting())
    assert resumed.history.epoch == want.history.epoch[2:] == [2]
    assert float(resumed.optimizer.learning_rate) == float(want.optimizer.learning_rate) < 0.01
    assert_same(result(resumed), result(want), 1e-6)


def test_a_backup_resumes_on_other_devices_and_in_plain_keras(tmp_path):
    want = result(train(plain, tmp_path / "whole", "dataset", dropout=0))
    train(on(3), tmp_path / "ours", "dataset", [Interrupt()], dropout=0)
    shutil.copytree(tmp_path / "ours", tmp_path / "copy")
    assert train(plain, tmp_path / "copy", "dataset", dropout=0).history.epoch == [2, 3]
    # A kill between the two files leaves the position an epoch behind the weights.
    (tmp_path / "ours/training_metadata.json").write_text(json.dumps({"epoch": 1, "batch": 0}))
    assert_same(result(train(on(2), tmp_path / "ours", "dataset", dropout=0)), want)
    train(plain, tmp_path / "theirs", "dataset", [Interrupt()], dropout=0)
    assert_same(result(train(on(1), tmp_path / "theirs", "dataset", dropout=0)), want)


@pytest.mark.core
def test_an_export_is_whole_or_leaves_the_previous_one(tmp_path, capsys):
    def answers():
        loaded = tf.saved_model.load(folder)
        return loaded.serve(X).numpy()

    folder = tmp_path / "new/served"
    first = built(on(2), net)
    first.export(folder, verbose=True)
    assert f"Saved artifact at '{folder}'" in capsys.readouterr().out
    second = built(on(1), lambda: net(layers.Dense(2)))
    # The variables fit, and the graph, which is written after them, does not.
    with disk_of(4000), pytest.raises((OSError, tf.errors.OpError)):
        second.export(folder)
    np.testing.assert_allclose(answers(), first(X), 1e-5)
    before = folder.stat().st_ino
    second.export(f"{folder}/")
    np.testing.assert_allclose(answers(), second(X), 1e-5)
    assert sys.platform != "linux" or folder.stat().st_ino != before
    (folder / "notes.txt").write_text("mine")
    first.export(folder)
    np.testing.assert_allclose(answers(), first(X), 1e-5)
    assert (folder / "notes.txt").read_text() == "mine"
    assert [path.name for path in folder.parent.iterdir()] == ["served"]
