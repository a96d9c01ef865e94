import csv
import dataclasses
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tfmulti
from tests.diagnosis.kit import arrays, fit, net, repeated, scope, watched
from tests.null_driver import GIB, Gpu
from tfmulti.devices import group as groups
from tfmulti.diagnosis.monitor import fit_timer, gpu_usage, reports
from tfmulti.diagnosis.monitor.verdict import Report
from tfmulti.input.batches import examples_in
from tfmulti.partition.lowering import scheduling
from tfmulti.training import traffic


def shares(report):
    return report.input_wait, report.compute, report.communication, report.overhead


@pytest.mark.core
@pytest.mark.parametrize(("devices", "grouped"), [(0, 1), (1, 1), (1, 3), (3, 1)])
def test_slow_input_is_the_verdict(devices, grouped, clock, caplog):
    with scope(devices):
        model = net(8, steps_per_execution=grouped)
    clock.plant(model, step=0.02, wait=0.08)
    report = watched(model, repeated(7, 12))
    assert (report.bottleneck, report.input_wait) == ("input", pytest.approx(0.8, abs=0.02))
    assert report.examples_per_second == pytest.approx(70)
    assert (report.batch_size, report.devices) == (7, devices or 1)
    assert "Bottleneck: input" in caplog.text
    assert "prefetch" in report.advice


@pytest.mark.parametrize(
    ("devices", "planted", "verdict", "said"),
    [
        (1, {"compute": 0.09}, "compute", "use a GPU"),
        (2, {"compute": 0.09}, "compute", "share one processor"),
        (2, {"compute": 0.02, "communication": 0.06}, "communication", "fewer devices"),
        (1, {"compute": 0.01}, "overhead", "Raise the batch size from 4"),
        (1, {"compute": 0.042}, "overhead", "Computing takes 42%"),
    ],
)
def test_the_parts_of_a_step(devices, planted, verdict, said, clock):
    with scope(devices):
        model = net(8)
    clock.plant(model, step=0.1, **planted)
    report = watched(model, repeated(4, 6))
    assert (report.bottleneck, report.compute) == (verdict, pytest.approx(10 * planted["compute"]))
    assert said in str(report)
    assert sum(shares(report)) == pytest.approx(1)


def test_communication_is_what_the_traffics_size_adds(path, monkeypatch):
    monkeypatch.setattr(traffic, "fastest", lambda call: call().numpy().nbytes)
    monkeypatch.setattr(traffic, "_MOST", 80_000)
    with scope(2):
        group = groups.current()
    assert traffic.seconds(group, 60_000) == 60_000 - 4
    assert traffic.seconds(group, 160_000) == 2 * (80_000 - 4)


def in_steps_of_a_second(clock, model, data):
    with mock.patch.object(fit_timer, "examples_in", lambda b: clock.sleep(1) or examples_in(b)):
        return watched(model, data)


@pytest.mark.parametrize(
    ("shard", "times", "said"), [("none", 1, "fewer devices"), ("weights", 1.5, "Sharded weights")]
)
def test_the_traffic_is_that_of_the_partitioned_step(shard, times, said, clock, monkeypatch):
    """Sharded weights are gathered twice and their gradients scattered, each half an all-reduce."""
    sizes = []
    monkeypatch.setattr(traffic, "seconds", lambda _, size: sizes.append(size) or 0.9)
    monkeypatch.setattr(scheduling, "BUCKET_BYTES", 1 << 16)
    with tfmulti.scope(devices="cpu", virtual_devices=2, shard=shard):
        model = net(*[256] * 5)
    report = in_steps_of_a_second(clock, model, repeated(4, 3, 256))
    assert sizes == [pytest.approx(times * 4 * model.count_params(), rel=0.15)]
    assert report.bottleneck == "communication" and said in report.advice


def recurrent(units):
    return net(
        128, extra=[keras.layers.Reshape((32, 4)), keras.layers.GRU(units)], optimizer="adam"
    )


