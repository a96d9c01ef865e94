"""Steps whose collectives run inside XLA give one device's values. See replay.py for how."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfmulti
from tests.training import meshes, replay, test_generation
from tests.training.cases import CASES
from tests.training.kit import (
    FIT,
    LABELS,
    TOKENS,
    X,
    assert_same,
    built,
    embedded,
    every_variable_checked,
    mlp,
    net,
    on,
    plain,
    result,
    sgd,
    trained,
)
from tests.training.test_conformance import CORE, DRAWING
from tfmulti.devices import shards
from tfmulti.devices.xla.team import OutsideError
from tfmulti.diagnosis.self_test import checks, networks
from tfmulti.partition.lowering import identical, inside_xla, scheduling
from tfmulti.partition.verification.fault import FaultError
from tfmulti.runtime.scope import open_group

pytest.importorskip("jax", reason="`make test-replay` installs it")
USUAL_SMALLEST = shards.SMALLEST
pytestmark = pytest.mark.parametrize("path", ["rehearsal"], indirect=True)


@pytest.fixture(autouse=True)
def runs(path):
    """Counts the steps that ran as one program. Small models are sharded, in several buckets."""
    with (
        mock.patch.object(shards, "SMALLEST", 6),
        mock.patch.object(scheduling, "BUCKET_BYTES", 512),
        replay.replayed() as teams,
    ):
        yield lambda: sum(team.runs for team in teams)


def normalized():
    hidden = layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(9, "tanh")
    return mlp(*hidden, layers.BatchNormalization())


@pytest.mark.slow
@pytest.mark.parametrize("shard", ["none", "optimizer", "weights"])
def test_batch_norm_clipping_and_dropout(shard, runs):
    options = {"data": (X[:18], LABELS[:18]), "fit": {"batch_size": 9}}
    options |= {"build": normalized, "metrics": ["accuracy"]}
    options["optimizer"] = lambda: sgd(momentum=0.9, global_clipnorm=0.5)
    with every_variable_checked(3):
        got = trained(on(3, xla=True, shard=shard), **options)
    assert runs() == 4
    assert_same(got, trained(on(1, xla=True), **options))


@pytest.mark.slow
def test_sparse_gradients_evaluate_and_predict(runs):
    def run(scope):
        model = built(scope, lambda: embedded(layers.BatchNormalization(), layers.Flatten()))
        model.train_on_batch(TOKENS[:6], LABELS[:6])
        loss = model.test_on_batch(TOKENS[:6], LABELS[:6])
        return result(model) | {"loss": loss, "predicted": model.predict_on_batch(TOKENS[:6])}

    assert_same(run(on(2, xla=True, shard="optimizer")), run(plain))
    assert runs()


@pytest.mark.slow
def test_a_language_model_with_layouts(runs):
    def run(scope):
        model = built(scope, lambda: meshes.language_model(0.2), loss=meshes.from_logits())
        return result(model, model.fit(*meshes.TEXT, batch_size=8, shuffle=False, verbose=0))

    assert_same(run(meshes.mesh((1, 2), xla=True)), run(on(1, xla=True)))
    assert runs() == 2


@pytest.mark.slow
@pytest.mark.parametrize("shard", ["weights", pytest.param("none", marks=pytest.mark.thorough)])
def test_generate(shard, runs, monkeypatch):
    prompts = {name: value[:4] for name, value in test_generation.PROMPTS.items()}
    monkeypatch.setattr(test_generation, "PROMPTS", prompts)
    got, want = (
        test_generation.generated(scope, test_generation.Writer, jit_compile=True)[1]
        for scope in (on(2, shard=shard), plain)
    )
    np.testing.assert_array_equal(got, want)
    assert runs() == 2


@pytest.mark.slow
def test_a_loop_with_a_collective(runs):
    def step(x):
        while ops.mean(ops.abs(x)) > 0.1:
            x = (x - ops.mean(x, axis=0)) / 2
        return x

    with on(2, xla=True)():
        np.testing.assert_allclose(tfmulti.step(step)(X[:6]), step(X[:6]), atol=1e-6)
    assert runs() == 1


@pytest.mark.parametrize("method", ["compile", "require_room"])
def test_a_program_that_cannot_start_leaves_the_step_to_the_stretches(method, runs):
    def run(scope):
        with scope():
            total = tf.Variable(0.0)

        def step(x):
            return total.assign_add(ops.max(x - ops.mean(x)) + ops.std(x))

        return {"total": (step if scope is plain else tfmulti.step(step))(X[:6]).numpy()}

    with mock.patch.object(replay.Replay, method, side_effect=OutsideError("no")) as refusal:
        assert_same(run(on(2, xla=True)), run(plain))
    assert (refusal.call_count, runs()) == (1, 0)


def spoiling(change):
    """The next program that runs changes the last device's results."""
    usual = replay._Program.run

    def run(program, by_rank):
        first, *others = usual(program, by_rank)  # the first rank is the last device
        return [[change(each) if each.dtype.kind == "f" else each for each in first], *others]

    return mock.patch.object(replay._Program, "run", run)


