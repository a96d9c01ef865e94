"""Where batches, on-device maps and split models are placed."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfmulti
from tests.gpu_path.kit import each_step, on, peaks, repeated
from tests.null_driver import record
from tests.training.kit import SPARSE, built, net
from tfmulti.devices import group as groups
from tfmulti.input.feed import Feed

IMAGES, LABELS = np.zeros((12, 32, 32, 3), "uint8"), np.zeros(12, "int64")


def augment(x, y):
    return tf.image.flip_left_right(tf.cast(x, tf.float32) / 255), y


def on_device():
    return tfmulti.map_on_device(repeated(IMAGES, LABELS), augment)


def by_itself():
    examples = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).repeat()
    return examples.map(augment).batch(12, drop_remainder=True)


@pytest.mark.parametrize("gpus", [2, 3])
@pytest.mark.parametrize("data", [on_device, by_itself])
def test_maps_run_on_each_gpu_and_images_travel_as_bytes(data, gpus):
    def calls(data):
        model = built(on(gpus), lambda: net(layers.Flatten(), shape=IMAGES.shape[1:]))
        return each_step(model, data, gpus)

    mapped, plain = calls(data()), calls(repeated(IMAGES.astype("float32"), LABELS))
    assert np.all(np.subtract(mapped["launches"], plain["launches"]) >= 3)
    np.testing.assert_allclose(mapped["to_gpu_bytes"], IMAGES.nbytes / gpus, rtol=0.15)
    assert mapped["to_host"] == [0] * gpus


def test_random_maps_leave_the_collectives_inside_xla():
    flip, turn = layers.RandomFlip(), layers.RandomRotation(0.1)
    data = repeated(IMAGES, LABELS).map(lambda x, y: (turn(flip(flip(x))), y))

    def normalized():
        return net(layers.Flatten(), layers.BatchNormalization(), shape=IMAGES.shape[1:])

    model = built(on(2, xla_collectives=True), normalized)
    model.fit(data, steps_per_epoch=2, shuffle=False, verbose=0)
    assert [each.summary.inside_xla for each in model.train_function.program.partitioned] == [True]


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32", "int32"])
def test_the_feed_copies_slices_ahead(dtype):
    with on(2)():
        feed = Feed(groups.current(), repeated(IMAGES.astype(dtype)).take(1))
    with record.counting(2) as calls:
        [batch] = feed
    copied = IMAGES.astype(dtype).nbytes // 2
    assert calls["to_gpu_bytes"].tolist() == [copied, copied]
    assert [len(part[0]) for part in batch.parts] == [6, 6]


@pytest.mark.parametrize("xla", [False, True])
def test_int32_tokens_are_not_read_back_and_travel_once_under_xla(xla):
    tokens = np.zeros((12, 1024), "int32")
    with on(2, xla=xla)():
        embedding = layers.Embedding(8, 2)
        embedding.build()

    @tfmulti.step
    def step(x):
        return tf.reduce_sum(embedding(x[:, :-1])) + tf.reduce_sum(tf.cast(x[:, 1:] > 0, "float32"))

    list(step.over(repeated(tokens).take(1)))
    data = repeated(tokens).take(10)
    with record.counting(2) as calls:
        list(step.over(data))
    if xla:
        np.testing.assert_allclose(calls["to_gpu_bytes"], 10 * tokens.nbytes / 2, rtol=0.1)
    assert calls["to_host"].tolist() == [0, 0]


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("gpus", [2, 3])
def test_a_split_model_uses_every_gpu_and_leaves_its_arrays_on_the_host(gpus, micro_batches):
    x, y = np.zeros((1 << 16, 512), "float32"), np.zeros(1 << 16)
    with on(gpus)():
        hidden = [layers.Dense(512) for _ in range(gpus)]
        model = tfmulti.split_model(lambda: net(*hidden, shape=(512,)), micro_batches=micro_batches)
        model.compile(keras.optimizers.SGD(), SPARSE)

    def run():
        model.fit(x, y, 32, steps_per_epoch=3, verbose=0)
        model.evaluate(x, y, 32, steps=2, verbose=0)

    with record.counting(gpus) as calls:
        taken = peaks(run, gpus)
    assert calls["blas"].all()
    assert taken.max() < x.nbytes / 2
    assert calls["to_gpu_bytes"].max() < x.nbytes / 8
