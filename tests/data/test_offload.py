"""What `offload` moves, what it leaves, and that the batches stay the same."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfmulti
from tests.data.kit import distinct, epoch, images, on_device
from tfmulti.data.maps import offload
from tfmulti.data.maps.device_maps import detach


def pixels():
    return tf.data.Dataset.from_tensor_slices(images()[0].astype(np.float32))


def double(n):
    return 2 * n


def add_one(n):
    return n + 1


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
        (looked_up, "look-up table"),
        (counting, "changes state"),
        (lambda data: data.map(tf.function(double, jit_compile=True)), "XLA"),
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


def test_a_shuffle_and_a_repeat_keep_their_order_without_the_map_between_them():
    def make():
        return tf.data.Dataset.range(9).shuffle(4, seed=1).map(double).repeat(3).batch(5)

    assert detached_epoch(tfmulti.offload(make())) == epoch(make())


def test_a_seed_moves_on_only_with_the_batches():
    flip = layers.RandomFlip("horizontal", seed=1)
    tfmulti.offload(pixels().map(flip).cache().batch(7))
    data = tfmulti.offload(pixels().batch(7).map(flip))
    assert flip.generator.state.numpy().tolist() == [1, 0]
    on_device(data)
    assert flip.generator.state.numpy().tolist() == [1, 1]


def bytes_():
    return tf.data.Dataset.from_tensor_slices(images()[0]).batch(6)


def widen(x):
    return tf.cast(x, tf.float32)


def from_array(numbers):
    return tf.gather(np.zeros((1000, 1000)), numbers)


def lengthy(x):
    return functools.reduce(lambda y, _: tf.sin(y), range(20), x)


@pytest.mark.parametrize(
    ("data", "moved", "reason"),
    [
        (lambda: bytes_().map(widen).map(lambda x: x[:, 1:, 1:]), 2, ""),
        (lambda: bytes_().map(widen).map(lambda x: tf.cast(x, tf.float16)), 2, ""),
        (lambda: bytes_().map(widen).map(lambda x: x[:, :2, :2]).map(double), 1, "shrinks"),
        (lambda: bytes_().map(widen).map(lengthy).map(double), 1, "take long to start"),
        (lambda: bytes_().map(lambda x: tf.map_fn(double, widen(x))), 0, "it loops"),
        (lambda: tf.data.Dataset.range(4).batch(2).map(from_array), 0, "8.0 MB of data"),
        (lambda: bytes_().map(lambda x: {"image": x}), 0, "computes nothing"),
        (lambda: tf.data.Dataset.range(4, output_type="int32").batch(2).map(double), 0, "int32"),
        (lambda: tf.data.Dataset.from_tensors((["a"], [1.0])).map(lambda _, x: -x), 0, "text"),
    ],
)
def test_by_default_only_what_can_gain_moves(data, moved, reason, monkeypatch):
    monkeypatch.setattr(offload, "_MOST_OPS", 15 if "long" in reason else offload._MOST_OPS)
    choice = offload.by_default(data(), offload.Memory())
    assert len(choice.moves) == moved and reason in choice.report()


def test_a_map_that_cannot_be_rewritten_is_no_error(caplog, monkeypatch):
    monkeypatch.setattr(offload.device_maps, "for_step", lambda *_, **__: 1 / 0)
    data = bytes_().map(widen)
    assert tfmulti.offload(data) is data and "cannot rewrite it" in caplog.text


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
    assert distinct(on_device(data)[0]) == 7 and "loop" not in caplog.text
