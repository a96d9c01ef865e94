import csv
import dataclasses
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmulti
from tests.diagnosis.kit import arrays, fit, net, repeated, scope, watched
from tests.null_driver import GIB, Gpu
from tfmulti.devices import group as groups
from tfmulti.diagnosis import gauges, timings


@pytest.mark.core
@pytest.mark.parametrize(("devices", "grouped"), [(0, 1), (1, 1), (1, 3), (3, 1)])
def test_slow_input_is_the_verdict(devices, grouped, caplog):
    with scope(devices):
        model = net(8, steps_per_execution=grouped)
    report = watched(model, repeated(7, 12, delay=0.08))
    assert report.bottleneck == "input"
    assert 0.6 < report.input_wait <= 1
    assert report.examples_per_second < 1.3 * 7 / 0.08
    assert (report.batch_size, report.devices) == (7, devices or 1)
    assert "Bottleneck: input" in caplog.text
    assert "prefetch" in report.advice


@pytest.mark.parametrize("devices", [1, 2])
def test_large_batches_are_compute(devices):
    with scope(devices):
        model = net(256, 256, 256)
    report = watched(model, repeated(4096, 8, width=256))
    assert (report.bottleneck, report.input_wait < 0.2) == ("compute", True)
    shares = (report.input_wait, report.compute, report.communication, report.overhead)
    assert sum(shares) == pytest.approx(1)


@pytest.mark.core
def test_tiny_batches_are_overhead(path):
    with scope(2):
        model = net(*[8] * 4)
    report = watched(model, repeated(4, 100).prefetch(100))
    assert report.bottleneck == "overhead"
    assert "Raise the batch size from 4" in report.advice


def test_large_weights_and_few_rows_are_communication(path):
    with scope(2):
        model = net(2000, 2000)
    report = watched(model, repeated(2, 6, width=2000))
    assert report.bottleneck == "communication"
    assert "share one processor" in str(report)


@pytest.mark.parametrize(
    ("milliseconds", "compute"),
    [
        ({1: 6, 2: 19}, 6),  # large weights, and a quicker kernel for one row
        ({1: 6, 2: 19, 8: 22}, 3.5),
        ({1: 6, 2: 22, 8: 19}, 0),  # noise must not make a share negative
        ({1: 10, 2: 20}, 10),  # each row is the work
        ({1: 10, 2: 20, 8: 80}, 70),
    ],
)
def test_only_what_grows_with_the_rows_is_compute(milliseconds, compute, monkeypatch):
    monkeypatch.setattr(timings, "_trace", lambda *_: lambda x, y: milliseconds[len(x)])
    monkeypatch.setattr(timings, "_seconds", lambda call: call())
    rows = max(milliseconds)
    fixed, whole = timings.passes(net(8), next(iter(repeated(rows, 1))), rows)
    assert whole - fixed == pytest.approx(compute)


def test_slow_callbacks_are_named():
    slow = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: time.sleep(0.08))
    monitor = tfmulti.Monitor()
    fit(net(8), repeated(4, 8), slow, monitor)
    assert monitor.report.bottleneck == "overhead"
    assert monitor.report.advice.startswith("Callbacks take")


def test_a_model_outside_the_scope_is_told_so():
    model = net(8)
    with scope(3):
        assert "used 1 of 3 devices" in str(watched(model, repeated(4, 3)))


def test_a_split_model_is_measured():
    with scope(2):
        model = tfmulti.split_model(net(8, 8))
    report = watched(model, repeated(6, 8, delay=0.08))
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
        np.testing.assert_allclose(monitored, plain, rtol=0, atol=1e-6 * (grouped > 1))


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
def test_on_cards_their_load_tells_compute_from_overhead(load, verdict, driver_here, monkeypatch):
    driver_here.set(Gpu(load=load))
    monkeypatch.setattr(gauges, "_PERIOD", 0)
    monkeypatch.setattr(gauges, "_COST", 1)
    with scope(1):
        model = net(256, 256)
    groups.assign(model, dataclasses.replace(groups.owner(model), uuids=(*driver_here.uuids,)))
    assert watched(model, repeated(1024, 12, width=256).prefetch(12)).bottleneck == verdict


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
