"""After `init`, a `tf.function` that trains runs as a step, and no other does."""

import concurrent.futures
import functools
import gc
import itertools
import logging
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmulti
from tests.runtime.loops import PROGRAMS, batches, descend, learnt, normalized
from tests.training.kit import LABELS, X, assert_copies_equal, assert_same, mlp, sgd
from tfmulti.compat.state import lazy_sync
from tfmulti.devices import shards
from tfmulti.runtime import init as init_module
from tfmulti.training.program import Program

USUAL = {"dcgan", "loss_scaling", "python_side_effects"}
SLOW = {"pix2pix", "actor_critic_on_episodes", "actor_critic_on_rollouts"}
# XLA ignores the seeds of tf.random, and compiles neither summaries nor Python.
NOT_FOR_XLA = {"dcgan", "pix2pix", "actor_critic_on_episodes", "python_side_effects"}


def init(devices=2, **settings):
    return tfmulti.init(devices="cpu", virtual_devices=devices, **settings)


@pytest.fixture
def steps(monkeypatch, caplog):
    """How each call that ran as a step was partitioned."""
    found, usual = [], Program.__call__

    def noted(program, batch):
        result = usual(program, batch)
        found.append(program._prepare(batch)[0].partitioned.summary)
        return result

    monkeypatch.setattr(Program, "__call__", noted)
    caplog.set_level(logging.INFO, "tfmulti")
    return found


def compare(run, devices=2, **settings):
    init_module.set_default(None)
    keras.utils.set_random_seed(3)
    expected = run()
    init(devices, **settings)
    keras.utils.set_random_seed(3)
    assert_same(run(), expected, 1e-3)


def trainer(build=mlp, **options):
    model, optimizer = build(), sgd(momentum=0.9)

    @tf.function(**options)
    def train(x, y):
        return descend(model, optimizer, x, y)

    return model, train


def speed(name):
    marks = [] if name in USUAL else pytest.mark.slow if name in SLOW else pytest.mark.thorough
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", list(map(speed, PROGRAMS)))
def test_an_unedited_loop_matches_one_device(name, steps, caplog, monkeypatch):
    monkeypatch.setenv("TFMULTI_REHEARSE", "true")
    compare(functools.partial(PROGRAMS[name], tf.function), 3)
    assert max(summary.split_share for summary in steps) > 0.9
    assert "now uses all 3 devices" in caplog.text
    assert "one device" not in caplog.text


def further_settings():
    for name, how in itertools.product(PROGRAMS, ("xla", "weights", "optimizer", "one device")):
        is_usual = name in ("from_scratch", "epoch_over_an_iterator") and how in ("xla", "weights")
        # A step with shards is traced once more, which Python's side effects would show.
        unfit = {"xla": NOT_FOR_XLA, "one device": ()}.get(how, ["python_side_effects"])
        if name not in unfit:
            yield pytest.param(
                name, how, marks=pytest.mark.slow if is_usual else pytest.mark.thorough
            )


@pytest.mark.parametrize(("name", "how"), list(further_settings()))
def test_further_settings(name, how, steps, monkeypatch):
    monkeypatch.setattr(shards, "SMALLEST", 8)
    is_sharded = how in ("weights", "optimizer")
    function = functools.partial(tf.function, jit_compile=how == "xla")
    run = functools.partial(PROGRAMS[name], function)
    compare(run, 1 if how == "one device" else 2, shard=how if is_sharded else None)
    assert bool(steps) == (how != "one device")


@pytest.mark.core
@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_is_still_a_tf_function(xla, steps, caplog):
    def run():
        model, train = trainer(normalized, jit_compile=xla)
        concrete = train.get_concrete_function(X, LABELS)
        losses = [train(X, LABELS), concrete(tf.constant(X), tf.constant(LABELS)), train(X, LABELS)]
        assert {type(loss) for loss in losses} == {type(tf.constant(0))}
        return learnt(model, losses=losses)

    compare(run)
    assert len(steps) == 2
    assert caplog.text.count("The tf.function train now uses all 2 devices") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [mlp, lambda: keras.Sequential([keras.layers.Dense(3, "softmax")])]
)
@pytest.mark.parametrize("momentum", [0.0, 0.5])
def test_its_python_runs_as_often_as_on_one_device(build, momentum):
    def run():
        model, optimizer, runs = build(), sgd(momentum=momentum), []
        train = tf.function(lambda: (runs.append(1), descend(model, optimizer, X, LABELS))[1])
        train()
        return {"runs": len(runs)}

    compare(run)


def test_sharded_weights_and_a_method(steps, monkeypatch):
    class Trainer:
        def __init__(self):
            self.model, self.optimizer = mlp(), sgd(momentum=0.9)

        @tf.function
        def train(self, x, y):
            if tf.reduce_sum(y) > 0:
                x = -x
            return descend(self.model, self.optimizer, x, y)

    def run():
        owner = Trainer()
        return learnt(owner.model, losses=[owner.train(x, y) for x, y in batches(size=12)])

    monkeypatch.setattr(shards, "SMALLEST", 8)
    compare(run, shard="weights")
    assert [bool(summary.shards) for summary in steps] == [True, True]


