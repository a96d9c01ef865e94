"""What a step asks of the GPUs, counted and never timed."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfmulti
from tests.gpu_path.kit import crossed, each_step, on, peaks, repeated
from tests.graphs import executed
from tests.null_driver import record
from tests.training.kit import LABELS, TOKENS, X, built, embedded, mlp, net
from tfmulti.partition.lowering import scheduling

IMAGES = np.zeros((23, 8, 8, 3), "float32")


class Hits(keras.metrics.Metric):
    """Counts in integers."""

    def __init__(self):
        super().__init__(name="hits")
        self.hits = self.add_variable((), "zeros", dtype="int64")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.hits.assign_add(tf.math.count_nonzero(y_pred > 0.5))

    def result(self):
        return self.hits


def cnn():
    hidden = layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Flatten()
    return net(*hidden, shape=IMAGES.shape[1:], dtype=None)


def pooled():
    return embedded(layers.GlobalAveragePooling1D())


@pytest.mark.parametrize("xla", [True, False])
@pytest.mark.parametrize(
    ("build", "x", "count"), [(mlp, X, 1), (pooled, TOKENS.astype("int32"), 1), (cnn, IMAGES, 3)]
)
def test_a_steady_step_reads_nothing_back_and_metrics_take_no_collective(build, x, count, xla):
    scope, metrics = on(2, xla=xla), ["accuracy", Hits()]
    calls = each_step(
        built(scope, build, keras.optimizers.Adam, metrics=metrics), repeated(x, LABELS)
    )
    assert calls["to_host"] == calls["waits"] == [0, 0]
    assert calls["collectives"] == [count, count]


def test_changing_shapes_are_worked_out_on_the_host():
    model = built(on(2, xla=False), lambda: net(layers.Dense(2), shape=(None, 4)))

    def reads(sizes):
        data = ((np.ones((n, n + 1, 4), "float32"), np.ones((n, n + 1))) for n in sizes)
        with record.counting(2) as calls:
            model.fit(data, shuffle=False, verbose=0)
        return calls["to_host"].tolist()

    reads(range(2, 6))
    assert reads(range(2, 12)) == reads(range(2, 6))


@crossed(("dtype", "gpus"), ["fp16", "bf16"], [3, 2])
def test_half_precision_sums_in_float32(dtype, gpus, collectives):
    model = built(on(gpus, dtype=dtype), cnn)
    assert all(each_step(model, repeated(IMAGES, LABELS), gpus)["dnn"])
    assert {call.dtype for call in collectives()} == {"float32"}


@crossed(("cell", "gpus"), [layers.LSTM, layers.GRU], [2, 3])
def test_rnns_use_cudnn_on_each_gpu(cell, gpus):
    model = built(on(gpus), lambda: embedded(layers.Bidirectional(cell(4))), keras.optimizers.Adam)
    calls = each_step(model, repeated(TOKENS.astype("int32"), LABELS), gpus)
    assert calls["dnn"] == [6] * gpus  # forward, and backward for data and weights, each way
    assert calls["to_host"] == [0] * gpus
    assert calls["collectives"] == [1] * gpus
    assert tfmulti.explain(model, (TOKENS, LABELS)).split_share == 1


@pytest.mark.parametrize("xla", [True, False])
def test_a_loop_over_time_steps_is_counted_on_the_host(xla):
    model = built(on(2, xla=xla), lambda: net(layers.SimpleRNN(3), shape=(9, 2)))
    assert each_step(model, repeated(np.zeros((23, 9, 2), "float32"), LABELS))["to_host"] == [0, 0]


@pytest.mark.parametrize("xla", [True, False])
def test_buckets_go_between_the_batch_norms_of_the_backward_pass(xla, collectives, monkeypatch):
    monkeypatch.setattr(scheduling, "BUCKET_BYTES", 4 * 64 * 64)

    def build():
        return net(*(x for _ in range(4) for x in (layers.Dense(64), layers.BatchNormalization())))

    built(on(2, xla=xla), build).train_on_batch(X, LABELS)
    order = "".join("B" if call.elements >= 64 * 64 else "n" for call in collectives())
    assert order.startswith("nnnn" + "nB" * 3)


def test_a_bucket_does_not_hold_up_the_rest_of_a_compiled_backward_pass(collectives, monkeypatch):
    monkeypatch.setattr(scheduling, "BUCKET_BYTES", 4 * 64 * 64)
    model = built(on(2), lambda: net(*(layers.Dense(64, "tanh") for _ in range(4))))
    model.train_on_batch(X, LABELS)
    first, *_, last = collectives()
    assert first.launches < last.launches
    step = model.train_function.program.partitioned[0].definitions[-1]
    calls = [node for node in step.node_def if "f" in node.attr and "GPU:1" in node.device]
    waits = [any("Collective" in name for name in call.input) for call in calls]
    assert waits == [False, False, False, False, True]  # only the update


def test_a_gpu_takes_little_more_memory_than_one_alone():
    def peak(scope, gpus):
        def build():
            blocks = (
                (layers.Conv2D(16, 1), layers.BatchNormalization(), layers.ReLU()) for _ in "abcd"
            )
            hidden = [layer for block in blocks for layer in block]
            return net(*hidden, layers.GlobalAveragePooling2D(), shape=(64, 64, 16))

        model, size = built(scope, build), 32 * gpus
        batch = np.zeros((size, 64, 64, 16), "float32"), np.zeros(size)
        model.train_on_batch(*batch)
        return peaks(lambda: model.train_on_batch(*batch), gpus).max()

    assert peak(on(2), 2) <= 1.3 * peak(on(1), 1)


def test_tensors_on_a_gpu_go_straight_to_the_others():
    with on(2)():
        step = tfmulti.step(lambda x: ops.mean(x))
    with tf.device("GPU:1"):
        x = tf.random.normal((6, 100))
    step(x)
    with record.counting(2) as calls:
        step(x)
    assert not calls["to_host"].any()
    assert not calls["to_gpu"].any()
    assert calls["on_gpu"].any()


def test_a_cpu_scope_compiles_nothing_and_computes_on_the_cpu():
    for devices in (1, 2):
        model = built(lambda n=devices: tfmulti.scope("cpu", virtual_devices=n))
        with record.counting(3) as calls:
            model.fit(X, LABELS, verbose=0)
        assert not model.jit_compile
        assert not calls["blas"].any()
    assert built(on(2)).jit_compile


def test_the_record_shows_ranks_that_differ(tmp_path):
    (tmp_path / "a.0.2.rank").write_text("all-reduce 8 float32 1\nall-reduce 4 float32 2\n")
    (tmp_path / "a.1.2.rank").write_text("all-reduce 4 float32 1\nall-reduce 8 float32 2\n")
    with pytest.raises(AssertionError, match="rank 1 called"):
        record.take_collectives(tmp_path)


def test_every_op_that_is_meant_for_a_gpu_runs_there():
    def build():
        return embedded(layers.BatchNormalization(), mask_zero=True)

    model = built(on(2, xla=False), build)
    graphs = executed(lambda: model.train_on_batch(TOKENS, TOKENS % 3))
    parts = (part for graph in graphs for part in graph.partition_graphs)
    placed = {node.name: node.device for part in parts for node in part.node}
    step = model.train_function.program.partitioned[0].definitions[-1]
    meant = [node for node in step.node_def if "GPU" in node.device and node.name in placed]
    assert len(meant) > 100
    assert [node.name for node in meant if not placed[node.name].endswith(node.device)] == []


def test_a_users_compiled_function_may_draw_from_a_seed_of_the_scope():
    with on(2)():
        seeds = keras.random.SeedGenerator(1)
    draw = tf.function(lambda: keras.random.normal((3,), seed=seeds), jit_compile=True)
    assert draw().device.endswith("GPU:0")
