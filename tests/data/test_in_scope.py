"""On-device maps and shuffling under a scope."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfmulti
from tests.data.kit import distinct, images
from tests.model_parallel.kit import placed_graph
from tests.training.kit import SPARSE, assert_same, built, net, on, plain, result


def rescale(x, y):
    return tf.cast(x, tf.float32) / 255, (y + 1) % 3


def classifier():
    return net(layers.Flatten(), shape=(8, 8, 3))


def rows(same=False):
    return tf.data.Dataset.from_tensor_slices(images(same=same))


def outcome(scope, data, **options):
    model = built(scope, classifier, **options)
    history = model.fit(data, epochs=2, class_weight={0: 1, 1: 3, 2: 0.5}, shuffle=False, verbose=0)
    evaluated = model.evaluate(data, verbose=0)
    return {**result(model, history), "test": evaluated, "outputs": model.predict(data, verbose=0)}


@pytest.fixture(scope="module")
def expected():
    return outcome(plain, rows().map(rescale).batch(11))  # the last batch has one row


@pytest.mark.core
@pytest.mark.parametrize("devices", [1, 2, 3])
def test_fit_evaluate_and_predict_equal_a_plain_map(devices, path, expected):
    if devices == 2:
        data = tfmulti.offload(rows().map(rescale).batch(11))
    else:
        data = tfmulti.map_on_device(tfmulti.dataset(images(), batch_size=11), rescale)
    assert_same(outcome(on(devices), data.prefetch(1)), expected)


@pytest.mark.parametrize(("scope", "options"), [(plain, {}), (on(2), {"run_eagerly": True})])
def test_so_they_do_with_no_scope_and_eagerly(scope, options, expected):
    data = tfmulti.map_on_device(rows().batch(11), rescale, per_example=True)
    assert_same(outcome(scope, data, **options), expected)


@pytest.mark.parametrize("devices", [1, 3])
def test_a_step_gets_preprocessed_batches(devices):
    data = tfmulti.map_on_device(rows().batch(7), rescale)
    with on(devices)():
        step = tfmulti.step(lambda x, y: x)
        np.testing.assert_allclose(np.concatenate(list(step.over(data))), images()[0] / 255, 1e-6)
        np.testing.assert_allclose(step(*next(iter(data))), images()[0][:7] / 255, 1e-6)


@pytest.mark.parametrize(("how", "inside"), [("batch", True), ("offload", False)])
def test_draws_differ_between_rows_replicas_steps_and_calls_and_repeat_for_a_seed(how, inside):
    def draws():
        keras.utils.set_random_seed(1)
        with on(3)() if inside else plain():
            turn = layers.RandomRotation(0.5)

            def augment(x, y):
                return turn(x), tf.random.uniform(tf.shape(y))

            if how == "offload":
                data = tfmulti.offload(rows(same=True).map(augment).batch(5))
            else:
                data = tfmulti.map_on_device(rows(same=True).batch(5), augment)
        with on(3)():
            step = tfmulti.step(lambda x, y: (x, y))
        results = [pair for _ in range(2) for pair in step.over(data)]
        return [np.concatenate(column) for column in zip(*results, strict=True)]

    first = draws()
    assert [distinct(column) for column in first] == [24, 24]
    if how == "offload":
        np.testing.assert_equal(draws(), first)


def test_the_map_runs_on_the_replicas_which_receive_uint8(monkeypatch):
    monkeypatch.setenv("TFMULTI_REHEARSE", "true")
    turn = layers.RandomRotation(0.1)
    data = rows().map(lambda x, y: (turn(x), y)).batch(6)
    model = built(on(2), classifier, loss=SPARSE)
    _, parts = placed_graph(lambda: model.fit(data, shuffle=False, verbose=0))

    def ops(device, kind):
        return [node for node in parts[device].node if node.op.startswith(kind)]

    for device in "CPU:1", "CPU:2":
        assert len(ops(device, "ImageProjectiveTransform")) == 1
        assert tf.uint8 in [tf.as_dtype(node.attr["T"].type) for node in ops(device, "_Arg")]


@pytest.mark.core
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("source", ["arrays", "dataset"])
def test_fit_sees_each_row_once_in_a_new_order_that_repeats_for_a_seed(devices, source):
    x = np.arange(11, dtype="f")[:, None]

    class Recorder(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            orders.append([])

        def on_train_batch_end(self, batch, logs=None):
            # Each row is a power of two, so a batch's total names its rows.
            total = round(float(logs["total"]))
            orders[-1].append(total - sum(orders[-1]))

    class Total(keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true)

    orders = []
    for _ in range(2):
        model = built(on(devices), lambda: net(shape=(1,)), loss="mse", metrics=[Total("total")])
        if source == "arrays":
            data = {"x": x, "y": 2**x, "batch_size": 4}
        else:
            data = {"x": tfmulti.dataset((x, 2**x), batch_size=4, shuffle=True), "shuffle": False}
        model.fit(**data, epochs=3, callbacks=[Recorder()], verbose=0)
    assert all([total.bit_count() for total in order] == [4, 4, 3] for order in orders)
    assert all(sum(order) == 2**11 - 1 for order in orders)
    assert distinct(orders[:3]) == 3 and orders[:3] == orders[3:]
