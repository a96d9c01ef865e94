"""`keras.distribution` gives one device's result, and multiplies weights where they lie."""

import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import distribution, layers, optimizers

import tfmulti
from tests.partition.steps import normal
from tests.training import on_jax
from tests.training.kit import (
    LABELS,
    X,
    assert_same,
    built,
    every_variable_checked,
    mlp,
    net,
    on,
    plain,
    result,
    trained,
)
from tests.training.meshes import (
    BOTH_AXES,
    MEGATRON,
    PAIRS,
    TEXT,
    VOCABULARY,
    WIDTH,
    from_logits,
    language_model,
    mesh,
    pairs,
    parallel,
)
from tfmulti.compat.state import variables
from tfmulti.compat.state.sharded import ShardedVariable
from tfmulti.training import out_of_memory

FIT = {"batch_size": 5, "shuffle": False, "verbose": 0}
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


@pytest.fixture(autouse=True)
def no_distribution():
    yield
    distribution.set_distribution(None)


def with_lora():
    model = language_model()
    for layer in (model.up, model.down, model.attention.query_dense):
        layer.enable_lora(2)
    return model


RECIPES = {
    "clipping and dropout": (
        functools.partial(language_model, 0.2),
        lambda: optimizers.SGD(0.1, 0.9, global_clipnorm=0.5),
    ),
    "LoRA": (with_lora, lambda: optimizers.AdamW(0.01, epsilon=1e-3, clipnorm=0.1, use_ema=True)),
}


def fine_tuned(scope, recipe, **options):
    model = built(scope, *RECIPES[recipe], from_logits(), metrics=["accuracy"], **options)
    return result(model, model.fit(*TEXT, **FIT))


@functools.cache
def on_one_device(recipe, xla=False):
    return fine_tuned(plain, recipe, jit_compile=xla)


def shard_shapes(variable):
    return {tuple(part.shape) for part in variables.storage(variable).shards.parts}


