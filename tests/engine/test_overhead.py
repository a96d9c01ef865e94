"""Work that a step leaves out, counted and never timed."""

import collections
import functools
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.utils import python_utils
from tensorflow.python.distribute import cross_device_utils
from tensorflow.python.ops.op_selector import get_backward_walk_ops

import tfmulti
from tests.engine.kit import FIT, LABELS, TARGETS, X, assert_same, built, net, on, plain, result
from tests.engine.programs import contrastive
from tfmulti.engine import collectives

rehearsed = pytest.mark.parametrize("path", ["rehearsal"], indirect=True)


@pytest.fixture
def keys(monkeypatch):
    """The keys that collectives have been given."""
    drawn, usual = [], cross_device_utils.CollectiveKeys.get_instance_key
    monkeypatch.setattr(
        cross_device_utils.CollectiveKeys,
        "get_instance_key",
        lambda *args: drawn.append(usual(*args)) or drawn[-1],
    )
    return drawn


@pytest.mark.core
@rehearsed
def test_later_steps_draw_no_keys_for_their_collectives(path, keys):
    model = built(on(2))
    model.fit(X, LABELS, **FIT)
    assert keys
    keys.clear()
    model.fit(X, LABELS, **FIT)
    assert keys == []


@rehearsed
def test_a_sum_whose_shape_follows_the_batch_gets_new_keys(path):
    def run(scope):
        model = built(scope, loss=contrastive)
        return {n: model.train_on_batch(X[:n], TARGETS[:n]) for n in (4, 5, 9, 6)} | result(model)

    assert_same(run(on(2)), run(plain))


@rehearsed
def test_the_first_bucket_does_not_wait_for_the_end_of_the_backward_pass(path, monkeypatch):
    monkeypatch.setattr(collectives, "BUCKET_BYTES", 64)
    model = built(on(2), lambda: net(keras.layers.Dense(6, name="first")))
    model.train_on_batch(X, LABELS)
    graph = model.train_function.program.functions[0].graph
    sums = [op for op in graph.get_operations() if op.type == "CollectiveReduceV2"]

    def waits(op):
        behind = get_backward_walk_ops([op], control_inputs=True)
        return any(re.match(r"gradient_tape/.*first", each.name) for each in behind)

    assert not waits(sums[0])
    assert any(map(waits, sums))


def test_logs_reach_the_host_only_for_a_callback_that_reads_them(monkeypatch):
    model, seen, read = built(on(2)), [], []
    usual = python_utils.pythonify_logs
    monkeypatch.setattr(python_utils, "pythonify_logs", lambda x: read.append(x) or usual(x))

    def reads(call, **options):
        read.clear()
        call(X, **{"batch_size": 2, "verbose": 0, **options})
        return sum(map(bool, read))

    class Old(keras.callbacks.Callback):
        def on_batch_end(self, batch, logs=None):
            seen.append(logs["loss"])

    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: seen.append(logs["loss"]),
        on_test_batch_end=lambda _, logs: seen.append(logs["loss"]),
        on_predict_batch_end=lambda _, logs: seen.append(logs["outputs"]),
    )
    fit, evaluate = (functools.partial(call, y=LABELS) for call in (model.fit, model.evaluate))
    for call in (fit, evaluate, model.predict):
        reads(call)  # tracing also reads logs in older Keras
        assert reads(call, callbacks=[note]) - reads(call) == 12
    assert reads(fit, callbacks=[Old()]) - reads(fit) == 12
    assert reads(fit, verbose=1) - reads(fit, verbose=2) == 12
    assert len(seen) == 4 * 12


def test_a_second_fit_with_class_weights_and_a_map_is_not_traced_again():
    data = tf.data.Dataset.from_tensor_slices((X[:22], LABELS[:22])).batch(11, drop_remainder=True)
    data = tfmulti.map_on_device(data, lambda x, y: (x * 2, y))
    model, counts = built(on(2)), []
    for weight in (3.0, 3.0, 4.0):
        model.fit(data, class_weight={0: weight, 1: 1, 2: 1}, shuffle=False, verbose=0)
        counts.append(len(model.train_function.program.functions))
    assert counts == [1, 1, 2]


@pytest.mark.core
def test_dense_batches_keep_their_names_when_read_flat():
    Pair = collections.namedtuple("Pair", "second first")
    named = collections.OrderedDict(z=X[:, 0], a=X[:, 1], m=Pair(X[:, 2], X[:, 3]))
    with on(2)():
        echo = tfmulti.step(lambda batch: batch)
    [got] = echo.over(tf.data.Dataset.from_tensors(named))
    tf.nest.map_structure(np.testing.assert_array_equal, got, named)
