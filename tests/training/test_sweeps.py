"""Every built-in loss, optimizer and metric, and any shape of batch, against plain Keras."""

import functools
import inspect

import hypothesis
import keras
import numpy as np
import pytest
from hypothesis import strategies
from keras import layers, losses, metrics, optimizers

from tests.training.kit import (
    FIT,
    LABELS,
    ONE_HOT,
    ROWS,
    TARGETS,
    TOKENS,
    WEIGHTS,
    X,
    assert_same,
    built,
    mlp,
    net,
    on,
    plain,
    result,
    trained,
)

pytestmark = pytest.mark.slow

SETUPS = pytest.mark.parametrize(
    ("devices", "path"),
    [pytest.param(2, "cpu", marks=pytest.mark.thorough), (3, "rehearsal")],
    indirect=["path"],
)
ONE_EPOCH = {"epochs": 1}


def public(module, base, but=()):
    members = inspect.getmembers(module, inspect.isclass)
    return [
        name for name, cls in members if issubclass(cls, base) and name not in (base.__name__, *but)
    ]


def in_groups(names, size):
    """Several to a model, since tracing is what takes the time."""
    return [tuple(names[i : i + size]) for i in range(0, len(names), size)]


@functools.cache
def on_one_device(run, names):
    return run(plain, names)


def with_losses(scope, names):
    def build():
        inputs = keras.Input((4,))
        return keras.Model(inputs, {name: head(name, inputs) for name in names})

    def head(name, inputs):
        if name == "CTC":
            return layers.Reshape((4, 3))(layers.Dense(12)(inputs))
        return layers.Dense(3, "softmax")(inputs)

    def labels(name):
        if name == "CTC":
            return TOKENS[:, :1] % 2 + 1
        by_number = name.startswith("Sparse") or name in (
            "Circle",
            "CategoricalGeneralizedCrossEntropy",
        )
        return LABELS if by_number else ONE_HOT

    chosen = {name: getattr(losses, name)() for name in names}
    if "Circle" in chosen:  # its usual factor of 80 makes rounding visible
        chosen["Circle"] = losses.Circle(gamma=2.0)
    data = (X, {name: labels(name) for name in names})
    return trained(scope, data, {**ONE_EPOCH, "sample_weight": WEIGHTS}, build=build, loss=chosen)


@SETUPS
@pytest.mark.parametrize("names", in_groups(public(losses, losses.Loss), 8), ids="+".join)
def test_losses(names, devices, path):
    assert_same(with_losses(on(devices), names), on_one_device(with_losses, names))


def with_optimizer(scope, name):
    def optimizer():
        if name == "LossScaleOptimizer":
            return optimizers.LossScaleOptimizer(optimizers.Adam(0.01, clipnorm=0.1, use_ema=True))
        if name == "MultiOptimizer":
            bias, other = optimizers.SGD(0.1), optimizers.Adam(0.01)
            return optimizers.MultiOptimizer(optimizers.OptimizerMap(other, {".*bias": bias}))
        return getattr(optimizers, name)(learning_rate=0.02)

    def build():  # the embedding's gradient is sparse
        return net(layers.Embedding(8, 4), layers.Flatten(), shape=(5,), dtype="int32")

    model = built(scope, build, optimizer)
    if name == "ScheduleFreeAdamW" and scope is plain:
        # It starts its state from the weights, which Keras loses if it builds while tracing.
        model.optimizer.build(model.trainable_weights)
    return result(model, model.fit(TOKENS[:22], LABELS[:22], **FIT))


@SETUPS
@pytest.mark.parametrize("name", public(optimizers, optimizers.Optimizer))
def test_optimizers(name, devices, path):
    assert_same(with_optimizer(on(devices), name), on_one_device(with_optimizer, name))


def make_metric(name):
    cls = getattr(metrics, name)
    if "At" in name:
        return cls(0.4, name=name)
    options = {
        "IoU": (3, [0, 2]),
        "MeanIoU": (3,),
        "OneHotIoU": (3, [0, 2]),
        "OneHotMeanIoU": (3,),
        "MeanMetricWrapper": (losses.huber,),
        "F1Score": ("macro",),
        "FBetaScore": ("weighted", 2.0),
        "TopKCategoricalAccuracy": (2,),
        "SparseTopKCategoricalAccuracy": (2,),
    }
    return cls(*options.get(name, ()), name=name)


def with_metrics(scope, names):
    class Measured(keras.Model):
        def __init__(self):
            super().__init__()
            self.net, self.all = net(), [make_metric(name) for name in names]

        def test_step(self, data):
            x, numbers, one_hot, weights = data[0]
            scores = self.net(x)
            for name, metric in zip(names, self.all, strict=True):
                if name in ("Mean", "Sum"):
                    metric.update_state(scores, weights)
                elif name in ("IoU", "MeanIoU", "Accuracy"):
                    metric.update_state(numbers, keras.ops.argmax(scores, 1), weights)
                elif name.startswith("Sparse"):
                    metric.update_state(numbers, scores, weights)
                else:
                    metric.update_state(one_hot, scores, None if "IoU" in name else weights)
            return {metric.name: metric.result() for metric in self.all}

    model = built(scope, Measured, loss=None)
    return model.evaluate([X, LABELS, ONE_HOT, WEIGHTS], batch_size=11, verbose=0, return_dict=True)


@SETUPS
@pytest.mark.parametrize(
    "names", in_groups(public(metrics, metrics.Metric), 15), ids=lambda n: n[0]
)
def test_metrics(names, devices, path):
    assert_same(with_metrics(on(devices), names), on_one_device(with_metrics, names))


@functools.cache
def reusable(devices, path):
    """One model for each setup, so that examples share their traces."""
    scope = on(devices) if devices else plain
    model = built(scope, lambda: mlp(layers.BatchNormalization()), loss="mse", metrics=["mae"])
    return model, model.get_weights()


@hypothesis.settings(
    max_examples=15,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
@hypothesis.given(
    rows=strategies.integers(1, ROWS),
    batch_size=strategies.integers(1, 12),
    devices=strategies.integers(1, 4),
)
def test_any_rows_batch_size_and_devices(path, rows, batch_size, devices):
    def run(model, start):
        model.set_weights(start)
        x, y = X[:rows], TARGETS[:rows]
        history = model.fit(x, y, batch_size, shuffle=False, verbose=0)
        predicted = model.predict(x, batch_size, verbose=0)
        assert len(predicted) == rows
        return {**result(model, history), "predicted": np.asarray(predicted)}

    assert_same(run(*reusable(devices, path)), run(*reusable(0, None)), 1e-3)
