from unittest import mock

import keras
import pytest
import tensorflow as tf

from tests.training.kit import LABELS, X, built, on, plain
from tfmulti.training import out_of_memory
from tfmulti.training.out_of_memory import Needs

GB = 10**9
LARGE = Needs(weights=4 * GB, gradients=4 * GB, state=8 * GB, activations=GB)


@pytest.mark.parametrize(
    ("needs", "room", "gpus", "shard", "advice"),
    [
        (LARGE, 12, 4, "none", 'shard="optimizer"), which brings that to about 7.2 GB'),
        (LARGE, 6, 4, "none", 'shard="weights"), which brings that to about 4.2 GB'),
        (LARGE, 6, 4, "optimizer", 'shard="weights"'),
        (LARGE, 3, 4, "weights", "more GPUs"),
        (LARGE, 12, 1, "none", "several GPUs"),
        (Needs(GB, GB, GB, 40 * GB), 8, 4, "none", "half the batch_size"),
        (Needs(GB, 0, 0, 40 * GB), 8, 4, "none", "a smaller batch_size"),
        (Needs(GB, GB, None, None), 2, 2, "none", "not known"),
        (None, 8, 2, "none", 'Try tfmulti.scope(shard="weights").'),
    ],
)
def test_the_advice_fits_the_case(needs, room, gpus, shard, advice):
    assert advice in out_of_memory.describe("in fit", needs, room * GB, gpus, shard)


@pytest.mark.core
@pytest.mark.parametrize("scope", [plain, on(2)])
def test_the_estimate_builds_nothing(scope):
    model = built(scope, optimizer=keras.optimizers.Adam)
    needs = out_of_memory.of_model(model, "fit", {"x": X, "y": LABELS, "batch_size": 10})
    assert needs.weights == needs.gradients == 4 * model.count_params()
    assert needs.state == 2 * needs.weights
    assert 4 * 10 * (6 + 3) <= needs.activations <= 2 * 4 * 10 * (4 + 6 + 3)
    assert not model.optimizer.built


@pytest.mark.parametrize("wrap", [lambda adam: adam, keras.optimizers.LossScaleOptimizer])
def test_slots_that_did_not_fit_are_counted(wrap):
    adam = keras.optimizers.Adam()
    model = built(plain, optimizer=lambda: wrap(adam))
    full = mock.patch.object(adam, "add_variable_from_reference", side_effect=MemoryError)
    with full, pytest.raises(MemoryError):
        model.optimizer.build(model.trainable_weights)
    needs = out_of_memory.of_model(model, "train_on_batch", {"x": X})
    assert needs.state == 2 * needs.weights


def test_a_full_disk_is_not_a_full_gpu():
    disk = tf.errors.ResourceExhaustedError(None, None, "log.txt; No space left on device")
    gpu = tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor with shape[9]")
    assert [out_of_memory.is_full(error) for error in (disk, gpu)] == [False, True]