@pytest.mark.slow
def test_it_follows_variables_that_move(monkeypatch):
    """The optimizer moves in the first trace, and the other model's metrics for `evaluate`."""

    def run(begin):
        keras.utils.set_random_seed(3)
        optimizer = sgd()
        begin()
        model, other = mlp(), mlp()
        other.compile(sgd(), "sparse_categorical_crossentropy")
        count = tf.function(
            lambda x: (optimizer.iterations + 0, descend(model, optimizer, x, LABELS))
        )
        train, seen = tf.function(other.train_step), []
        for _ in range(2):
            seen += [int(count(X)[0]), float(train((X, LABELS))["loss"])]
            other.evaluate(X, LABELS, verbose=0)
        return learnt(model, other, seen=seen)

    monkeypatch.setenv("TFMULTI_REHEARSE", "true")
    expected = run(lambda: None)
    assert_same(run(init), expected)


def test_weights_are_copied_only_after_another_function_wrote_them(monkeypatch):
    init()
    model, train = trainer()
    halve = tf.function(lambda: model.weights[0].assign(model.weights[0] / 2))
    train(X, LABELS), halve(), train(X, LABELS)
    copied, usual = [], lazy_sync.MayLag.copy_first
    monkeypatch.setattr(lazy_sync.MayLag, "copy_first", lambda v: copied.append(usual(v)))
    train(X, LABELS)
    assert not copied
    halve(), train(X, LABELS)
    assert len(copied) == 1
    assert_copies_equal(model.weights)


def differentiated(model, train):
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = train(x, LABELS)
    return tape.gradient(loss, x)


def mapped(model, train):
    return list(batches(size=23).map(train))


def generated(model, train):
    spec = tf.TensorSpec(())
    return list(tf.data.Dataset.from_generator(lambda: [train(X, LABELS)], output_signature=spec))


def looped_over(model, train):
    @tf.function
    def epoch(dataset):
        total = 0.0
        for x, y in dataset:
            total += train(x, y)
        return total

    return epoch(batches())


def without_a_batch(model, train):
    return tf.function(lambda: train(X, LABELS))()


def not_training(model, train):
    return tf.function(lambda x: model(x, training=True))(X)


@pytest.mark.parametrize(
    "use",
    [
        *(differentiated, mapped, not_training),
        *(
            pytest.param(u, marks=pytest.mark.slow)
            for u in (generated, looped_over, without_a_batch)
        ),
    ],
)
def test_other_uses_stay_tensorflows_and_the_next_step_sees_their_writes(use, steps):
    def run():
        model, train = trainer()
        train(X, LABELS)
        for _ in range(2):
            result = use(model, train)
            train(X, LABELS)
        return learnt(model, result=result)

    compare(run)
    assert len(steps) == 3


def test_a_function_that_calls_strategy_run_stays_tensorflows(steps):
    strategy = init()
    model, optimizer = mlp(), sgd()

    @tf.function
    def train(x):
        sizes = strategy.run(lambda: tf.reduce_sum(model(x)))
        descend(model, optimizer, x, LABELS)
        return strategy.reduce("sum", sizes, None)

    np.testing.assert_allclose(train(X), 46, 1e-5)
    assert not steps


@pytest.mark.slow
def test_it_can_be_exported_and_trains_on(steps, tmp_path):
    def run():
        module = tf.Module()
        module.model, module.optimizer = mlp(), keras.optimizers.Adam(epsilon=1e-3)
        specs = [tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int64)]
        module.train = tf.function(
            lambda x, y: descend(module.model, module.optimizer, x, y), specs
        )
        module.train(X, LABELS)
        module.kept = [v.value for v in (*module.model.variables, *module.optimizer.variables)]
        tf.saved_model.save(module, tmp_path / "trainer")
        module.model.export(tmp_path / "served", verbose=False)
        loaded, served = (tf.saved_model.load(tmp_path / name) for name in ("trainer", "served"))
        losses = [each.train(X, LABELS) for each in (module, module, loaded, loaded)]
        return learnt(module.model, losses=losses, served=served.serve(X))

    compare(run)
    assert len(steps) == 3


def test_threads_keep_the_copies_equal_and_a_monitor_sees_the_steps():
    init()
    model, train = trainer()
    with tfmulti.Monitor(verbose=0) as monitor:
        for _ in range(3):
            train(X, LABELS)
    assert monitor.report.batch_size == 23
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: train(X, LABELS), range(12)))
    assert_copies_equal(model.weights)


def test_a_function_that_is_dropped_frees_its_weights():
    init()
    model, train = trainer()
    train(X, LABELS)
    weight = weakref.ref(model.weights[0].value)
    del model, train
    gc.collect(), gc.collect()
    assert weight() is None


@pytest.mark.core
@pytest.mark.parametrize(
    "opens", [tfmulti.scope, pytest.param(tfmulti.init, marks=pytest.mark.thorough)]
)
def test_the_first_strategy_run_may_make_weights(opens, monkeypatch):
    monkeypatch.setenv("TFMULTI_REHEARSE", "true")  # which has the collectives

    def run(strategy):
        with strategy.scope():
            model, optimizer = keras.Sequential([keras.layers.Dense(1)]), sgd(momentum=0.5)
        own = []

        def on_replica(x):
            own.extend([] if own else [tf.Variable(tf.random.stateless_normal([1], [1, 2]))])
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((model(x) + own[0]) ** 2) / 12
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

        train = tf.function(lambda batch: strategy.run(on_replica, batch))
        for batch in strategy.experimental_distribute_dataset(batches(X[:22], size=12)):
            train(batch)
        return learnt(model, own=own[0].numpy())

    keras.utils.set_random_seed(3)
    expected = run(tf.distribute.get_strategy())
    opened = opens(devices="cpu", virtual_devices=2)
    if opens is tfmulti.scope:
        with opened as strategy:
            opened = strategy
    keras.utils.set_random_seed(3)
    assert_same(run(opened), expected)
