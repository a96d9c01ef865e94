"""A resumed run continues the draws of the dataset's maps, wherever each run has them."""

import json
import shutil

import h5py
import pytest
import tensorflow as tf

from tests.checkpoint.write_format_3 import FOLDER, Interrupt, train
from tests.training.kit import assert_same, result


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return result(train(tmp_path_factory.mktemp("whole"), offload=False))


@pytest.mark.core
@pytest.mark.parametrize("offload", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_format_3_had_the_maps_on_the_host(offload, expected, tmp_path, caplog):
    with h5py.File(FOLDER / "latest.weights.h5") as file:
        assert json.loads(file["tfmulti/state"][()])["format"] == 3
    resumed = train(shutil.copytree(FOLDER, tmp_path / "old"), offload=offload)
    assert resumed.history.epoch == [1] and "differs" not in caplog.text
    assert_same(result(resumed), expected)


@pytest.mark.slow
def test_maps_may_return_to_the_host(expected, tmp_path, caplog):
    train(tmp_path, Interrupt(), offload=True)
    resumed = train(tmp_path, offload=False)
    assert resumed.history.epoch == [1] and "differs" not in caplog.text
    assert_same(result(resumed), expected)


def test_layers_and_tf_random_ops_go_on(tmp_path):
    noisy = {"after": lambda x: x + tf.random.normal(tf.shape(x)), "offload": True}
    train(tmp_path / "stopped", Interrupt(), **noisy)
    resumed = train(tmp_path / "stopped", **noisy)
    assert resumed.history.epoch == [1]
    assert_same(result(resumed), result(train(tmp_path / "whole", **noisy)))
