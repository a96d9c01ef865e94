"""What `offload` moves, what it leaves, and that the batches stay the same."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfmulti
from tests.data.kit import distinct, epoch, images, on_device
from tfmulti.data.maps.device_maps import detach


def pixels():
    return tf.data.Dataset.from_tensor_slices(images()[0].astype(np.float32))


def double(n):
    return 2 * n


def add_one(n):
    return n + 1


def batch_size(x):
    return tf.shape(x)[0]


def located(function):
    return f"`{function.__name__}` (test_offload.py:{function.__code__.co_firstlineno})"


def detached_epoch(data):
    source, maps = detach(data)
    return [maps(batch).numpy().tolist() for batch in source]


@pytest.mark.core
def test_maps_before_and_after_the_batch_move(caplog):
    plain = tf.data.Dataset.range(7).map(double, tf.data.AUTOTUNE).repeat(2).batch(3)
    plain = plain.map(add_one).prefetch(1)
    data = tfmulti.offload(plain)
    assert epoch(data) == detached_epoch(data) == epoch(plain)
    assert epoch(detach(data)[0])[0] == [0, 1, 2] and len(detach(data)[0]) == 5
    assert f"moved {located(double)}, {located(add_one)} to the devices" in caplog.text


def test_each_map_is_named_by_file_and_line(caplog):
    class Scale:
        def __call__(self, x):
            return x * 3

    first, second = (
        lambda x: x + 1,
        lambda x: x + 2,
    )
    data = tf.data.Dataset.range(4).map(first).shuffle(4).map(second).map(Scale())
    tfmulti.offload(data.map(functools.partial(double)).map(tf.function(add_one)).batch(2))
    scale = located(Scale.__call__).replace("__call__", "Scale")
    assert f"moved {located(second)}, {scale}, {located(double)}, {located(add_one)}" in caplog.text
    assert f"{located(first)} stayed" in caplog.text and located(first) != located(second)


def test_it_adds_to_maps_that_are_already_on_the_devices():
    data = tfmulti.map_on_device(tfmulti.dataset(np.arange(3), batch_size=3), double)
    data = tfmulti.offload(tfmulti.offload(data.map(add_one)))
    assert epoch(data) == detached_epoch(data) == [[1, 3, 5]]
    assert epoch(detach(data)[0]) == [[0, 1, 2]]


def test_the_function_is_used_as_it_was_traced():
    data = tf.data.Dataset.range(3)
    for factor in 2, 5:
        data = data.map(lambda n: n * factor)  # noqa: B023
    factor = 100
    assert detached_epoch(tfmulti.offload(data.batch(3))) == [[0, 10, 20]]


def counting(data):
    seen = tf.Variable(0, dtype=tf.int64)
    return data.map(lambda n: n + 0 * seen.assign_add(1))


def looked_up(data):
    lookup = layers.IntegerLookup(vocabulary=[3, 1])
    return data.map(lookup)


@pytest.mark.parametrize(
    ("stays", "reason"),
    [
        (lambda data: data.map(double).shuffle(1), "a later shuffle"),
        (lambda data: data.map(double).cache(), "a later cache"),
        (lambda data: data.map(double).filter(lambda n: n > 2), "a later filter"),
        (
            lambda data: data.map(
                lambda n: tf.ensure_shape(tf.py_function(double, [n], n.dtype), [])
            ),
            "it runs Python",
        ),
        (
            lambda data: data.map(lambda n: tf.io.decode_raw(tf.as_string(n), tf.uint8)[0]),
            "decodes",
        ),
        (lambda data: data.map(tf.range).map(tf.size), "may differ in shape"),
        (looked_up, "no GPU kernel"),
        (counting, "changes state"),
    ],
)
def test_a_map_stays_when_moving_could_change_it_and_later_ones_move(stays, reason, caplog):
    before = stays(tf.data.Dataset.range(5))
    data = tfmulti.offload(before.map(add_one).batch(2))
    assert epoch(detach(data)[0]) == epoch(before.batch(2))
    assert detached_epoch(data) == epoch(data)
    assert f"moved {located(add_one)} to" in caplog.text and reason in caplog.text


def test_with_nothing_to_move_it_is_the_same_dataset(caplog):
    plain = tf.data.Dataset.range(5).map(double).batch(2).shuffle(2)
    assert tfmulti.offload(plain) is plain
    assert "moved no map" in caplog.text and f"{located(double)} stayed" in caplog.text


MIXING = {
    "centre": lambda x: x - tf.reduce_mean(x),
    "centre by pixel": lambda x: x - tf.reduce_mean(x, 0),
    "negative axis": lambda x: x / tf.reduce_max(x, -4, keepdims=True),
    "reverse": lambda x: x[::-1],
    "roll": lambda x: tf.roll(x, 1, 0),
    "cumsum": tf.cumsum,
    "first": lambda x: x - x[:1],
    "shuffle": lambda x: tf.gather(x, tf.argsort(tf.random.uniform([batch_size(x)]))),
    "place": lambda x: tf.cast(tf.range(batch_size(x)), x.dtype) + x[:, 0, 0, 0],
    "constant place": lambda x: np.arange(7, dtype="f") + x[:, 0, 0, 0],
    "outer": lambda x: x[:, 0, 0, :1] * x[:, 0, 0, 0],
    "gram": lambda x: tf.matmul(x[:, 0, 0], x[:, 0, 0], transpose_b=True),
    "transpose": lambda x: tf.transpose(x, [1, 0, 2, 3]),
    "concat": lambda x: tf.concat([x, x], 0),
    "softmax": lambda x: tf.nn.softmax(x[:, 0, 0, 0]),
    "branch": lambda x: tf.cond(tf.reduce_any(x > 254), lambda: x / 255, lambda: x),
    "seeded": lambda x: x + tf.random.stateless_normal(tf.shape(x), [1, 2]),
    "inside a call": tf.function(lambda x: x - tf.reduce_min(x)),
}


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("fn", MIXING.values(), ids=MIXING)
def test_a_map_that_mixes_examples_stays(fn, fixed, caplog):
    assert detach(tfmulti.offload(pixels().batch(7, fixed).map(fn)))[1] is None
    assert "needs the whole batch" in caplog.text or "one batch size" in caplog.text


def test_a_map_that_uses_the_number_of_examples_stays():
    data = pixels().batch(7).map(lambda x: x / tf.cast(batch_size(x), x.dtype))
    assert detach(tfmulti.offload(data))[1] is None


PER_EXAMPLE = {
    "scale": lambda x: (x - [1.0, 2.0, 3.0]) / 255,
    "standardize": tf.image.per_image_standardization,
    "flatten": lambda x: tf.reshape(x, [-1, 192]),
    "flatten by count": lambda x: tf.reshape(x, [batch_size(x), -1]),
    "crop and pad": lambda x: tf.image.resize_with_crop_or_pad(x[..., :2], 6, 10),
    "resize": lambda x: tf.image.resize(x[:, ::-1], (3, 3)),
    "one hot": lambda x: tf.one_hot(tf.argmax(x[:, 0, 0], -1), 3),
    "weights": lambda x: tf.gather([0.5, 1.0, 2.0], tf.argmin(x[:, 0, 0], 1)),
    "join": lambda x: tf.concat([x, tf.ones_like(x)], -1),
}


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("fn", PER_EXAMPLE.values(), ids=PER_EXAMPLE)
def test_a_map_that_keeps_examples_apart_gives_the_same_on_slices(fn, fixed):
    plain = pixels().batch(7, fixed).map(fn)
    data = tfmulti.offload(plain)
    slices = [on_device(data, part) for part in (slice(1), slice(1, 7))]
    np.testing.assert_allclose(np.concatenate(slices), next(iter(plain)), atol=1e-5)


@pytest.mark.core
@pytest.mark.parametrize("where", ["before", "after", "after a fixed batch"])
def test_keras_augmentation_moves_and_draws_for_each_example(where, caplog):
    stages = [layers.RandomFlip(), layers.RandomRotation(0.2), layers.RandomTranslation(0.2, 0.2)]

    def augment(x, y):
        for stage in stages:
            x = stage(x)
        return x, y

    data = tf.data.Dataset.from_tensor_slices(images(same=True))
    data = (
        data.map(augment).batch(7)
        if where == "before"
        else data.batch(7, "fixed" in where).map(augment)
    )
    data = tfmulti.offload(data)
    assert detach(data)[0].element_spec[0].dtype == tf.uint8
    assert distinct(on_device(data, slice(5))[0]) == 5 and "loop" not in caplog.text


def test_mixup_stays():
    mix = layers.MixUp()
    assert detach(tfmulti.offload(pixels().batch(7).map(mix)))[1] is None
