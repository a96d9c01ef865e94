"""Saving, callbacks, fine-tuning and bad input."""

import dataclasses
import os
import pathlib
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers

import tfmulti
from tests.model_parallel import kit
from tests.model_parallel.kit import assert_close, mlp, one_batch, seeded
from tfmulti.devices import group as groups
from tfmulti.model_parallel.split import is_split

LOAD_WITHOUT_TFMULTI = """
import sys
sys.modules["tfmulti"] = None
import keras, numpy as np, tensorflow as tf
tf.config.set_soft_device_placement(False)
x, y = np.load("x.npy"), np.load("y.npy")
model = keras.saving.load_model("model.keras")
assert type(model) is keras.Sequential and model.optimizer.iterations.numpy() == 2
np.testing.assert_allclose(model(x), y, atol=1e-6)
exported = tf.saved_model.load("exported")
np.testing.assert_allclose(exported.serve(x), y, atol=1e-6)
"""


def adam(model):
    model.compile(keras.optimizers.Adam(0.02), "mse")


@pytest.mark.slow
def test_the_saved_file_is_ordinary_and_can_be_split_again(tmp_path):
    data = x, _ = one_batch()
    model, plain = kit.assert_trains_the_same(mlp, data, adam, devices=3, micro_batches=2)
    with kit.scope(3):
        model.save(tmp_path / "model.keras")
    model.export(tmp_path / "exported", verbose=False)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", plain(x))
    subprocess.run(
        [sys.executable, "-c", LOAD_WITHOUT_TFMULTI], cwd=tmp_path, check=True, timeout=300
    )

    def load():
        return keras.saving.load_model(tmp_path / "model.keras")

    with kit.scope(2):
        resumed = [tfmulti.split_model(load), tfmulti.split_model(load(), at="c")]
    expected = kit.fit(plain, data)
    for each in resumed:
        assert_close(kit.fit(each, data), expected)
        assert_close(each.get_weights(), plain.get_weights())


def test_callbacks_inside_the_block(tmp_path):
    def train(model, name):
        adam(model)
        callbacks = [
            keras.callbacks.ModelCheckpoint(
                tmp_path / f"{name}.weights.h5", save_weights_only=True
            ),
            keras.callbacks.BackupAndRestore(tmp_path / name),
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch)),
            keras.callbacks.EarlyStopping(
                "loss", mode="max", patience=1, restore_best_weights=True
            ),
        ]
        history = kit.fit(model, one_batch(), epochs=5, callbacks=callbacks)
        best = model.get_weights()
        model.load_weights(tmp_path / f"{name}.weights.h5")
        return history, best, model.get_weights()

    with kit.scope():
        model = tfmulti.split_model(seeded(mlp))
        got = train(model, "split")
    assert_close(got, train(seeded(mlp)(), "plain"))
    assert len(got[0]["loss"]) < 5
    assert len({kit.device(weight) for weight in model.weights}) == 2


def test_a_frozen_base_can_be_thawed():
    def build():
        model = mlp()
        model.get_layer("a").trainable = False
        return model

    data = one_batch()
    both = kit.assert_trains_the_same(build, data, adam, micro_batches=2)
    for model in both:
        model.trainable = True
        adam(model)
        kit.fit(model, data)
    assert_close(*(model.get_weights() for model in both))


def test_only_the_split_model_is_split():
    with kit.scope():
        model, other = tfmulti.split_model(mlp), mlp()
    assert (is_split(model), is_split(other)) == (True, False)
    assert groups.owner(model) is None
    with pytest.raises(tfmulti.Error, match="before split_model"):
        model.add(layers.Dense(1))


def test_xla_is_off_across_devices_and_says_so_if_asked_for(caplog):
    with kit.scope():
        model = tfmulti.split_model(mlp)
        model.compile("sgd", "mse", jit_compile=True)
    assert model.jit_compile is False
    assert "XLA cannot compile a step that spans devices" in caplog.text


