"""Maps in the step give what `Dataset.map` gives, and move there by default."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfmulti
from tests.data.kit import distinct, images
from tests.training.kit import assert_same, built, net, on, plain, result

thorough = pytest.mark.thorough


def rows(same=False):
    pixels, labels = images(13, same)
    return tf.data.Dataset.from_tensor_slices((pixels, labels))


def unit(x):
    return tf.cast(x, tf.float32) / 255


def numbers(x):
    return tf.range(tf.shape(x)[0])


def best(x):
    return tf.argmax(x[:, :, 0, 0], 1, tf.int32)


def mixed():
    layer = layers.MixUp(seed=1)
    return lambda x: layer({"images": x, "labels": x[:, 0, :, 0]})["labels"]


def chosen():
    seeds = keras.random.SeedGenerator(1)
    return lambda x: keras.random.categorical(x[:, 0, :, 0], 3, seed=seeds)


def noisy():
    generator = tf.random.Generator.from_seed(1)
    return lambda x: x + generator.normal(tf.shape(x))


def sometimes():
    layer = layers.RandomFlip(seed=1)
    return lambda x: tf.cond(tf.reduce_mean(x) > 0.5, lambda: layer(x), lambda: x)


def each_scaled():
    scale = tf.Variable(2.0)

    def one(image):
        return tf.cond(image[0, 0, 0] > 0.5, lambda: image[::-1], lambda: scale * image)

    return lambda x: tf.map_fn(one, x)


def two_crops(x):
    boxes = tf.reshape(x[:, :2, :4, 0], [-1, 4])
    return tf.image.crop_and_resize(x, boxes, tf.repeat(numbers(x), 2), (3, 3))


# What makes each map, and whether it may all-gather.
MAPS = {
    "mean": (lambda: lambda x: x - tf.reduce_mean(x, 0), False),
    "mix up": (mixed, True),
    "one crop for all": (lambda: layers.RandomCrop(4, 4, seed=1), False),
    "rotation": (lambda: layers.RandomRotation(0.2, seed=1), False),
    "categorical": (chosen, False),
    "generator": (noisy, False),
    "layer in a branch": (sometimes, False),
    "map_fn": (each_scaled, False),
    "map_fn by place": (
        lambda: lambda x: tf.map_fn(lambda p: p[0] * unit(p[1]), (x, numbers(x)), x.dtype),
        False,
    ),
    "own entry": (lambda: lambda x: tf.gather_nd(x, tf.stack([numbers(x), best(x)], 1)), False),
    "a neighbour": (lambda: lambda x: tf.gather(x, tf.roll(numbers(x), 1, 0)), True),
    "crops": (lambda: two_crops, False),
}


def through_step(scope, data):
    """Two epochs of what a step is given, and the ops for which it all-gathers."""
    with scope():
        step = tfmulti.step(lambda x: x)
    seen = [batch for _ in range(2) for batch in step.over(data)]
    partitioned = getattr(step.runner(step.group(), keywords=False), "partitioned", [])
    return seen, [gather.op.type for each in partitioned for gather in each.summary.gathers]


@pytest.mark.parametrize(
    ("devices", "xla"), [(3, False), pytest.param(2, True, marks=thorough)], ids=["3", "xla"]
)
@pytest.mark.parametrize("name", MAPS)
def test_a_map_gives_what_it_gives_on_the_host(name, devices, xla):
    make, may_gather = MAPS[name]
    batches = rows().batch(7).map(lambda x, _: unit(x))
    want, data = batches.map(make()), tfmulti.map_on_device(batches, make())
    got, gathers = through_step(on(devices, xla=xla), data)
    for ours, theirs in zip(got, [*want, *want], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)
    assert bool(gathers) == may_gather


def jitter(image, _):
    image = tf.image.random_flip_left_right(tf.image.random_crop(image, (6, 6, 3)))
    return tf.image.random_brightness(unit(image), 0.2)


def zoom(image, _):
    """Its shapes differ by example, so it needs a loop."""
    part = unit(image)[: tf.random.uniform([], 2, 8, tf.int32)]
    return tf.image.resize(part, (4, 4)) + tf.random.normal([])


@pytest.mark.parametrize("fn", [jitter, zoom])
def test_draws_for_each_example_are_split_and_do_not_depend_on_the_devices(fn):
    def drawn(devices):
        keras.utils.set_random_seed(1)
        return through_step(on(devices), tfmulti.offload(rows(same=True).map(fn).batch(7)))

    (got, gathers), (want, _) = drawn(3), drawn(1)
    assert distinct(np.concatenate(got)) == 26 and not gathers
    np.testing.assert_allclose(np.concatenate(got), np.concatenate(want), atol=1e-5)


def classifier():
    return net(layers.Flatten(), shape=(8, 8, 3))


def outcome(scope, **options):
    model = built(scope, classifier, **options)
    flip = layers.RandomFlip(seed=1)

    def prepared(x, y):
        return flip(unit(x)), y

    held_out = rows().map(lambda x, y: (unit(x), y)).batch(7)
    data = rows().shuffle(5, seed=1).batch(7).map(prepared).prefetch(1)
    more = {"class_weight": {0: 1, 1: 3, 2: 0.5}, "validation_data": held_out, "shuffle": False}
    history = model.fit(data, epochs=2, verbose=0, **more)
    outputs = model.predict(held_out, verbose=0)
    return {**result(model, history), "outputs": outputs, "seed": flip.generator.state.numpy()}


@pytest.mark.core
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"xla": True}, {}),
        pytest.param({}, {"steps_per_execution": 2}, marks=thorough),
        ({"shard": "weights"}, {}),
    ],
)
def test_on_gpus_maps_move_by_themselves(settings, options, monkeypatch, caplog):
    want = outcome(plain, **options)
    monkeypatch.setenv("TFMULTI_REHEARSE", "true")
    assert_same(outcome(on(3, **settings), **options), want)
    [training, held_out] = [line for line in caplog.messages if "offload" in line]
    assert "moved `prepared` (test_in_step.py:" in training and "offload=False" in held_out


@pytest.mark.parametrize(
    ("rehearse", "asked", "moves"),
    [(False, "auto", False), (False, True, True), (True, False, False)],
)
def test_the_setting_decides(rehearse, asked, moves, monkeypatch, caplog):
    monkeypatch.setenv("TFMULTI_REHEARSE", str(rehearse))
    through_step(on(2, offload=asked), rows().batch(13).map(lambda x, _: unit(x)))
    assert caplog.text.count("offload moved") == moves


def test_equal_maps_share_a_trace_and_others_stop_moving_in_the_end(caplog):
    with on(2, offload=True)():
        step = tfmulti.step(lambda x: x)

    def doubled(factor):
        [batch] = step.over(tf.data.Dataset.range(2).batch(2).map(lambda n: n * factor))
        return batch.numpy().tolist()

    assert [doubled(2), doubled(2)] == [[0, 2]] * 2 and len(step.functions) == 1
    assert [doubled(factor) for factor in range(12)] == [[0, factor] for factor in range(12)]
    assert len(step.functions) == 9 and "compiled again" in caplog.text


@pytest.mark.slow
def test_a_small_model_of_init_gets_the_same_batches():
    want = outcome(plain)
    tfmulti.init(devices="cpu", virtual_devices=2, offload=True)
    assert_same(outcome(plain), want)
