import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfmulti
from tests.training.kit import LABELS, SPARSE, TARGETS, X, mlp, net, on
from tests.training.programs import Gan, Lazy
from tfmulti.devices.slices import example_count
from tfmulti.input import samples


def compiled(make, optimizer="adam", loss=SPARSE):
    def build():
        model = make()
        model.compile(keras.optimizers.get(optimizer), loss)
        return model

    return build


def checked(build, data=(X, LABELS), **settings):
    with on(2, **settings)():
        return tfmulti.check(build, data, batch_size=11, steps=2)


@pytest.mark.core
def test_random_layers_and_batch_norm_match(path):
    noisy = lambda: mlp(layers.Dropout(0.5), layers.Dense(3), layers.BatchNormalization())  # noqa: E731
    report = checked(compiled(noisy))
    assert report and report.first_layer is None
    assert report.largest_difference < 1e-5
    assert "2 devices match one device" in str(report)


def test_half_precision_matches():
    assert checked(compiled(mlp), dtype="bf16")


def test_lazy_models_and_datasets_match():
    assert checked(compiled(Lazy, "sgd"), tf.data.Dataset.from_tensors((X, LABELS)))


def test_a_gan_that_draws_its_noise_matches():
    assert checked(compiled(lambda: Gan(draw=True), "sgd"), (X, TARGETS))


def test_layers_that_mix_examples_or_draw_from_tensorflow_match():
    def make():
        centre = layers.Lambda(lambda x: x - ops.mean(x, axis=0))
        return mlp(centre, layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x))))

    assert checked(compiled(make))


def test_names_the_first_layer_that_batch_norm_per_device_changes():
    def build():
        first = layers.Dense(6, name="first")
        return compiled(lambda: net(first, layers.BatchNormalization()), "sgd")()

    report = checked(build, sync_batch_norm=False)
    assert not report
    assert report.first_layer == "first"
    assert report.largest_difference > 1e-4
    assert "by design" in str(report)
    assert ">first</td>" in report._repr_html_()


@pytest.mark.parametrize(
    ("build", "data", "message"),
    [
        (mlp, (X, LABELS), "must return a compiled model"),
        (None, (X, LABELS), "takes a function"),
        (compiled(mlp), (X, LABELS[:5]), "differ in length"),
        (compiled(mlp), iter(()), "no examples"),
    ],
)
def test_bad_arguments(build, data, message):
    with pytest.raises(tfmulti.Error, match=message):
        checked(build, data)


def test_needs_several_devices():
    with on(1)(), pytest.raises(tfmulti.Error, match="virtual_devices=2"):
        tfmulti.check(compiled(mlp), (X, LABELS))


@pytest.mark.parametrize("stateful", [False, True])
def test_noise_matches_under_xla(stateful):
    def make():
        noise = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))
        return mlp(noise if stateful else layers.GaussianNoise(1.0), layers.Dropout(0.5))

    report = checked(compiled(make), xla=True)
    assert report
    assert ("made without it" in str(report)) == stateful


@pytest.mark.parametrize("dtype", [None, pytest.param("fp16", marks=pytest.mark.thorough)])
def test_nan_on_one_device_too_is_not_blamed_on_the_devices(dtype):
    x = X.copy()
    x[3, 0] = float("nan")
    report = checked(compiled(mlp, "sgd", "mse"), (x, TARGETS), dtype=dtype)
    assert (report.matches, report.first_layer) == (False, None)
    assert "One device gives NaN or infinity too" in str(report)
    assert "do not match" not in str(report)


def test_a_constant_of_minus_infinity_is_no_difference():
    def make():
        layer = layers.Dense(3)
        layer.add_weight((2,), keras.initializers.Constant(-float("inf")), trainable=False)
        return mlp(layer)

    assert checked(compiled(make, "sgd"))


def test_a_weight_that_is_idle_only_at_first_is_compared():
    def build():
        adapted = layers.Dense(6, name="adapted")
        model = net(adapted)
        adapted.enable_lora(2)
        # Only the first adapter's update differs, and only in the last step.
        factor = 2.0 if tf.distribute.has_strategy() else 1.0
        start = adapted.lora_kernel_a.numpy()
        adapted.lora_kernel_a.constraint = lambda moved: start + factor * (moved - start)
        model.compile(keras.optimizers.Adam(0.05), SPARSE)
        return model

    assert checked(build).first_layer == "adapted"


def test_check_and_explain_take_a_list_of_batches():
    data = [(X[:7], LABELS[:7]), (X[7:12], LABELS[7:12])]
    report = checked(compiled(mlp), data)
    assert report and report.steps == 2
    with on(2)():
        assert tfmulti.explain(compiled(mlp)(), data).examples == 7
        assert tfmulti.explain(tfmulti.step(lambda x, y: tf.reduce_sum(x)), data).examples == 7


@pytest.mark.parametrize(
    ("data", "sizes"),
    [
        ([(X, LABELS)], [23]),
        ([(X[:9], LABELS[:9])] * 2, [9, 9]),
        ([[X[:9], LABELS[:9]], [X[9:], LABELS[9:]]], [9, 14]),
        ([{"a": X[:9]}, {"a": X[9:, :2]}], [9, 14]),
        ([X[:9], X[9:]], [9, 14]),
        ([X[:5, :width] for width in (1, 2, 3, 4)], [5] * 4),
        ([X, LABELS], [20, 3]),
        ([X, TARGETS], [20, 3]),
        ([[X, X], LABELS], [20, 3]),
        ([{"in": X}, {"out": X}], [20, 3]),
        (((X, X), (X, X)), [20, 3]),
        ((X, None, LABELS), [20, 3]),
    ],
)
def test_a_list_of_batches_is_told_from_arrays(data, sizes):
    assert [len(tf.nest.flatten(b)[0]) for b in samples.some(data, 20, 9)] == sizes


@pytest.mark.parametrize("kind", [tf.RaggedTensor.from_tensor, tf.sparse.from_dense])
def test_ragged_and_sparse_arrays_are_cut_as_fit_cuts_them(kind):
    x, y = samples.first((kind(X), LABELS), 5)
    assert (type(x), int(example_count(x))) == (type(kind(X)), 5)
    np.testing.assert_array_equal(y, LABELS[:5])