def test_one_large_layer_is_reported_with_its_remedy(caplog):
    def lopsided():
        table = layers.Embedding(10_000, 32, name="table")
        return keras.Sequential([keras.Input((3,)), table, layers.Dense(4), layers.Dense(2)])

    with tfmulti.scope(devices="cpu", virtual_devices=2):
        tfmulti.split_model(mlp)
        assert "uneven" not in caplog.text
        tfmulti.split_model(lopsided)
    assert "The layer table alone takes 99%" in caplog.text
    assert 'shard="weights"' in caplog.text


def test_idle_devices_are_reported(caplog):
    with kit.scope(4):
        tfmulti.split_model(mlp)
    assert "3 of 4 possible stages" in caplog.text


def test_the_scopes_dtype_and_loss_scale(monkeypatch):
    monkeypatch.setenv("TFMULTI_LOSS_SCALE", "128")
    with kit.scope(dtype="mixed_float16"):
        model = tfmulti.split_model(mlp)
    model.compile("sgd", "mse")
    assert model.get_layer("c").compute_dtype == "float16"
    assert model.optimizer.loss_scale_factor == 128


def test_a_mirrored_model_can_borrow_the_layers():
    data = x, _ = one_batch()
    model, plain = kit.assert_trains_the_same(mlp, data, adam, micro_batches=2)
    homes = [kit.device(weight) for weight in model.weights]
    with kit.scope():
        assert_close(model(x).numpy(), plain(x).numpy())
        outer = keras.Sequential([keras.Input((4,)), model])
    assert_close(outer.predict(x, verbose=0), plain(x).numpy())
    assert_close(kit.fit(model, data), kit.fit(plain, data))
    assert [kit.device(weight) for weight in model.weights] == homes


class Subclassed(keras.Model):
    def call(self, x):
        return x


def unbuilt():
    pytest.fail("bad arguments are refused before the model is built")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Subclassed, {}, r"Subclassed has no graph.*keras.Model\(inputs, outputs\)"),
        (lambda: keras.Sequential([layers.Dense(1)]), {}, r"keras.Input\(shape\)"),
        (lambda: None, {}, "function that returned NoneType"),
        ("model.keras", {}, "was given str"),
        (mlp, {"at": ["bb"]}, "no layer of that name.*: b"),
        (mlp, {"at": ["a"]}, "the model starts there"),
        (unbuilt, {"at": ["b", "c"]}, "3 stages, but the scope has only 2 devices"),
        (unbuilt, {"at": [1]}, "layers or their names"),
        (unbuilt, {"micro_batches": 0}, "micro_batches is 0. It takes a whole number"),
        (unbuilt, {"micro_batches": 2.5}, "micro_batches is 2.5. It takes a whole number"),
        (unbuilt, {"batch_size": "8"}, "batch_size is '8'. It takes a whole number"),
    ],
)
def test_bad_input(source, options, message):
    with kit.scope(), pytest.raises(tfmulti.Error, match=message):
        tfmulti.split_model(source, **options)


def test_a_refusal_leaves_the_model_as_it_was():
    with kit.scope():
        model = mlp()
        with pytest.raises(tfmulti.Error):
            tfmulti.split_model(model, at="nowhere")
        assert groups.owner(model) is groups.current()
    assert not is_split(model)


def test_no_scope_and_several_workers_are_refused():
    with pytest.raises(tfmulti.Error, match=r"with tfmulti.scope\(\)"):
        tfmulti.split_model(unbuilt)
    with kit.scope():
        job = dataclasses.replace(groups.current(), workers=2)
    with groups.entered(job), pytest.raises(tfmulti.Error, match="has 2 workers"):
        tfmulti.split_model(unbuilt)


@pytest.mark.slow
def test_the_example(tmp_path):
    example = pathlib.Path(__file__).parents[2] / "examples" / "model_parallel.py"
    flags = ["--devices=cpu", "--virtual_devices=2", "--blocks=1", "--width=16", "--steps=2"]
    done = subprocess.run(
        [sys.executable, example, *flags, "--micro_batches=2", f"--output={tmp_path / 'm.keras'}"],
        capture_output=True,
        text=True,
        timeout=600,
        env={**os.environ, "TFMULTI_REHEARSE": "false"},
    )
    assert done.returncode == 0, done.stderr
    assert "CPU:1" in done.stdout
    assert not is_split(keras.saving.load_model(tmp_path / "m.keras"))