@pytest.mark.parametrize(
    ("shape", "layouts", "recipe", "rehearse", "xla"),
    [
        ((1, 4), MEGATRON, "LoRA", False, False),
        ((2, 2), BOTH_AXES, "clipping and dropout", True, False),
        ((2, 2), MEGATRON, "clipping and dropout", True, True),
        thorough((1, 4), MEGATRON, "clipping and dropout", True, True),
        thorough((4, 1), BOTH_AXES, "clipping and dropout", True, False),
        thorough((2, 2), BOTH_AXES, "LoRA", False, False),
        thorough((4, 1), BOTH_AXES, "LoRA", True, True),
    ],
)
@pytest.mark.slow
def test_a_language_model_matches_one_device(shape, layouts, recipe, rehearse, xla, monkeypatch):
    monkeypatch.setenv("TFMULTI_REHEARSE", str(rehearse))
    with every_variable_checked():
        got = fine_tuned(mesh(shape, layouts), recipe, jit_compile=xla)
    assert_same(got, on_one_device(recipe, xla), 1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_matches_up_to_its_rounding(dtype):
    got = fine_tuned(mesh((2, 2), dtype=dtype), "clipping and dropout")
    want = fine_tuned(on(1, dtype=dtype), "clipping and dropout")
    for name in want.keys() - {"accuracy"}:
        np.testing.assert_allclose(got[name], want[name], atol=5e-3, err_msg=name)


@pytest.mark.core
def test_a_pair_of_layers_costs_one_all_reduce_each_way():
    model = built(mesh((1, 4), PAIRS), pairs, lambda: optimizers.SGD(momentum=0.9))
    found = tfmulti.explain(model, (X, LABELS), batch_size=8)
    activations, biases = 8 * 16 * 4, 64 * 4
    assert found.axis_bytes == {"model": 2 * (2 * activations + biases)}
    assert "Along the mesh's axis 'model': 2.6 kB." in str(found)
    up, down = (model.get_layer(name).kernel for name in ("up0", "down0"))
    assert shard_shapes(up) == shard_shapes(down) == {(16, 16)}
    slots = [v for v in model.optimizer.variables if "up0_kernel" in v.name]
    assert [shard_shapes(slot) for slot in slots] == [{(16, 16)}]


def test_no_weight_or_gradient_travels_whatever_the_layouts():
    """The attention's gradient arrives split by heads, where these kernels are split by rows."""
    by_rows = {".*(query|key|value)/kernel": ("model", None, None), ".*/bias": ()}
    layouts = {path: axes for path, axes in MEGATRON.items() if "query" not in path} | by_rows
    model = built(mesh((1, 4), layouts), language_model, optimizers.Adam, from_logits())
    model.train_on_batch(TEXT[0][:3, :1], TEXT[1][:3, :1])
    [partitioned] = model.train_function.program.partitioned
    assert max(partitioned.summary.traffic) < 4 * WIDTH * WIDTH


def test_the_logits_of_a_split_vocabulary_are_never_gathered():
    def sent(vocabulary):
        def build():
            table = layers.Embedding(vocabulary, 8, name="tokens")
            tokens = keras.Input((6,), dtype="int32")
            tied = layers.Lambda(lambda x: x @ tf.transpose(table.embeddings), (6, vocabulary))
            return keras.Model(tokens, tied(table(tokens)))

        model = built(mesh((2, 2)), build, loss=from_logits(), metrics=["accuracy"])
        return tfmulti.explain(model, TEXT, batch_size=4).axis_bytes["model"]

    assert sent(VOCABULARY) == sent(100 * VOCABULARY)


OVER_CLASSES = {
    "softmax": lambda logits, _: tf.nn.softmax(logits),
    "masked": lambda logits, _: tf.nn.softmax(tf.where(np.arange(8) < 5, -np.inf, logits)),
    "log_softmax": lambda logits, _: tf.nn.log_softmax(1000 * logits) / 1000,
    "sparse": lambda logits, y: tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits),
    "dense": lambda logits, y: tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(y, 8), logits),
    "argmax": lambda logits, _: tf.cast(tf.argmax(tf.round(logits), 1), tf.float32),
    "argmin": lambda logits, _: tf.cast(tf.argmin(logits, 1, tf.int32), tf.float32),
}


@pytest.mark.parametrize("shape", [(2, 2), thorough((1, 4))])
@pytest.mark.parametrize("path", ["rehearsal", thorough("cpu")], indirect=True)
def test_ops_over_split_classes_and_their_gradients(shape, path):
    def outputs(scope, wrap):
        with scope():
            kernel = keras.Variable(normal(4, 8), name="kernel")

        def function(x, labels):
            found = {}
            for name, op in OVER_CLASSES.items():
                with tf.GradientTape() as tape:
                    found[name] = op(x @ kernel, labels)
                    loss = tf.reduce_sum(tf.sin(found[name]))
                found[f"gradient of {name}"] = tape.gradient(loss, kernel.value, None, "zero")
            return found

        return wrap(function)(X[:5], np.array([0, 7, 3, 4, 1]))

    got = outputs(mesh(shape, {"kernel": (None, "model")}), tfmulti.step)
    assert_same(got, outputs(plain, tf.function))


def test_a_convolution_is_split_by_channels():
    def build():
        first = layers.Conv2D(8, 2, padding="same", activation="tanh", name="up0")
        second = layers.Conv2D(6, 2, name="down0")
        hidden = (layers.Reshape((2, 2, 1)), first, layers.BatchNormalization(), second)
        return net(*hidden, layers.Flatten())

    layouts = {".*up0/kernel": (None, None, None, "model"), ".*down0/kernel": (None, None, "model")}
    assert_same(trained(mesh((2, 2), layouts), build=build), trained(plain, build=build))
    model = built(mesh((1, 2), layouts), build)
    kernel = 4 * np.prod(model.get_layer("down0").kernel.shape)
    assert tfmulti.explain(model, (X, LABELS), batch_size=1).shard_gather_bytes < kernel / 2


