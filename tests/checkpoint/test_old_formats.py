"""Backups that earlier releases wrote."""

import json
import shutil

import h5py
import keras
import numpy as np
import pytest
from keras import callbacks, layers

import tfmulti
from tests.checkpoint.kit import outcome
from tests.checkpoint.write_old_formats import HERE, TOKENS, made, train
from tests.training.kit import assert_same


def copied(name, folder):
    with h5py.File(HERE / name / "latest.weights.h5") as file:
        assert name.startswith(f"format_{json.loads(file['tfmulti/state'][()])['format']}")
    return shutil.copytree(HERE / name, folder / "old")


@pytest.mark.core
def test_format_2_resumes_at_its_step(tmp_path):
    want = train(made(lora=False), tmp_path / "whole")
    resumed = train(made(lora=False), copied("format_2", tmp_path))
    assert resumed.history.epoch == [2, 3]
    assert_same(outcome(resumed), outcome(want, 2), 1e-5)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize(
    "name", ["format_1_lora", pytest.param("format_2_lora", marks=pytest.mark.slow)]
)
def test_merged_adapters_compute_the_same_and_go_on_learning(tmp_path, name):
    folder, model, merged = copied(name, tmp_path), made(lora=True), made(lora=False)
    merged.load_weights(folder / "latest.weights.h5")
    first = {}

    def note(epoch, _):
        first.setdefault("answers", model(TOKENS).numpy())
        first.setdefault("weights", [weight.numpy() for weight in model.trainable_weights])

    train(model, folder, callbacks.LambdaCallback(on_epoch_begin=note))
    assert model.history.epoch == [2, 3]
    np.testing.assert_allclose(first["answers"], merged(TOKENS), 1e-5, 1e-6)
    for weight, before in zip(model.trainable_weights, first["weights"], strict=True):
        assert np.abs(weight.numpy() - before).max() > 1e-3, weight.path
    # Adam's moments move even factors that get no gradient, but they keep a zero factor small.
    assert np.abs(model.layers[0].lora_embeddings_a.numpy()).max() > 0.5


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        (
            {"optimizer": keras.optimizers.AdamW},
            "another optimizer: it has adam, and this fit adamw",
        ),
        ({"lora": True}, "another optimizer"),
        ({"more": [layers.Dense(1)]}, "another model"),
    ],
)
def test_one_of_another_model_or_optimizer_is_refused(tmp_path, changed, cause):
    file = copied("format_2", tmp_path) / "latest.weights.h5"
    before = file.read_bytes()
    with pytest.raises(tfmulti.Error, match=f"{file} is of {cause}"):
        train(made(**{"lora": False, **changed}), file.parent)
    assert file.read_bytes() == before
