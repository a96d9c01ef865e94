"""`map_on_device` with no scope: what it yields, and what it hands to the step."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfmulti
from tests.data.kit import distinct, epoch, flat, images, on_device
from tfmulti.data.maps.device_maps import detach


def batches(same=False, **options):
    return tf.data.Dataset.from_tensor_slices(images(same=same)).batch(7, **options)


def unit(image):
    return tf.cast(image, tf.float32) / 255


def plus_one(**options):
    return tfmulti.map_on_device(tf.data.Dataset.range(7).batch(3), lambda n: n + 1, **options)


@pytest.mark.core
@pytest.mark.parametrize(
    ("method", "detaches"),
    [
        (lambda data: data, True),
        (lambda data: data.prefetch(1).with_options(tf.data.Options()), True),
        (lambda data: data.repeat(2).skip(1).take(3), True),
        (lambda data: data.cache(), False),
        (lambda data: data.map(lambda n: 2 * n), False),
        (lambda data: data.unbatch().batch(2), False),
        (lambda data: data.concatenate(data).prefetch(1), False),
    ],
)
def test_the_map_is_applied_once_whatever_follows(method, detaches):
    expected = epoch(method(tf.data.Dataset.range(1, 8).batch(3)))
    data = method(plus_one())
    assert epoch(data) == expected
    source, maps = detach(data)
    assert (maps is not None) == detaches
    assert [(maps(batch) if maps else batch).numpy().tolist() for batch in source] == expected


def test_maps_in_a_row_all_go_to_the_devices_in_order():
    data = tfmulti.map_on_device(plus_one(per_example=True).prefetch(1), lambda n: 10 * n)
    assert flat(epoch(data)) == [*range(10, 80, 10)]
    assert flat(epoch(detach(data)[0])) == [*range(7)]
    assert on_device(data).tolist() == [10, 20, 30]


def test_a_list_gives_layers_the_inputs_and_functions_everything():
    def clip(x, y):
        if tf.reduce_max(x) > 0.5:  # needs autograph
            x = tf.minimum(x, 0.5)
        return [x, y + 1]

    data = tfmulti.map_on_device(batches(), [layers.Rescaling(1 / 255), clip])
    pixels, labels = images()
    for x, y in next(iter(data)), on_device(data):
        np.testing.assert_allclose(x, np.minimum(pixels[:7] / 255, 0.5), rtol=1e-6)
        np.testing.assert_array_equal(y, labels[:7] + 1, strict=True)


@pytest.mark.core
@pytest.mark.parametrize("mixer", [layers.MixUp, layers.CutMix])
def test_labels_are_mixed_as_the_images_are(mixer):
    shades = np.arange(8, dtype=np.float32)
    data = tfmulti.dataset(
        (np.ones((8, 64, 64, 1)) * shades[:, None, None, None], shades), batch_size=8
    )

    def one_hot(x, y):
        return x, tf.one_hot(tf.cast(y, tf.int32), 8)

    mixing = keras.Sequential([layers.RandomFlip(), mixer(seed=1)])
    x, y = on_device(tfmulti.map_on_device(data, [one_hot, mixing]), slice(2, 7))
    assert ((y > 0.001).sum(1) == 2).any() and not y[:, [0, 1, 7]].any()
    np.testing.assert_allclose(x.mean((1, 2, 3)), y @ shades, atol=0.12)


@pytest.mark.parametrize(
    ("data", "fn", "reason"),
    [
        (lambda: tfmulti.dataset(tf.ragged.range([1, 2]), batch_size=2), abs, "than dense tensors"),
        (lambda: tf.data.Dataset.range(4).batch(4), lambda n: n[n > 1], "not known before it runs"),
        (lambda: tf.data.Dataset.range(4).batch(4), lambda n: tf.reshape(n, [2, 2]), "only some"),
    ],
)
def test_what_a_step_cannot_take_stays_on_the_host(data, fn, reason, caplog):
    mapped = tfmulti.map_on_device(data(), fn)
    assert detach(mapped)[1] is None and reason in caplog.text
    assert str(list(mapped)) == str(list(data().map(fn)))


def test_a_seeded_layer_still_draws_for_the_batches_that_are_skipped():
    assert detach(tfmulti.map_on_device(batches(), layers.RandomFlip()).skip(1))[1] is None


def test_keras_histograms_take_one_op_and_count_the_same():
    layer = layers.Equalization(bins=8)
    data = tfmulti.map_on_device(batches(), layer)
    types = [op.type for op in detach(data)[1].chain[0].function.graph.get_operations()]
    assert types.count("UnsortedSegmentSum") == 3 and types.count("Equal") < 8
    np.testing.assert_array_equal(on_device(data)[0], layer(images()[0][:7]))


def test_a_variable_is_read_at_each_step():
    strength = tf.Variable(1, dtype=tf.int64)
    data = tfmulti.map_on_device(tf.data.Dataset.range(3).batch(3), lambda n: n * strength)
    assert on_device(data).tolist() == [0, 1, 2]
    strength.assign(5)
    assert on_device(data).tolist() == [0, 5, 10]


def colours(image, amount):
    image = tf.image.adjust_contrast(unit(image) - 0.3, amount + 0.5)
    return tf.image.adjust_saturation(tf.image.adjust_hue(image, amount - 0.4), 2 * amount)


def shift(image, amount):
    return keras.ops.image.affine_transform(unit(image), tf.stack([1, 0, amount, 0, 1, 0, 0, 0]))


def repeat(image, amount):
    return tf.while_loop(
        lambda n, _: n < 3 * amount, lambda n, x: (n + 1, x / 2), (0.0, unit(image))
    )[1]


def whole(amount):
    return tf.cast(4 * amount, tf.int32)


EXACT = {
    "colours": colours,
    "shift": shift,
    "loop": repeat,
    "crop": lambda x, a: tf.slice(x, [whole(a), 3 - whole(a), 0], [4, 5, 3]),
    "flip": lambda x, a: tf.cond(a > 0.5, lambda: x[::-1], lambda: x),
    "pad": lambda x, a: tf.pad(x, [[1, 2], [0, 1], [0, 0]], "REFLECT"),
    "box": lambda x, a: tf.image.crop_and_resize(x[None] / 255, [[0, 0, a, 1]], [0], (4, 4))[0],
    "resize": lambda x, a: tf.image.resize(x, (3, 5)),
    "turn": lambda x, a: tf.image.rot90(x, whole(a)),
    "grey": lambda x, a: tf.image.rgb_to_grayscale(unit(x)),
    "standardize": lambda x, a: unit(x) - tf.reduce_mean(unit(x)),
}


def with_amounts():
    amounts = np.linspace(0.05, 0.95, 6, dtype=np.float32)
    return tf.data.Dataset.from_tensor_slices((images(6)[0], amounts))


@pytest.mark.parametrize("fn", EXACT.values(), ids=EXACT)
def test_per_example_equals_a_map_before_the_batch(fn, caplog):
    expected = next(iter(with_amounts().map(fn).batch(6))).numpy()
    data = tfmulti.map_on_device(with_amounts().batch(6), fn, per_example=True)
    np.testing.assert_allclose(next(iter(data)), expected, atol=1e-5, strict=True)
    np.testing.assert_allclose(on_device(data), expected, atol=1e-5, strict=True)
    np.testing.assert_allclose(on_device(data, slice(1)), expected[:1], atol=1e-5)
    assert bool(caplog.text) == ("falls back" in caplog.text) == (fn is repeat)


@pytest.mark.parametrize(
    ("fn", "op"),
    [
        (lambda x, a: tf.image.resize(x[: whole(a) + 2], (4, 4)), "StridedSlice"),
        (lambda x, a: tf.random.stateless_uniform([2], [whole(a), 0]), "StatelessRandomUniformV2"),
    ],
)
def test_a_loop_is_right_and_is_warned_of(fn, op, caplog):
    data = tfmulti.map_on_device(with_amounts().batch(6), fn, per_example=True)
    np.testing.assert_allclose(on_device(data), next(iter(with_amounts().map(fn).batch(6))))
    assert "falls back to a loop" in caplog.text and (op in caplog.text or "Key" in caplog.text)


def test_a_check_in_the_function_still_checks_every_example():
    def small(n):
        tf.debugging.assert_less(n, tf.constant(2, tf.int64), "too big")
        return n

    for per_example in False, True:
        data = tfmulti.map_on_device(
            tf.data.Dataset.range(3).batch(3), small, per_example=per_example
        )
        assert on_device(data, slice(2)).tolist() == [0, 1]
        with pytest.raises(tf.errors.InvalidArgumentError, match="too big"):
            on_device(data)


def in_a_branch():
    layer = layers.RandomRotation(0.5)
    return tf.function(lambda x, y: tf.cond(y >= 0, lambda: layer(x), lambda: unit(x)))


def with_generator():
    generator = tf.random.Generator.from_seed(1)
    return lambda x, y: unit(x) + generator.normal([])


RANDOM = {
    "layers": lambda: [layers.RandomFlip(), layers.RandomRotation(0.3), layers.RandomZoom(0.2)],
    "branch": in_a_branch,
    "generator": with_generator,
    "keras.random": lambda: lambda x, y: unit(x) + keras.random.normal(()),
    "tf.image": lambda: lambda x, y: tf.image.random_brightness(unit(x), 0.2, seed=3),
}


@pytest.mark.core
@pytest.mark.parametrize("make", RANDOM.values(), ids=RANDOM)
def test_draws_differ_between_examples_and_steps_with_no_loop(make, caplog):
    keras.utils.set_random_seed(0)
    data = tfmulti.map_on_device(batches(same=True), make(), per_example=True)
    steps = [tf.nest.flatten(on_device(data))[0] for _ in range(2)]
    assert distinct(np.concatenate(steps)) == 14
    assert distinct(tf.nest.flatten(next(iter(data)))[0]) == 7
    assert not caplog.text


def test_draws_repeat_for_a_seed_but_not_for_a_second_dataset():
    def twice():
        layer = layers.RandomBrightness(0.5, seed=5)
        made = [tfmulti.map_on_device(batches(), layer, per_example=True) for _ in range(2)]
        return [on_device(data)[0] for data in made]

    first, again = twice(), twice()
    np.testing.assert_array_equal(first, again)
    assert distinct(first) == 2


@pytest.mark.parametrize("per_example", [False, True])
def test_an_image_and_its_mask_with_one_seed_stay_together(per_example):
    turns = [layers.RandomRotation(0.5, seed=7) for _ in range(2)]

    def both(x, y):
        return [tf.image.random_flip_left_right(turn(x), seed=1) for turn in turns]

    data = tfmulti.map_on_device(batches(same=True), both, per_example=per_example)
    for _ in range(2):
        image, mask = on_device(data)
        assert distinct(image) == 7
        np.testing.assert_array_equal(image, mask)


def test_ops_with_no_gpu_kernel_are_named(caplog):
    def slow(x, y):
        y = tf.reshape(tf.py_function(lambda y: y + 1, [y], y.dtype), tf.shape(y))
        return tf.image.resize(x, (4, 4), "bicubic"), y

    assert on_device(tfmulti.map_on_device(batches(), slow))[1].tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert "no GPU kernel: EagerPyFunc, ResizeBicubic" in caplog.text


@pytest.mark.parametrize(
    ("data", "fn", "options", "message"),
    [
        (images, abs, {}, "takes a tf.data.Dataset"),
        (lambda: tf.data.Dataset.range(3), abs, {}, "takes a batched dataset"),
        (batches, [None], {}, "got None as `fn`"),
        (batches, layers.RandomFlip, {}, r"such as keras.layers.RandomFlip\(\)"),
        (batches, "mixup", {}, "must be one-hot"),
        (batches, "mixup", {"per_example": True}, "need a batch"),
    ],
)
def test_bad_input_is_named(data, fn, options, message):
    with pytest.raises(tfmulti.Error, match=message):
        tfmulti.map_on_device(data(), layers.MixUp() if fn == "mixup" else fn, **options)