def convolutional():
    layers = [keras.layers.Reshape((32, 32, 1)), *(keras.layers.Conv2D(32, 3) for _ in range(3))]
    pooled = [keras.layers.GlobalMaxPool2D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((1024,)), *layers, *pooled])
    model.compile("adam", "mse")
    return model


@pytest.mark.parametrize(
    ("build", "rows", "devices", "verdict"),
    [
        (lambda: net(8), 32, 0, "overhead"),
        (lambda: net(*[8] * 9, optimizer="adam"), 32, 2, "overhead"),
        pytest.param(convolutional, 16, 0, "compute", marks=pytest.mark.core),
        (convolutional, 16, 2, "compute"),
        (lambda: recurrent(256), 64, 1, "compute"),
        (lambda: recurrent(4), 8, 1, "overhead"),
        (lambda: net(1024, optimizer="adam"), 1024, 1, "compute"),
        (lambda: net(1024, optimizer="adam"), 2, 1, "overhead"),
        (lambda: net(1024, optimizer="adam"), 3, 3, "communication"),
    ],
)
def test_without_loads_the_steps_own_trace_divides_its_time(build, rows, devices, verdict, clock):
    with scope(devices):
        model = build()
    report = in_steps_of_a_second(clock, model, repeated(rows, 3, model.input_shape[1]))
    assert report.bottleneck == verdict


@pytest.mark.parametrize(
    ("hook", "seconds", "said"),
    [
        ("on_train_batch_end", 1, "once an epoch"),
        ("on_train_batch_begin", 1, "once an epoch"),
        ("on_epoch_end", 6, "every few epochs"),
        ("on_test_batch_end", 6, "once an epoch"),
        ("on_train_begin", 12, "runs once"),
        ("on_train_end", 12, "runs once"),
    ],
)
def test_a_slow_callback_is_named(hook, seconds, said, clock, caplog):
    slow = type(
        "Plotter", (keras.callbacks.Callback,), {hook: lambda *_, **__: clock.sleep(seconds)}
    )
    quick = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: clock.sleep(0.1))
    model, monitor = net(8), tfmulti.Monitor()
    clock.plant(model, step=0.15, compute=0.15)
    fit(model, repeated(4, 6), quick, slow(), monitor, epochs=2, validation_data=arrays(4))
    report = monitor.report
    assert (report.bottleneck, report.slowest_callback) == ("overhead", f"Plotter.{hook}")
    assert (report.seconds, report.callbacks) == pytest.approx((14, 12.2 / 14))
    assert (report.validation, sum(shares(report))) == pytest.approx((0, 1))
    assert report.advice.startswith("Callbacks take 87%") and said in report.advice
    assert caplog.text.count("Bottleneck: overhead (callbacks)") == 1


@pytest.mark.core
@pytest.mark.parametrize(("devices", "epochs", "batches"), [(0, 1, 1), (2, 1, 4), (2, 3, 2)])
def test_validation_counts_and_tracing_does_not(devices, epochs, batches, clock):
    with scope(devices):
        model = net(8)
    clock.plant(model, step=0.5, compute=0.5, validation=12 / batches, tracing=30)
    report = watched(model, repeated(4, 4), epochs=epochs, validation_data=repeated(4, batches))
    assert (report.validation, report.compute) == pytest.approx((12 / 14, 2 / 14))
    assert (report.seconds, report.startup_seconds) == pytest.approx((60 + 14 * epochs, 60))
    assert "Bottleneck: overhead (validation)" in str(report)
    assert "validation_freq" in report.advice and "more GPUs" not in report.advice


def test_checkpoints_count(clock, tmp_path, monkeypatch):
    model = net(8)
    clock.plant(model, step=0.5, compute=0.5)
    monkeypatch.setattr(keras.Model, "save", lambda *_, **__: clock.sleep(6))
    monitor = tfmulti.Monitor()
    fit(model, repeated(4, 4), keras.callbacks.ModelCheckpoint(tmp_path / "m.keras"), monitor)
    assert (monitor.report.checkpoints, monitor.report.callbacks) == pytest.approx((0.75, 0))
    assert monitor.report.advice.startswith("Checkpoints take 75%")