@pytest.mark.parametrize(
    ("shard", "change"),
    [
        ("weights", lambda x: x + np.float32(0.01)),
        pytest.param("none", lambda x: x * np.nan, marks=pytest.mark.thorough),
    ],
)
def test_a_first_step_that_leaves_the_copies_apart_is_undone(shard, change, runs, caplog):
    options = {"data": (X[:12], LABELS[:12]), "fit": {"batch_size": 6}, "metrics": ["accuracy"]}
    options["build"] = lambda: net(
        layers.Dense(4), layers.Dropout(0.3), layers.BatchNormalization()
    )
    options["optimizer"] = lambda: sgd(momentum=0.9)
    with spoiling(change), every_variable_checked(2):
        got = trained(on(2, xla=True, shard=shard), **options)
    assert runs() == 1
    assert_same(got, trained(on(1, xla=True), **options))
    assert "That step is undone" in caplog.text
    later = tfmulti.explain(built(on(2, xla=True), normalized), (X, LABELS), batch_size=6)
    assert "differed after a step" in later.why_outside_xla


def test_copies_may_differ_in_their_last_digit(runs):
    model = built(on(2, xla=True), lambda: net(layers.BatchNormalization()))
    with spoiling(lambda x: np.where(x == 0, x, np.nextafter(x, 9, dtype=x.dtype))):
        model.fit(X[:12], LABELS[:12], batch_size=6, verbose=0)
    assert runs() == 2


def test_a_step_that_could_not_be_undone_runs_in_stretches(runs):
    model = built(on(2, xla=True), lambda: net(layers.BatchNormalization()))
    with mock.patch("tfmulti.hardware.limits.spare_memory", return_value=100):
        model.train_on_batch(X[:6], LABELS[:6])
    assert runs() == 0
    assert "the host has no room" in checks._why_it_ran_outside(model)


@pytest.mark.parametrize(
    "name",
    [
        "CNN with collectives inside XLA",
        pytest.param("sharded weights with collectives inside XLA", marks=pytest.mark.thorough),
    ],
)
def test_the_self_test_compares_steps_that_ran_inside_xla(name, runs, monkeypatch):
    monkeypatch.setattr(shards, "SMALLEST", USUAL_SMALLEST)  # as `tfmulti test` has it
    asked = {"devices": "cpu", "virtual_devices": 2, "xla": True}
    group, subject = open_group(**asked), networks.INSIDE_XLA[name]
    ok, detail = checks._compared(group, asked, subject, inside_xla=True)
    steps = 4 if subject.shard else 3  # with shards, its prediction has collectives too
    assert (ok, "outside" in detail, runs()) == (True, False, steps), detail


@pytest.mark.parametrize(
    ("hidden", "size", "reason"),
    [
        (lambda: [layers.BatchNormalization()], 6, ""),
        (lambda: [layers.BatchNormalization()], 3, "does not divide evenly"),
        (lambda: [], 6, "would gain nothing"),
        (
            lambda: [
                layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x))),
                layers.BatchNormalization(),
            ],
            6,
            "would draw alike",
        ),
    ],
)
def test_explain_says_which_way_and_why(hidden, size, reason):
    model = built(on(2, xla=True), lambda: net(*hidden()))
    explanation = tfmulti.explain(model, (X, LABELS), batch_size=size)
    assert explanation.inside_xla == (not reason)
    assert reason in explanation.why_outside_xla
    assert (reason or "run inside XLA") in " ".join(str(explanation).split())


def test_the_verifier_refuses_programs_that_differ_between_the_devices():
    model = built(on(2, xla=True), lambda: net(layers.BatchNormalization()))
    with (
        mock.patch.object(identical, "differs", return_value=False),
        pytest.raises(FaultError, match="do not issue the same collectives"),
    ):
        tfmulti.explain(model, (X, LABELS), batch_size=6)


# On one device too, these take only batches of 11.
FOR_ELEVEN = {"fixed_batch_size", "size_from_the_trace", "stateful_rnn"}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "shard"),
    [
        (name, shard)
        for name in sorted(CASES.keys() - FOR_ELEVEN)
        for shard in (("none", "weights") if name in CORE else ("none",))
    ],
)
def test_every_program_matches_one_device(name, shard):
    """With batches of 12 and 11, and whether or not the step gains."""
    with mock.patch.dict(FIT, batch_size=12), mock.patch.object(inside_xla, "gains"):
        with every_variable_checked():
            got = CASES[name](on(2, xla=True, shard=shard))
        assert_same(got, CASES[name](on(1, xla=True) if name in DRAWING else plain))
