"""Compiled steps hand little from one stretch to the next."""

import keras
import pytest
import tensorflow as tf
from keras import layers, ops

import tfmulti
from tests.training.kit import (
    LABELS,
    TARGETS,
    TOKENS,
    X,
    assert_same,
    built,
    embedded,
    mlp,
    net,
    on,
    plain,
    result,
)

pytestmark = pytest.mark.parametrize("path", ["rehearsal"], indirect=True)


def stretches(model):
    """The functions that the first device compiles, in the order of their calls."""
    *functions, step = model.train_function.program.partitioned[0].definitions
    by_name = {function.signature.name: function for function in functions}
    calls = (n for n in step.node_def if "f" in n.attr and n.name.startswith("replica_0"))
    return [by_name[call.attr["f"].func.name] for call in calls], step


def test_a_plain_step_is_gradients_a_collective_the_update_and_the_metrics(path):
    model = built(on(2, xla=True), metrics=["accuracy"])
    model.train_on_batch(X, LABELS)
    (backward, _, _), step = stretches(model)
    others = {node.op for node in step.node_def if "f" not in node.attr}
    assert others <= {"CollectiveReduceV2", "Const", "Identity", "Slice"}
    assert len(backward.signature.output_arg) == 1


def test_equal_blocks_share_their_functions_and_no_weight_is_copied(path):
    def build():
        blocks = ((layers.Dense(4), layers.BatchNormalization(), layers.ReLU()) for _ in range(8))
        return net(*(layer for block in blocks for layer in block))

    model = built(on(2, xla=True), build)
    model.train_on_batch(X, LABELS)
    functions, _ = stretches(model)
    assert len(functions) == 19
    assert len({function.signature.name for function in functions}) < 11
    assert not [name for f in functions for name in f.ret.values() if "ReadVariableOp" in name]


def test_a_weight_that_is_written_between_two_stretches_is_not_read_again(path):
    def run(scope):
        with scope():
            weight = tf.Variable([1.0, 2.0, 3.0])

        def step(x):
            before = weight * 2
            weight.assign(weight + ops.mean(x * before, axis=0))
            return ops.mean(ops.max(x * weight) * x * before)

        run = tfmulti.step(step) if scope is not plain else step
        return {"results": [run(TARGETS) for _ in range(2)], "weight": weight.numpy()}

    assert_same(run(on(2, xla=True)), run(plain))


def test_mixed_precision_matches_the_step_that_is_not_compiled(path):
    def losses(xla):
        scope = on(2, xla=xla, dtype="fp16")
        model = built(scope, lambda: mlp(layers.BatchNormalization()), keras.optimizers.Adam)
        return {"losses": [model.train_on_batch(X, LABELS) for _ in range(3)]}

    assert_same(losses(True), losses(False), 1e-2)


@pytest.mark.parametrize(
    ("hidden", "is_compiled"),
    [
        (lambda: [layers.SimpleRNN(3)], True),
        pytest.param(
            lambda: [layers.Bidirectional(layers.GRU(2, return_sequences=True)), layers.LSTM(2)],
            True,
            marks=pytest.mark.thorough,
        ),
        pytest.param(  # a collective lies between the forward and the backward loop
            lambda: [layers.SimpleRNN(3), layers.BatchNormalization()],
            False,
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_an_rnns_loops_are_compiled_if_their_lists_stay_in_one_stretch(hidden, is_compiled, path):
    def run(scope):
        model = built(scope, lambda: embedded(*hidden(), mask_zero=True))
        losses = [model.train_on_batch(TOKENS[:5], LABELS[:5]) for _ in range(2)]
        return model, result(model) | {"losses": losses}

    model, got = run(on(2, xla=True))
    assert_same(got, run(plain)[1])
    assert any(node.op == "While" for node in stretches(model)[1].node_def) != is_compiled
