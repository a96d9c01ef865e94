"""Keras 2 is refused wherever it would not get what was promised. It has processes of its own."""

import json
import subprocess
import sys

import pytest

from tests.null_driver import command

pytestmark = pytest.mark.slow
ATTEMPTS = """
import json, numpy as np, tensorflow as tf
x, found = np.ones((6, 1), "float32"), {}

def build(keras):
    model = keras.Sequential([keras.layers.Dense(1, input_shape=(1,))])
    model.compile("sgd", "mse")
    return model

def attempt(name, method, *data):
    try:
        method(*data)
        found[name] = "ran"
    except Exception as error:
        is_clear = type(error).__module__ == "tfmulti.errors" and "import keras" in str(error)
        found[name] = "refused" if is_clear else repr(error)
    print(json.dumps(found))
"""


def outcome(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_under_launch(tmp_path):
    script = """
with tf.distribute.MirroredStrategy().scope() as strategy:
    import tf_keras
    mirrored = build(tf_keras)
attempt("mirrored", mirrored.fit, x, x)
attempt("mirrored predict", mirrored.predict, x)
attempt("own loop", strategy.run, lambda: mirrored(x))
attempt("plain", build(tf_keras).fit, x, x)
attempt("plain predict", build(tf_keras).predict, x)
with tf.distribute.OneDeviceStrategy("CPU:0").scope():
    attempt("own strategy", build(tf_keras).fit, x, x)
"""
    (path := tmp_path / "train.py").write_text(ATTEMPTS + script)
    done = command("launch", "--devices=cpu", "--virtual_devices=2", str(path), timeout=600)
    assert outcome(done) == {
        **dict.fromkeys(("mirrored", "mirrored predict", "plain"), "refused"),
        **dict.fromkeys(("own loop", "plain predict", "own strategy"), "ran"),
    }


def test_as_tf_keras_in_a_scope_and_after_init(monkeypatch):
    script = """
import tfmulti
with tfmulti.scope(devices="cpu", virtual_devices=2):
    inside = build(tf.keras)
attempt("scope", inside.fit, x, x)
attempt("batch", inside.train_on_batch, x, x)
with tfmulti.scope(devices="cpu", virtual_devices=2):
    optimizers = {"new": tf.keras.optimizers.SGD(), "old": tf.keras.optimizers.legacy.SGD()}
for name, optimizer in optimizers.items():
    update = lambda x: optimizer.apply_gradients([(x[:1], inside.weights[0])]) is None
    attempt(name, tfmulti.step(update), x)
attempt("outside", build(tf.keras).fit, x, x)
with tfmulti.scope(devices="cpu", virtual_devices=1):
    attempt("one device", build(tf.keras).fit, x, x)
tfmulti.init(devices="cpu", virtual_devices=2)
attempt("init", build(tf.keras).fit, x, x)
"""
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
    run = [sys.executable, "-c", ATTEMPTS + script]
    assert outcome(subprocess.run(run, capture_output=True, text=True, timeout=600)) == {
        **dict.fromkeys(("scope", "batch", "new", "old", "init"), "refused"),
        **dict.fromkeys(("outside", "one device"), "ran"),
    }


@pytest.mark.thorough
def test_launch_stands_back_from_a_script_that_is_all_keras_2(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "true")
    (path := tmp_path / "train.py").write_text(ATTEMPTS + 'attempt("", build(tf.keras).fit, x, x)')
    done = command("launch", "--devices=cpu", "--virtual_devices=2", str(path), timeout=600)
    assert outcome(done) == {"": "ran"}
    assert "runs as under `python`" in done.stderr
    assert "Using 2" not in done.stderr
