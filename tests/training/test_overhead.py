"""Work that a step leaves out, counted and never timed."""

import functools
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmulti
from tests.training.kit import LABELS, TARGETS, X, assert_same, built, net, on, plain, result
from tests.training.programs import Custom, contrastive, mean_error
from tfmulti.devices import mirroring
from tfmulti.partition.lowering import scheduling

rehearsed = pytest.mark.parametrize("path", ["rehearsal"], indirect=True)


@rehearsed
def test_a_sum_whose_shape_follows_the_batch_gets_a_key_for_each_shape(path):
    def run(scope):
        model = built(scope, loss=contrastive)
        return {n: model.train_on_batch(X[:n], TARGETS[:n]) for n in (4, 5, 9, 6)} | result(model)

    assert_same(run(on(2)), run(plain))


@rehearsed
def test_the_first_bucket_does_not_wait_for_the_end_of_the_backward_pass(path, monkeypatch):
    monkeypatch.setattr(scheduling, "BUCKET_BYTES", 64)
    model = built(on(2), lambda: net(keras.layers.Dense(6, name="first")))
    model.train_on_batch(X, LABELS)
    nodes = {
        n.name: n for n in model.train_function.program.partitioned[0].definitions[-1].node_def
    }
    sums = [name for name, node in nodes.items() if node.op == "CollectiveReduceV2"]

    @functools.cache
    def waits(name):
        inputs = (each.lstrip("^").partition(":")[0] for each in nodes[name].input)
        is_late = re.search(r"gradient_tape/.*first", name)
        return bool(is_late) or any(waits(each) for each in inputs if each in nodes)

    assert not waits(sums[0])
    assert any(map(waits, sums))


@rehearsed
@pytest.mark.parametrize("packs", [1, 2])
def test_num_packs_sets_the_number_of_buckets(path, packs, monkeypatch):
    monkeypatch.setenv("TFMULTI_NUM_PACKS", str(packs))
    model = built(on(2), lambda: net(*(keras.layers.Dense(4) for _ in range(5))))
    assert tfmulti.explain(model, (X, LABELS)).collectives == packs


@pytest.mark.core
@pytest.mark.parametrize("devices", [2, 4])
def test_the_python_of_a_step_runs_once_whatever_the_devices(devices):
    runs = []
    model = built(
        on(devices), lambda: Custom(lambda *b: runs.append(1) or mean_error(*b)), loss=None
    )
    for _ in range(3):
        model.train_on_batch(X, TARGETS)
    assert len(runs) == 1


def test_batches_of_changing_length_take_three_traces_at_most():
    def pieces():
        sizes = np.random.default_rng(0).integers([3, 1], [9, 200], (1500, 2))
        return (np.ones(size, "int32") for size in [(8, 30), (7, 30), *sizes])

    with on(3)():
        table, optimizer, runs = keras.layers.Embedding(2, 4), keras.optimizers.SGD(1e-3), []

        @tfmulti.step
        def train(tokens):
            runs.append(tokens.shape)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(table(tokens)))
            optimizer.apply(tape.gradient(loss, table.weights), table.weights)

    for tokens in pieces():
        train(tokens)
    assert runs == [(8, 30), (None, 30), (None, None)]
    assert len(train.runner(train.group(), keywords=True).partitioned) == 3
    assert int(optimizer.iterations) == 1502


@pytest.mark.parametrize("devices", [1, 2])
def test_calls_for_one_batch_look_at_the_variables_only_after_a_change(devices, monkeypatch):
    model, looks, usual = built(on(devices)), [], mirroring.move_model
    monkeypatch.setattr(mirroring, "move_model", lambda *a, **k: looks.append(1) or usual(*a, **k))
    first = [model.predict_on_batch(X) for _ in range(3)][-1]
    assert len(looks) == 1
    built(on(3), lambda: net(*model.layers)).predict_on_batch(X)  # which takes the weights along
    looks.clear()
    np.testing.assert_allclose(model.predict_on_batch(X), first, 1e-5)
    assert len(looks) == 1
