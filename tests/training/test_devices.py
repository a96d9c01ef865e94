"""What a comparison with one device cannot show: seeds, copies, slices and placement."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfmulti
from tests.graphs import executed
from tests.training.kit import (
    FIT,
    LABELS,
    TARGETS,
    TOKENS,
    X,
    assert_copies_equal,
    assert_same,
    built,
    embedded,
    mlp,
    on,
    plain,
    trained,
)
from tests.training.programs import contrastive

DRAWS = {
    "dropout": lambda: layers.Dropout(0.5),
    "seeded_dropout": lambda: layers.Dropout(0.5, seed=1),
    "tf_random": lambda: layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x))),
    "tf_random_seeded": lambda: layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x), seed=1)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_replicas_draw_apart_and_a_seeded_run_repeats(name, path):
    def run():
        keras.utils.set_random_seed(5)
        with on(3)():
            inputs = keras.Input((64,))
            model = keras.Model(inputs, DRAWS[name]()(inputs, training=True))
        return model.predict(np.ones((12, 64)), batch_size=6, verbose=0)

    first = run()
    assert len(np.unique(first, axis=0)) == 12
    np.testing.assert_array_equal(run(), first)


def test_no_kernel_gets_an_empty_slice(path):
    model = built(on(3))
    model.fit(X, LABELS, **FIT)
    signatures = [
        s
        for traces in model.train_function.program._traces.values()
        for t in traces
        for s in t.partitioned
    ]
    assert [signature.batches for signature in signatures] == [((11, (4, 4, 3)),), ()]


@pytest.mark.core
@pytest.mark.parametrize("synchronized", [True, False])
def test_the_saved_model_is_the_live_one(synchronized, path, tmp_path):
    model = built(on(3, sync_batch_norm=synchronized), lambda: mlp(layers.BatchNormalization()))
    model.fit(X, LABELS, **FIT)
    assert_copies_equal([*model.weights, *model.optimizer.variables])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[1].synchronized is False
    assert not np.allclose(loaded.layers[1].moving_mean.numpy(), 0)
    np.testing.assert_allclose(model.predict(X, verbose=0), loaded(X), 1e-5, equal_nan=False)


def partitions(model, x, y):
    """The nodes that the devices run for one training step."""
    graphs = executed(lambda: model.train_on_batch(x, y))
    steps = [[node for part in graph.partition_graphs for node in part.node] for graph in graphs]
    return [nodes for nodes in steps if any("Collective" in node.op for node in nodes)][-1]


def between_replicas(nodes):
    """The tensors that one replica sends straight to another."""
    return [
        node.name
        for node in nodes
        if node.op == "_Send"
        and b"CPU:0" not in node.attr["send_device"].s + node.attr["recv_device"].s
        and "ControlEdges" not in node.name
    ]


@pytest.mark.parametrize("path", ["rehearsal"], indirect=True)
class TestWhatGpusWouldRun:
    def test_replicas_meet_only_in_collectives_and_the_host_computes_nothing(self, path):
        nodes = partitions(built(on(2), metrics=["accuracy"]), X, LABELS)
        assert between_replicas(nodes) == []
        assert {node.device[-5:] for node in nodes if "MatMul" in node.op} == {"CPU:1", "CPU:2"}
        # On each device one, which carries the gradients and the metrics.
        assert sum(node.op == "CollectiveReduceV2" for node in nodes) == 2

    def test_batch_norm_reduces_once_forward_and_once_backward(self, path):
        model = built(on(2), lambda: mlp(layers.BatchNormalization(), layers.BatchNormalization()))
        nodes = partitions(model, X, LABELS)
        assert sum(node.op == "CollectiveReduceV2" for node in nodes) == 2 * (1 + 2 * 2)

    @pytest.mark.parametrize(
        ("loss", "gathers"),
        [("mse", False), (lambda y, p: ops.sum(abs(y - p), axis=1), False), (contrastive, True)],
    )
    def test_outputs_cross_devices_only_for_losses_that_need_them(self, path, loss, gathers):
        model = built(on(2), loss=loss, metrics=["mae", lambda y, p: p[:, 0]])
        assert bool(between_replicas(partitions(model, X, TARGETS))) == gathers

    def test_no_collective_is_inside_a_branch(self, path):
        def optimizer():
            inner = keras.optimizers.Adam(gradient_accumulation_steps=2)
            return keras.optimizers.LossScaleOptimizer(inner)

        model = built(on(2), lambda: embedded(mask_zero=True), optimizer)
        model.train_on_batch(TOKENS, TOKENS % 3)
        *bodies, step = model.train_function.program.partitioned[0].definitions
        assert any("Collective" in node.op for node in step.node_def)
        inner = [node.op for body in bodies for node in body.node_def]
        assert inner and not any("Collective" in op for op in inner)

    @pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
    def test_integers_add_up_exactly_among_the_floats(self, path, dtype):
        limits = np.iinfo(dtype)
        x = np.random.default_rng(0).integers(limits.min, limits.max, (4, 50), dtype, True)
        x[:, :2] = limits.min, limits.max
        with on(3)():
            step = tfmulti.step(lambda x: (tf.reduce_sum(x, 0), ops.mean(ops.cast(x, "float32"))))
        np.testing.assert_array_equal(step(x)[0], x.sum(0, dtype))
        assert tfmulti.explain(step, (x,)).collectives == 1

    @pytest.mark.parametrize(("start", "limit"), [(0, 3), (5, 2), (-(2**31), 2**31 - 1)])
    def test_a_loop_that_is_counted_on_the_host_ends_where_it_should(self, path, start, limit):
        def passes(x, start, limit):
            more = lambda i, x: (i + 1, x + 1)  # noqa: E731
            return tf.while_loop(lambda i, x: i < limit, more, (start, x), maximum_iterations=4)[1]

        with on(2)():
            got = tfmulti.step(passes)(np.zeros((2, 1)), tf.constant(start), tf.constant(limit))
        np.testing.assert_array_equal(got, np.full((2, 1), np.clip(limit - start, 0, 4)))

    def test_xla_compiles_each_replica_and_leaves_collectives_out(self, path):
        def build():
            return mlp(layers.BatchNormalization())

        nodes = partitions(built(on(2, xla=True), build), X, LABELS)
        assert {node.device[-5:] for node in nodes if "_XlaMustCompile" in node.attr} == {
            "CPU:1",
            "CPU:2",
        }
        assert sum(node.op == "CollectiveReduceV2" for node in nodes) == 2 * 3
        assert_same(trained(on(2, xla=True), build=build), trained(plain, build=build))


@pytest.mark.parametrize("all_reduce", ["nccl", "ring", "one_device"])
def test_every_reduction_counts_the_last_of_three_replicas(all_reduce):
    with on(3, all_reduce=all_reduce)():
        weight = tf.Variable(0.0)

    @tfmulti.step
    def slope(x):
        with tf.GradientTape() as tape:
            total = weight * x
        return tape.gradient(total, weight)

    assert slope(np.float32([1, 10, 100])) == 111


def test_a_strategy_run_loop_still_sums_gradients(path):
    with on(2)() as strategy:
        model = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="zeros")])
        optimizer, seen = keras.optimizers.SGD(1.0), keras.metrics.Sum()

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(model(x)[:, 0], global_batch_size=4)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        seen.update_state(x)

    data = tf.data.Dataset.from_tensors([[1.0], [2.0], [3.0], [6.0]])
    for batch in strategy.experimental_distribute_dataset(data):
        tf.function(lambda x: strategy.run(step, (x,)))(batch)
    assert model.get_weights()[0] == -3
    assert seen.result() == 12