@pytest.mark.parametrize("path", ["rehearsal", thorough("cpu")], indirect=True)
def test_the_batchs_axis_may_come_last_and_the_devices_in_any_order(path):
    @contextlib.contextmanager
    def scope():
        with on(4, shard="optimizer")():
            devices = np.array(distribution.list_devices())[[2, 0, 3, 1]]
            with parallel((2, 2), PAIRS, ("model", "batch"), devices).scope():
                yield

    assert_same(trained(scope, build=pairs), trained(plain, build=pairs))


def test_a_script_for_jax_runs_after_init():
    tfmulti.init("cpu", virtual_devices=4)
    distribution.initialize()
    assert distribution.list_devices() == ["cpu:0", "cpu:1", "cpu:2", "cpu:3"]
    assert distribution.list_devices("gpu") == []
    distribution.set_distribution(parallel((2, 2), {**PAIRS, ".*up1/output": ("batch", None)}))
    model = built(plain, pairs)
    got = result(model, model.fit(X, LABELS, **FIT))
    assert shard_shapes(model.get_layer("up1").kernel) == {(16, 32)}
    distribution.set_distribution(None)
    alone = built(on(1), pairs)
    assert_same(got, result(alone, alone.fit(X, LABELS, **FIT)))


def test_a_mesh_may_have_only_some_of_the_devices():
    with on(4)():
        some = distribution.list_devices()[2:]
        with distribution.DataParallel(devices=some).scope():
            copied = built(plain, mlp)
        with parallel((1, 2), PAIRS, devices=some).scope():
            split = built(plain, pairs)
    for model in (copied, split):
        model.fit(X, LABELS, **FIT)
        assert [copy.device[-5:] for copy in model.weights[0].value.values] == ["CPU:2", "CPU:3"]
    assert shard_shapes(split.get_layer("up0").kernel) == {(16, 32)}


@pytest.mark.slow
def test_a_run_resumes_on_another_mesh_and_in_plain_keras(tmp_path):
    class StopError(Exception):
        pass

    def stop(epoch, _):
        if epoch == 1:
            raise StopError

    def fit(scope, *callbacks):
        model = built(scope, pairs, optimizers.Adam)
        model.fit(X, LABELS, **FIT, epochs=2, callbacks=list(callbacks))
        return model

    backup = functools.partial(keras.callbacks.BackupAndRestore, tmp_path / "backup")
    with pytest.raises(StopError):
        fit(mesh((1, 4), PAIRS), backup(), keras.callbacks.LambdaCallback(on_epoch_begin=stop))
    resumed = fit(mesh((2, 2), PAIRS), backup())
    want = result(fit(plain))
    assert_same(result(resumed), want)
    resumed.save(tmp_path / "model.keras")
    assert_same(result(keras.models.load_model(tmp_path / "model.keras")), want)
    with mesh((1, 2), PAIRS)():
        loaded = keras.models.load_model(tmp_path / "model.keras")
    assert shard_shapes(loaded.get_layer("up0").kernel) == {(16, 32)}
    assert shard_shapes(next(v for v in loaded.optimizer.variables if "up0_k" in v.name)) == {
        (16, 32)
    }
    assert_same(result(loaded), want)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ((None, "model"), "'model' has 4 devices, which does not divide 6"),
        ((None, None, "model"), "more axes than that weight"),
        (("model", "model"), "names an axis of the mesh twice"),
    ],
)
def test_a_layout_that_cannot_be_followed_names_the_weight(layout, cause):
    with (
        mesh((1, 4), {".*hidden/kernel": layout})(),
        pytest.raises(tfmulti.Error, match=rf"hidden/kernel, of shape \(4, 6\).*{cause}"),
    ):
        layers.Dense(6, name="hidden").build((None, 4))


def test_a_mesh_of_other_devices_is_refused():
    devices = [f"gpu:{number}" for number in range(8)]
    with (
        on(2)(),
        parallel((2, 4), PAIRS, devices=devices).scope(),
        pytest.raises(tfmulti.Error, match="tfmulti runs on cpu:0, cpu:1"),
    ):
        pairs()


