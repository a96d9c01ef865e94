import logging

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfmulti
from tests.training.kit import (
    FIT,
    LABELS,
    SPARSE,
    X,
    assert_copies_equal,
    assert_same,
    built,
    mlp,
    on,
    plain,
    result,
    trained,
)
from tests.training.programs import Lazy
from tfmulti.compat.patching import hooks


def homes(model):
    value = model.weights[0].value
    return [copy.device[-5:] for copy in getattr(value, "values", [value])]


def test_yields_a_strategy_and_reuses_it(path):
    with on(2)() as first:
        assert isinstance(first, tf.distribute.MirroredStrategy)
        assert tf.distribute.get_strategy() is first
        model = mlp()
    with on(3)() as other, on(2)() as again:
        assert (other.num_replicas_in_sync, again) == (3, first)
    assert not tf.distribute.has_strategy()
    assert model.distribute_strategy is first
    assert homes(model) == (["CPU:1", "CPU:2"] if path == "rehearsal" else ["CPU:0", "CPU:1"])


def test_is_a_decorator_that_checks_its_arguments_at_once():
    @tfmulti.scope(devices="cpu", virtual_devices=3)
    def replicas():
        return tf.distribute.get_strategy().num_replicas_in_sync

    assert [replicas(), replicas()] == [3, 3]
    with pytest.raises(tfmulti.Error, match="virtual_devices"):
        tfmulti.scope(virtual_devices=65)


def test_says_once_what_it_chose(caplog):
    with on(1)():
        caplog.clear()
    with caplog.at_level(logging.INFO), on(3, dtype="bf16")(), on(3, dtype="bf16")():
        [line] = caplog.messages
    assert "3 logical devices" in line and "mixed_bfloat16" in line


def test_the_same_devices_for_another_reason_are_not_announced_again(caplog):
    with tfmulti.scope(devices="cpu", virtual_devices=2):
        caplog.clear()
    with caplog.at_level(logging.INFO), tfmulti.scope(num_gpus=0, virtual_devices=2):
        assert not caplog.messages


@pytest.mark.core
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("has_gpus", [True, False])
def test_xla_is_chosen_as_for_one_of_the_scopes_devices(devices, has_gpus, monkeypatch):
    with on(devices)() as strategy:
        model = mlp()
        monkeypatch.setattr("tfmulti.devices.group.Group.has_gpus", has_gpus)
        listed = [*tf.config.list_physical_devices(), tf.config.PhysicalDevice("GPU:0", "GPU")]
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: listed)
        model.compile("sgd", SPARSE)
        assert tf.distribute.has_strategy() == (strategy.num_replicas_in_sync > 1)
    assert model.jit_compile is has_gpus
    model.compile("sgd", SPARSE, jit_compile=False)
    assert model.jit_compile is False


def test_one_device_draws_what_plain_keras_draws():
    def build():
        return mlp(layers.Dropout(0.5))

    np.testing.assert_equal(trained(on(1), build=build), trained(plain, build=build))


@pytest.mark.parametrize("devices", [1, 2])
def test_dtype_holds_for_the_scopes_models_only(devices):
    with on(devices, dtype="fp16")():
        model = Lazy()
    model.compile("sgd", SPARSE)
    history = model.fit(X[:22], LABELS[:22], **FIT).history
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert model.stack[0].compute_dtype == "float16"
    assert np.isfinite(history["loss"]).all()
    assert mlp().compute_dtype == "float32"


def test_a_fixed_loss_scale_is_used(monkeypatch):
    monkeypatch.setenv("TFMULTI_LOSS_SCALE", "128")
    model = built(on(2, dtype="fp16"))
    assert (type(model.optimizer).__name__, model.optimizer.loss_scale_factor) == ("SGD", 128)