class Loader(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return arrays(4)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (Loader, "Pass workers=4"),
        (lambda: Loader(workers=2), "workers= from 2, and add use_multiprocessing"),
        (lambda: (arrays(4) for _ in range(6)), "A generator makes"),
    ],
)
def test_the_advice_fits_the_input(make, said, clock):
    model = net(8)
    clock.plant(model, step=0.1, wait=1)
    advice = watched(model, make()).advice
    assert said in advice and "num_parallel_calls" not in advice


def test_the_time_between_epochs_counts(clock):
    data, model = Loader(), net(8)
    data.on_epoch_end = lambda: clock.sleep(6)
    clock.plant(model, step=0.5, compute=0.5)
    assert watched(model, data, epochs=2).advice.startswith("Starting and ending epochs takes 75%")


@pytest.mark.parametrize(("dtype", "is_advised"), [(None, True), ("fp16", False), ("bf16", False)])
def test_half_precision_is_advised_only_for_a_model_without_it(
    dtype, is_advised, clock, monkeypatch
):
    monkeypatch.setattr(reports.Venue, "on_gpus", True)
    with tfmulti.scope(devices="cpu", virtual_devices=1, dtype=dtype):
        model = net(8)
    clock.plant(model, step=0.1, compute=0.1)
    advice = watched(model, repeated(4, 3)).advice
    assert ("fp16" in advice, "Use more GPUs" in advice) == (is_advised, True)


@given(st.lists(st.floats(0.001, 1), min_size=4, max_size=4), st.floats(0, 1))
def test_the_verdict_is_the_largest_share_in_the_table(weights, validating):
    parts = [weight / sum(weights) for weight in weights]
    report = Report(1, *parts, 0, 9, 9, 2, validation=validating * parts[3])
    rows = {name.split()[-1].lower(): int(value[:-1]) for name, value in report.table().rows[1:]}
    assert rows[report.bottleneck] == max(rows.values())