def test_weights_on_two_meshes_are_refused_in_one_step():
    first, second = (built(mesh(shape, PAIRS), pairs) for shape in ((1, 4), (2, 2)))
    with pytest.raises(tfmulti.Error, match="different meshes"):
        tfmulti.step(lambda x: first(x) + second(x))(X)


@pytest.mark.parametrize("mode", ["int8", thorough("int4")])
@pytest.mark.parametrize("how", ["shard", thorough("layout")])
@pytest.mark.parametrize("path", ["rehearsal", thorough("cpu")], indirect=True)
@pytest.mark.slow
def test_quantized_weights_are_sharded_and_train_with_lora(mode, how, path, monkeypatch):
    def build():
        model = pairs()
        model.quantize(mode)
        for layer in model.layers:
            layer.enable_lora(2)
        return model

    monkeypatch.setattr("tfmulti.devices.shards.SMALLEST", 256)
    model = built(on(3, shard="weights") if how == "shard" else mesh((2, 2), PAIRS), build)
    got = result(model, model.fit(X, LABELS, **FIT))
    large = [w for w in model.weights if "int8" in w.dtype and np.prod(w.shape) >= 256]
    assert len(large) >= 4
    assert all(map(variables.is_sharded, large))
    alone = built(plain, build)
    assert_same(got, result(alone, alone.fit(X, LABELS, **FIT)), 2e-3)


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="make test-peers")
def test_a_script_learns_what_it_learns_on_jax(tmp_path):
    settings = {"KERAS_BACKEND": "jax", "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    command = [sys.executable, "-m", on_jax.__name__, tmp_path / "jax.npz"]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=600)
    tfmulti.init("cpu", virtual_devices=4)
    assert_same(on_jax.train(), dict(np.load(tmp_path / "jax.npz")))


def test_the_copies_of_a_shard_are_made_equal_after_an_epoch(monkeypatch):
    monkeypatch.setenv("TFMULTI_REHEARSE", "true")
    model = built(mesh((2, 2), PAIRS), pairs)
    parts = variables.storage(model.get_layer("up0").kernel).shards.parts
    parts[2].assign_add(tf.ones_like(parts[2]) * 1e-6)
    model.fit(X, LABELS, batch_size=len(X), verbose=0)
    np.testing.assert_array_equal(parts[2], parts[0])
    assert not np.array_equal(parts[1], parts[0])


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.slow
def test_a_loop_of_ones_own_follows_the_layouts_after_init(xla):
    def run():
        model = built(plain, pairs)
        optimizer = optimizers.SGD(0.1, 0.9)

        @tf.function(jit_compile=xla)
        def train(batches):
            x, labels = next(batches) if not xla else batches
            with tf.GradientTape() as tape:
                loss = keras.losses.SparseCategoricalCrossentropy()(labels, model(x))
            optimizer.apply(tape.gradient(loss, model.weights), model.weights)
            return loss

        batches = iter(tf.data.Dataset.from_tensor_slices((X, LABELS)).batch(11))
        losses = [] if xla else [train(batches)]
        with mock.patch.object(ShardedVariable, "_hold", side_effect=AssertionError("gathered")):
            while len(losses) < 3:
                losses.append(train(next(batches) if xla else batches))
        return model, {**result(model), "losses": losses}

    _, want = run()
    tfmulti.init("cpu", virtual_devices=4)
    distribution.set_distribution(parallel((2, 2), PAIRS))
    model, got = run()
    assert_same(got, want)
    assert shard_shapes(model.get_layer("up0").kernel) == {(16, 32)}


def test_a_full_gpu_is_told_of_its_share_of_the_weights():
    model = built(mesh((1, 4), PAIRS), pairs)
    needs = out_of_memory.of_model(model, "predict", {"x": X})
    whole, split = 4 * model.count_params(), 4 * 4 * 16 * 64
    assert needs.laid_out == (whole - split * 3 / 4) / whole
    assert "layouts for more of the weights" in out_of_memory.describe(
        "in fit", needs, 1, 4, "none"
    )
