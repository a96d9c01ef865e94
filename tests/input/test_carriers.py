"""On the GPUs' path int32 tensors travel as uint32, and no step can tell."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmulti
from tests.training.kit import built, on, plain

pytestmark = [pytest.mark.core, pytest.mark.parametrize("path", ["rehearsal"], indirect=True)]

LIMITS = np.iinfo("int32")
NUMBERS = np.array([LIMITS.min, -1, 0, 1, LIMITS.max, -7] * 7, "int32").reshape(14, 3)


@pytest.mark.parametrize(("devices", "xla"), [(2, False), (2, True), (3, True)])
def test_a_step_gets_the_same_numbers(path, devices, xla):
    def function(batch):
        assert batch["ids"].dtype == tf.int32
        ids = batch["ids"]
        return ids[:, 1:], tf.tile(ids, [1, 2]), tf.reduce_sum(tf.cast(ids, tf.int64)), batch["y"]

    # The last batch has one example, and so is not split.
    data = tf.data.Dataset.from_tensor_slices({"ids": NUMBERS, "y": np.arange(14.0)}).batch(13)
    with on(devices, xla=xla)():
        step = tfmulti.step(function)
    for got, batch in zip(step.over(data), data, strict=True):
        for one, other in zip(got, function(batch), strict=True):
            np.testing.assert_array_equal(one, other, strict=True)


def test_fit_and_predict_match_one_device(path):
    def build():
        layers = keras.layers
        stack = [layers.Embedding(5, 4, mask_zero=True), layers.GlobalAveragePooling1D()]
        head = layers.Dense(3, "softmax")
        return keras.Sequential([keras.Input((3,), dtype="int32"), *stack, head])

    x, y = NUMBERS % 4 + [1, 0, 0], np.arange(14, dtype="int32") % 3
    results = []
    for scope in (plain, on(2, xla=True)):
        model = built(scope, build)
        model.fit(x.astype("int32"), y, batch_size=5, shuffle=False, verbose=0)
        results.append(model.predict(x.astype("int32"), batch_size=5, verbose=0))
    np.testing.assert_allclose(*results, atol=1e-5)