@pytest.mark.core
@pytest.mark.parametrize(("devices", "over"), [(1, False), (2, False), (3, True)])
@pytest.mark.parametrize(("wait", "own", "said"), [(3, 0, "input"), (0, 3, "the loop's own code")])
def test_a_loop_of_steps(devices, over, wait, own, said, clock):
    with scope(devices):
        model = net(8)

    @tfmulti.step
    def train(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    data = tf.data.Dataset.from_tensor_slices(arrays(38)).batch(4)
    with tfmulti.Monitor() as monitor, clock.planted_in_steps(step=1, wait=wait):
        for _ in train.over(data) if over else (train(*batch) for batch in data):
            clock.sleep(own)
    report = monitor.report
    assert (report.steps, report.batch_size, report.devices) == (8, 4, devices)
    assert int(model.optimizer.iterations.numpy()) == 10
    assert report.examples_per_second == pytest.approx(1, abs=0.1)
    assert (report.input_wait, report.callbacks) == pytest.approx((wait / 4, own / 4), abs=0.03)
    assert said in str(report).partition("Bottleneck")[2][:40]


def test_a_block_with_no_step_says_so(caplog):
    with tfmulti.Monitor() as monitor:
        list(repeated(4, 2))
    assert monitor.report is None
    assert "called no tfmulti.step" in caplog.text


def test_a_model_outside_the_scope_is_told_so():
    model = net(8)
    with scope(3):
        assert "used 1 of 3 devices" in str(watched(model, repeated(4, 3)))


def test_a_split_model_is_measured(clock):
    with scope(2):
        model = tfmulti.split_model(net(8, 8))
    clock.plant(model, step=0.02, wait=0.08)
    report = watched(model, repeated(6, 8))
    assert (report.bottleneck, report.devices, report.idle_devices) == ("input", 2, 0)


@pytest.mark.core
@pytest.mark.parametrize(("devices", "grouped"), [(0, 1), (1, 2), (2, 1)])
def test_the_result_is_unchanged(devices, grouped):
    def weights(*callbacks):
        keras.utils.set_random_seed(1)
        with scope(devices):
            extra = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
            model = net(8, extra=extra, steps_per_execution=grouped)
        for _ in range(2):  # the second shows what the verdict's own timings left behind
            model.fit(*arrays(75), batch_size=8, epochs=2, verbose=0, callbacks=list(callbacks))
        return model.get_weights()

    for plain, monitored in zip(weights(), weights(tfmulti.Monitor()), strict=True):
        np.testing.assert_allclose(monitored, plain, rtol=0, atol=1e-6 if grouped > 1 else 0)


def test_loggers_listed_before_the_monitor_get_its_figures(tmp_path, driver_here):
    driver_here.set(Gpu(), Gpu(load=75, used=2 * GIB), Gpu(load=None, used=GIB))
    with scope(2):
        model = net(8)
    groups.assign(model, dataclasses.replace(groups.owner(model), uuids=(*driver_here.uuids[1:],)))
    monitor = tfmulti.Monitor()
    loggers = keras.callbacks.CSVLogger(tmp_path / "log.csv"), keras.callbacks.TensorBoard(tmp_path)
    history = fit(model, repeated(4, 3), *loggers, monitor, epochs=2, validation_data=arrays(4))
    with open(tmp_path / "log.csv") as file:
        rows = list(csv.DictReader(file))
    speeds = history.history["examples_per_second"]
    assert [float(row["examples_per_second"]) for row in rows] == speeds
    assert [float(rows[1][key]) for key in ("gpu1_load", "gpu1_memory")] == [0.75, 2]
    assert "gpu2_load" not in rows[1]
    [events] = (tmp_path / "train").iterdir()
    tags = {
        v.tag for e in tf.compat.v1.train.summary_iterator(str(events)) for v in e.summary.value
    }
    assert {"epoch_input_wait", "epoch_gpu2_memory"} <= tags
    assert '<td style="text-align: right">2.0 of 16 GiB</td>' in monitor.report._repr_html_()


@pytest.mark.parametrize(("load", "verdict"), [(95, "compute"), (10, "overhead")])
def test_on_gpus_their_load_tells_compute_from_overhead(
    load, verdict, driver_here, monkeypatch, clock
):
    driver_here.set(Gpu(load=load))
    monkeypatch.setattr(gpu_usage, "_PERIOD", 0)
    monkeypatch.setattr(gpu_usage, "_COST", 1)
    with scope(1):
        model = net(8)
    groups.assign(model, dataclasses.replace(groups.owner(model), uuids=(*driver_here.uuids,)))
    clock.plant(model, step=0.1, compute=0.05)
    assert watched(model, repeated(4, 12)).bottleneck == verdict


def test_an_interrupted_fit_leaves_the_model_its_own_function():
    def interrupt(batch, logs):
        raise KeyboardInterrupt

    model, monitor = net(8), tfmulti.Monitor()
    fit(model, repeated(4, 2))
    function = model.train_function
    for hook in ("on_train_batch_begin", "on_train_batch_end"):
        with pytest.raises(KeyboardInterrupt):
            fit(model, repeated(4, 2), monitor, keras.callbacks.LambdaCallback(**{hook: interrupt}))
        model.train_on_batch(*arrays(4))
        assert model.train_function is function
    fit(model, repeated(4, 1), monitor)
    assert "few steps" in str(monitor.report)


def test_a_generator_of_unknown_length_and_a_step_of_ones_own():
    class Own(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    with scope(2):
        model = Own([keras.Input((8,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    report = watched(model, (arrays(5) for _ in range(9)))
    assert (report.steps, report.batch_size) == (8, 5)
    assert int(model.optimizer.iterations.numpy()) == 9
