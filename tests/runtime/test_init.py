"""`tfmulti.init` in this process. tests/cli/test_unedited.py has it at the top of a new one."""

import concurrent.futures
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
    sgd,
    trained,
)
from tests.training.programs import Lazy
from tfmulti.compat.state import variables
from tfmulti.runtime import unedited


def init(devices, **settings):
    return tfmulti.init(devices="cpu", virtual_devices=devices, **settings)


def copies(model):
    return len(variables.copies(model.weights[0]))


def normalized():
    return mlp(layers.BatchNormalization())


@pytest.mark.core
@pytest.mark.parametrize("devices", [pytest.param(1, marks=pytest.mark.thorough), 3])
def test_gives_one_devices_result(devices, path):
    expected = trained(plain, build=normalized)
    strategy = init(devices)
    model = built(plain, normalized)
    assert model.distribute_strategy.num_replicas_in_sync == strategy.num_replicas_in_sync
    assert_same(result(model, model.fit(X, LABELS, **FIT)), expected)
    assert copies(model) == devices
    if devices > 1:
        assert_copies_equal([*model.weights, *model.optimizer.variables])
    assert not tf.distribute.has_strategy()


@pytest.mark.parametrize(
    "shard", ["weights", pytest.param("optimizer", marks=pytest.mark.thorough)]
)
def test_takes_shard_like_any_other_setting(shard):
    def wide():
        return mlp(layers.Dense(512, "tanh"), layers.Dense(512, "tanh"))

    options = {"build": wide, "optimizer": lambda: sgd(momentum=0.9)}
    expected = trained(plain, **options)
    init(3, shard=shard)
    model = built(plain, **options)
    assert any(map(variables.is_sharded, model.weights)) == (shard == "weights")
    assert_same(result(model, model.fit(X, LABELS, **FIT)), expected, 1e-3)
    assert any(map(variables.is_sharded, model.optimizer.variables))


def test_calling_it_again_is_harmless(caplog):
    expected = trained(plain)
    first = init(2, dtype="fp32")
    model = built(plain)
    caplog.clear()
    with caplog.at_level(logging.INFO):
        assert init(2, dtype="fp32") is first
    assert_same(result(model, model.fit(X, LABELS, **FIT)), expected)
    assert not caplog.messages
    init(3, dtype="bf16")
    assert (copies(mlp()), mlp().compute_dtype) == (3, "bfloat16")
    init(2)
    assert (copies(mlp()), mlp().compute_dtype) == (2, "float32")


def test_holds_after_clear_session_after_a_block_and_on_other_threads():
    init(2, dtype="fp16")
    keras.backend.clear_session()
    assert keras.config.dtype_policy().name == "mixed_float16"
    with on(3)():
        assert copies(mlp()) == 3
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for model in (mlp(), pool.submit(mlp).result()):
            assert (copies(model), model.compute_dtype) == (2, "float16")


def test_lazy_loaded_and_split_models(tmp_path):
    expected = trained(plain, build=Lazy)
    init(2)
    model = built(plain, Lazy)
    assert_same(result(model, model.fit(X, LABELS, **FIT)), expected)
    built(plain).save(tmp_path / "model.keras")
    assert copies(keras.saving.load_model(tmp_path / "model.keras")) == copies(model) == 2
    assert len(tfmulti.split_model(mlp).split_plan.stages) == 2
    assert tfmulti.explain(model, (X, LABELS)).devices == 2


@pytest.mark.core
@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda f: f, marks=pytest.mark.thorough),
        tf.function,
        pytest.param(tf.function(jit_compile=True), marks=pytest.mark.thorough),
    ],
)
def test_a_scripts_own_loop_takes_turns_with_fit(wrap):
    def run():
        model, optimizer = built(plain, normalized), sgd(momentum=0.9)

        @wrap
        def train(x, y):
            with tf.GradientTape() as tape:
                loss = keras.losses.get(SPARSE)(y, model(x, training=True))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

        between = keras.callbacks.LambdaCallback(on_batch_end=lambda *_, **__: train(X, LABELS))
        train(X, LABELS)
        return result(model, model.fit(X[:22], LABELS[:22], **FIT, callbacks=[between]))

    expected = run()
    init(2)
    assert_same(run(), expected)


@pytest.mark.parametrize("traced", [False, True])
def test_strategy_run_sees_what_was_written_outside_it(traced):
    strategy = init(2)
    weight = keras.Variable(np.float32(1))
    wrap = tf.function if traced else lambda f: f
    double = wrap(lambda: weight.assign(2 * weight))
    read = wrap(lambda: strategy.experimental_local_results(strategy.run(lambda: weight + 0)))
    for expected in (2, 4, 8):
        double()
        assert [float(each) for each in read()] == [expected] * 2


@pytest.mark.core
def test_a_scripts_mirrored_strategy_is_ours(caplog):
    unedited._say_stand_in.cache_clear()
    expected = trained(plain, build=normalized)
    ours = init(3)
    strategy = tf.distribute.MirroredStrategy(
        cross_device_ops=tf.distribute.HierarchicalCopyAllReduce()
    )
    assert strategy is ours is tf.distribute.MirroredStrategy()
    assert_same(trained(strategy.scope, build=normalized), expected)
    assert caplog.text.count("script's MirroredStrategy is tfmulti's") == 1


@pytest.mark.parametrize(
    ("named", "count"), [(["/gpu:0", "/gpu:1"], 2), (["GPU:0"] * 8, 3), (["cpu:1"], 1), ([], 3)]
)
def test_its_list_of_devices_counts(named, count):
    init(3)
    strategy = tf.distribute.MirroredStrategy(devices=named)
    assert strategy.num_replicas_in_sync == copies(built(strategy.scope)) == count


def test_other_strategies_are_left_alone():
    init(2)
    strategy = tf.distribute.OneDeviceStrategy("CPU:1")
    model = built(strategy.scope)
    model.fit(X[:22], LABELS[:22], **FIT)
    assert (model.distribute_strategy, copies(model)) == (strategy, 1)


def test_the_scripts_device_settings_do_no_harm():
    init(2)
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_visible_devices([], "CPU")
    tf.config.experimental.set_memory_growth(cpu, True)
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()])
    tf.config.threading.set_inter_op_parallelism_threads(7)
    assert tf.config.get_visible_devices("CPU") == [cpu]
    assert copies(mlp()) == 2