def test_a_model_from_outside_stays_on_one_device(caplog):
    keras.utils.set_random_seed(3)
    model = mlp()
    with on(2)():
        model.compile(keras.optimizers.SGD(0.1), SPARSE)
        history = model.fit(X, LABELS, **FIT)
    assert homes(model) == ["CPU:0"]
    assert "tfmulti.mirror(model)" in caplog.text
    assert_same(result(model, history), trained(plain))


def test_a_stock_strategy_is_left_alone():
    stock = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
    with on(2)():
        pass
    model = built(stock.scope)
    model.fit(X[:20], LABELS[:20], batch_size=10, verbose=0)
    assert model.distribute_strategy is stock
    assert model.weights[0].value.distribute_strategy is stock


def test_a_users_metric_keeps_autograph_outside_scopes():
    with on(2)():
        pass

    class Positive(keras.metrics.Sum):
        def update_state(self, value):
            if value > 0:
                super().update_state(value)

    metric = Positive()
    update = tf.function(lambda value: metric.update_state(value))
    for value in (2.0, -5.0):
        update(tf.constant(value))
    assert metric.result() == 2


@pytest.mark.core
@pytest.mark.parametrize("move", [tfmulti.mirror, lambda model: tfmulti.multi_gpu_model(model, 2)])
def test_mirroring_keeps_weights_and_optimizer_state(move, path):
    def resumed(scope, move):
        model = built(
            plain,
            lambda: mlp(layers.BatchNormalization()),
            lambda: keras.optimizers.SGD(0.1, 0.9),
            metrics=["accuracy"],
        )
        model.fit(X[:22], LABELS[:22], **FIT)
        with scope():
            assert move(model) is model
        return model, result(model, model.fit(X[:22], LABELS[:22], **FIT))

    model, got = resumed(on(3), move)
    assert len(homes(model)) == (3 if move is tfmulti.mirror else 2)
    assert_copies_equal([*model.weights, *model.optimizer.variables])
    assert_same(got, resumed(plain, lambda model: model)[1])


def test_a_layer_can_move_between_scopes_and_back():
    def run(first, second):
        model = built(first)
        with second():
            other = keras.Sequential([keras.Input((4,)), *model.layers])
            other.compile("sgd", SPARSE)
        for each in (model, other, model):
            each.train_on_batch(X, LABELS)
        return result(model)

    assert_same(run(on(2), on(3)), run(plain, plain))


@pytest.mark.parametrize("gpus", [0, 1])
def test_multi_gpu_model_takes_the_gpu_count_of_a_small_machine(gpus):
    assert homes(tfmulti.multi_gpu_model(mlp(), gpus=gpus)) == ["CPU:0"]
    model = mlp()
    with on(2)():
        assert len(homes(tfmulti.multi_gpu_model(model, gpus=gpus))) == 2


def test_mirroring_mistakes():
    with on(2)():
        with pytest.raises(tfmulti.Error, match="scope has 2"):
            tfmulti.multi_gpu_model(mlp(), 4)
        with pytest.raises(tfmulti.Error, match="Expected a Keras 3 model"):
            tfmulti.mirror(mlp)
        with pytest.raises(tfmulti.Error, match="split_model"):
            tfmulti.mirror(tfmulti.split_model(mlp))


def test_exports_and_is_called_like_any_model(tmp_path):
    model = built(on(2), lambda: mlp(layers.Dropout(0.5), layers.BatchNormalization()))
    model.train_on_batch(X, LABELS)
    model(X, training=True)
    assert_copies_equal(model.variables[:3])
    model.export(str(tmp_path), verbose=False)
    exported = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(exported.serve(X), model(X), 1e-5)


@pytest.mark.core
def test_a_changed_hook_target_is_a_clear_error():
    class Target:
        def method(self, renamed):
            pass

    for change in (
        lambda: hooks.find("keras.src.trainers.trainer:Gone"),
        lambda: hooks.wrap(Target, "gone", print),
        lambda: hooks.wrap(Target, "method", print, ["original"]),
    ):
        with pytest.raises(tfmulti.Error, match=r"relies on .*\n.*pip install"):
            change()
