"""Sharded variables give one device's result, and act as plain ones for all other code."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import tfmulti
from tests.training.kit import (
    FIT,
    LABELS,
    TOKENS,
    X,
    assert_same,
    built,
    every_variable_checked,
    mlp,
    net,
    on,
    plain,
    result,
    small_shards,
    trained,
)
from tfmulti.compat.state import variables
from tfmulti.devices import shards
from tfmulti.devices.grid import Axis

SETTINGS = ["optimizer", "weights"]


@pytest.fixture(autouse=True)
def small_models_are_sharded():
    with small_shards():
        yield


def sharded(held):
    return [variable for variable in held if variables.is_sharded(variable)]


def setups(usual):
    """One setting, and the other one on the other path as a thorough test."""
    return [
        pytest.param("weights", 3, "rehearsal", marks=() if usual else pytest.mark.thorough),
        pytest.param("optimizer", 2, "cpu", marks=pytest.mark.thorough),
    ]


def odd():
    """No axis divides by 2 or 3. One table is cut by columns, and the other one by rows."""
    tokens = keras.Input((5,), dtype="int32")
    wide, narrow = layers.Embedding(8, 11)(tokens), layers.Embedding(11, 1)(tokens)
    x = layers.Flatten()(layers.Dense(7, "tanh")(layers.Concatenate()([wide, narrow])))
    return keras.Model(tokens, layers.Dense(3, "softmax")(layers.Dense(5, "tanh")(x)))


def partly_frozen():
    model = odd()
    model.layers[1].trainable = model.layers[4].trainable = False
    return model


def with_lora():
    model = odd()
    model.layers[1].enable_lora(3)
    model.layers[4].enable_lora(3)
    return model


OPTIMIZERS = {
    "Adam": lambda: optimizers.Adam(0.02, epsilon=1e-3),
    "Lamb": lambda: optimizers.Lamb(0.02, epsilon=1e-3, global_clipnorm=0.1),
    "Adafactor": lambda: optimizers.Adafactor(0.05),
    "Muon": lambda: optimizers.Muon(0.02, epsilon=1e-3),
    "EMA": lambda: optimizers.SGD(
        0.1, 0.9, use_ema=True, clipnorm=0.1, gradient_accumulation_steps=2
    ),
    "loss scaling": lambda: optimizers.LossScaleOptimizer(
        optimizers.AdamW(0.02, epsilon=1e-3, amsgrad=True), dynamic_growth_steps=2
    ),
}
MORE_OPTIMIZERS = {
    "overwriting EMA": lambda: optimizers.SGD(0.1, use_ema=True, ema_overwrite_frequency=2),
    "Adadelta": lambda: optimizers.Adadelta(1.0, clipvalue=0.01),
    "Adagrad": lambda: optimizers.Adagrad(0.1, weight_decay=0.1),
    "Adamax": lambda: optimizers.Adamax(0.02, epsilon=1e-3),
    "Ftrl": lambda: optimizers.Ftrl(0.1, l1_regularization_strength=1e-3),
    "Lion": lambda: optimizers.Lion(0.01),
    "Nadam": lambda: optimizers.Nadam(0.02, epsilon=1e-3),
    "RMSprop": lambda: optimizers.RMSprop(0.02, momentum=0.5, centered=True, epsilon=1e-3),
}
PROGRAMS = {
    **{name: {"optimizer": make} for name, make in (OPTIMIZERS | MORE_OPTIMIZERS).items()},
    "frozen": {"optimizer": OPTIMIZERS["Adam"], "build": partly_frozen},
    "LoRA": {"optimizer": OPTIMIZERS["Adam"], "build": with_lora},
}


@functools.cache
def reference(name):
    return trained(plain, (TOKENS, LABELS), **{"build": odd, **PROGRAMS[name]})


@pytest.mark.parametrize(
    ("name", "shard", "devices", "path"),
    [
        pytest.param(n, *s.values, marks=s.marks)
        for n in PROGRAMS
        for s in setups(n in ("Lamb", "Muon", "EMA", "LoRA"))
    ],
    indirect=["path"],
)
@pytest.mark.slow
def test_any_optimizer_on_shapes_that_do_not_divide(name, shard, devices, path):
    model = built(on(devices, shard=shard), **{"build": odd, **PROGRAMS[name]})
    assert_same(result(model, model.fit(TOKENS, LABELS, **FIT)), reference(name), 5e-4)
    assert bool(sharded(model.weights)) == (shard == "weights")


@pytest.mark.core
@pytest.mark.parametrize(
    "shard", [pytest.param("optimizer", marks=pytest.mark.thorough), "weights"]
)
@pytest.mark.slow
def test_under_xla_and_on_devices_in_another_order(shard, monkeypatch):
    monkeypatch.setenv("TFMULTI_REHEARSE", "true")
    with on(3, shard=shard, xla=True)():
        group = tfmulti.devices.group.current()
    turned = tfmulti.runtime.strategy.narrowed(group, (*group.devices[1:], group.devices[0]))
    tfmulti.runtime.hooks.install(turned)
    model = built(lambda: tfmulti.devices.group.entered(turned), odd, OPTIMIZERS["Adam"])
    assert_same(result(model, model.fit(TOKENS, LABELS, **FIT)), reference("Adam"), 5e-4)
    assert len(sharded(model.optimizer.variables)) == 12


@pytest.mark.parametrize("dtype", [pytest.param("fp16", marks=pytest.mark.thorough), "bf16"])
def test_mixed_precision_equals_the_unsharded_run(dtype, monkeypatch):
    monkeypatch.setenv("TFMULTI_REHEARSE", "true")
    got, want = (trained(on(2, dtype=dtype, shard=shard)) for shard in ("weights", "none"))
    assert_same(got, want, 2e-2)


@pytest.mark.parametrize("shape", [(4000, 16), (64000, 1)], ids=["columns", "rows"])
def test_a_large_table_is_never_gathered(shape):
    def build():
        return net(layers.Embedding(*shape), layers.Flatten(), shape=(5,), dtype="int32")

    model = built(on(3, shard="weights"), build, OPTIMIZERS["Adam"])
    told = tfmulti.explain(model, (TOKENS, LABELS), batch_size=11)
    moved = told.shard_gather_bytes + told.reduce_scatter_bytes + told.all_reduce_bytes
    assert not told.gathers
    assert 0 < moved + told.sparse_gradient_bytes < 64000 * 4 / 10
    assert "all-gathered from shards" in str(told)


@pytest.mark.parametrize("shard", SETTINGS)
def test_weights_are_swapped_with_their_averages_once(shard):
    def run(scope):
        swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
        fit = {"callbacks": [swap], "validation_data": (X, LABELS)}
        return trained(scope, fit=fit, optimizer=lambda: optimizers.SGD(0.1, use_ema=True))

    with every_variable_checked():
        got = run(on(2, shard=shard))
    assert_same(got, run(plain))


def test_other_code_sees_whole_variables(tmp_path):
    model = built(on(3, shard="weights"), optimizer=OPTIMIZERS["Adam"])
    twin = built(plain, optimizer=OPTIMIZERS["Adam"])
    calls = [tf.function(lambda x, each=each: each(x)) for each in (model, twin)]
    for _ in range(2):
        for each in (model, twin):
            each.train_on_batch(X, LABELS)
            kernel = each.weights[0]
            kernel.assign_add(0.1 * tf.ones(kernel.shape))
            kernel.value[0].assign(tf.zeros(6))
            each.weights[2].assign(each.weights[2] * 0.9)
        np.testing.assert_allclose(calls[0](X), calls[1](X), atol=1e-5)
        np.testing.assert_allclose(model(X), twin(X), atol=1e-5)
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_allclose(served.serve(X), twin(X), 1e-4)
    model.set_weights([2 * weight for weight in twin.get_weights()])
    twin.set_weights([2 * weight for weight in twin.get_weights()])
    np.testing.assert_allclose(model.predict(X, verbose=0), twin(X), atol=1e-5)


def test_a_run_goes_on_with_other_devices_settings_and_plain_keras(tmp_path):
    file, model = tmp_path / "model.keras", built(plain, optimizer=OPTIMIZERS["Adam"])
    twin = built(plain, optimizer=OPTIMIZERS["Adam"])
    for scope in (on(3, shard="weights"), on(2, shard="optimizer"), on(2, shard="weights"), plain):
        model.save(file)
        with scope():
            model = keras.models.load_model(file)
        for each in (model, twin):
            each.train_on_batch(X, LABELS)
        assert bool(sharded(model.optimizer.variables)) == (scope is not plain)
    assert_same(result(model), result(twin))


def test_a_backup_resumes_under_another_setting(tmp_path):
    def stop(epoch, _):
        if epoch == 1:
            raise KeyboardInterrupt

    def fit(scope, *callbacks):
        model = built(scope, optimizer=OPTIMIZERS["Adam"])
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
        model.fit(X, LABELS, **FIT, callbacks=[backup, *callbacks])
        return result(model)

    with pytest.raises(KeyboardInterrupt):
        fit(on(3, shard="weights"), keras.callbacks.LambdaCallback(on_epoch_begin=stop))
    assert_same(fit(on(2, shard="optimizer")), fit(plain))


def test_mirror_shards_a_model_from_outside_and_can_undo_that():
    model, twin = (built(plain, optimizer=OPTIMIZERS["Adam"]) for _ in range(2))
    for shard in ("weights", "none"):
        with on(2, shard=shard)():
            tfmulti.mirror(model)
        for each in (model, twin):
            each.train_on_batch(X, LABELS)
        assert bool(sharded(model.weights)) == (shard == "weights")
    assert_same(result(model), result(twin))


def test_check_and_find_batch_size_take_a_sharded_model():
    with on(2, shard="weights")():
        assert tfmulti.check(lambda: built(plain), (X, LABELS), batch_size=11)
        model = built(plain)
    before = result(model)
    assert tfmulti.find_batch_size(model, (X, LABELS), limit=4) == 4
    assert_same(result(model), before, 0)


def test_recompute_grad_gathers_nothing_and_changes_no_result():
    class Again(layers.Dense):
        def call(self, x):
            return tf.recompute_grad(super().call)(x)

    def build():
        return mlp(Again(6, "tanh"))

    model = built(on(3, shard="weights"), build)
    assert not tfmulti.explain(model, (X, LABELS)).gathers
    assert_same(result(model, model.fit(X, LABELS, **FIT)), trained(plain, build=build))


def test_what_cannot_work_names_its_cause():
    with pytest.raises(tfmulti.Error, match="optimizer, weights"):
        tfmulti.scope(shard="zero3")
    with on(2, shard="weights")() as strategy:
        with pytest.raises(tfmulti.Error, match='cannot be combined with shard="weights"'):
            tfmulti.split_model(mlp)
        model = mlp()
    with pytest.raises(tfmulti.Error, match=r"strategy\.run needs a whole copy"):
        strategy.run(model, (X,))


@pytest.mark.parametrize(
    ("shape", "devices", "expected"),
    [
        ((8, 6), 3, (1, (2, 2, 2))),
        ((100, 4), 3, (0, (34, 34, 32))),
        ((100, 1), 2, (0, (50, 50))),
        ((2, 2, 2), 3, None),
        ((5,), 2, None),
    ],
)
def test_the_axis_that_is_cut(shape, devices, expected):
    found = shards.sharding_of(shape, Axis.of_all(devices))
    assert (found and (found.axis, found.counts)) == expected
