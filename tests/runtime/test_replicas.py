"""A step that divides by a kept `num_replicas_in_sync` is refused, unless it divides a sum."""

import runpy
import textwrap
from pathlib import Path

import numpy as np
import pytest

import tfmulti
from tests.training.kit import TARGETS, X
from tfmulti.training.replicas import lines, scaling
from tfmulti.training.replicas.assignments import Line

thorough = pytest.mark.thorough
SCRIPT = """
import functools, keras, numpy as np, tensorflow as tf
from keras import ops
strategy = tf.distribute.MirroredStrategy()
n = strategy.num_replicas_in_sync
BATCH = 4 * n
{before}

class Model(keras.Sequential):
    {decorator}
    def train_step(self, batch):
        x, y = batch
        with tf.GradientTape() as tape:
            predicted = self(x)
            losses = tf.reduce_mean((y - predicted) ** 2, axis=1)
            loss = {loss}
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply({gradients}, self.trainable_weights)
        return {{"mine": loss}}

with strategy.scope():
    model = Model([keras.Input((4,)), keras.layers.Dense(3, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.05 * float(n)), run_eagerly={eagerly})

def fit(x, y):
    model.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0)
"""


@pytest.fixture(autouse=True)
def only_the_script(monkeypatch):
    """The suite's own modules would count as the program's, and be analysed for every test."""
    usual, suite = scaling._files, str(Path(__file__).parents[1])
    monkeypatch.setattr(scaling, "_files", lambda: {f for f in usual() if not f.startswith(suite)})


@pytest.fixture
def script(tmp_path):
    def run(text, devices=2):
        tfmulti.init(devices="cpu", virtual_devices=devices)
        (tmp_path / "train.py").write_text(text)
        return runpy.run_path(str(tmp_path / "train.py"))

    return run


def program(loss, before="", gradients="gradients", decorator="", eagerly=False):
    return SCRIPT.format(**locals())


def more(*values):
    return pytest.param(*values, marks=thorough)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        pytest.param("tf.reduce_mean(losses) / n", {}, marks=pytest.mark.core),
        ("tf.reduce_mean(losses) * share", {"before": "share = 1.0 / float(n)"}),
        pytest.param("tf.reduce_mean(losses) / n", {"eagerly": True}, marks=pytest.mark.core),
        ("tf.reduce_sum(losses) / (4 * strategy.num_replicas_in_sync)", {}),
        more("tf.reduce_mean(losses) * (1 / n)", {"decorator": "@tf.function"}),
        more("ops.mean(ops.divide(losses, count))", {"before": "count = tf.cast(n, 'float32')"}),
        more("tf.reduce_mean(losses) / (4 * n)", {}),
        more("tf.reduce_sum(losses) / (x.shape[0] * n)", {}),
        more("tf.reduce_sum(losses) / tf.cast(tf.shape(x)[0] * n, 'float32')", {}),
        more("tf.reduce_sum(losses * y[:, 0]) / tf.reduce_sum(y[:, 0]) / n", {}),
        more("tf.reduce_sum(losses) / BATCH + tf.nn.l2_loss(self.weights[0]) / n", {}),
        more("keras.losses.MeanSquaredError()(y, predicted) / n", {}),
        more("tf.reduce_mean(losses) / n if x[0, 0] < 9 else 0.0", {"decorator": "@tf.function"}),
    ],
)
def test_a_step_that_would_learn_something_else_is_refused_with_its_line(script, loss, options):
    made = script(program(loss, **options))
    with pytest.raises(tfmulti.Error, match="remove the division") as refusal:
        made["fit"](X, TARGETS)
    assert f"train.py:16\n    loss = {loss}\n" in str(refusal.value)
    assert not made["model"].get_weights()[0].any()


@pytest.mark.parametrize("eagerly", [False, more(True)])
def test_dividing_the_gradients_is_refused(script, eagerly):
    text = program("tf.reduce_mean(losses)", "", "[g / n for g in gradients]", eagerly=eagerly)
    with pytest.raises(tfmulti.Error, match=r"train\.py:18"):
        script(text)["fit"](X, TARGETS)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        pytest.param("tf.reduce_sum(losses) / (4 * n)", {}, marks=pytest.mark.core),
        ("tf.reduce_sum(losses) / 4 / n", {"eagerly": True}),
        more("tf.reduce_sum(losses) * (1.0 / BATCH)", {"decorator": "@tf.function"}),
        more("ops.sum(losses / n) / 4", {"decorator": "@tf.function"}),
        more("tf.reduce_sum(losses)", {"gradients": "[g / BATCH for g in gradients]"}),
        more("tf.nn.compute_average_loss(losses, global_batch_size=4 * n)", {}),
        more(
            "ops.sum(losses) / (4 * n) + tf.nn.scale_regularization_loss(0 * self.weights[0])", {}
        ),
    ],
)
@pytest.mark.parametrize("devices", [2, more(3)])
def test_a_sum_may_be_divided_by_the_global_batch_size(script, loss, options, devices):
    made = script(program(loss, **options), devices)
    made["fit"](X, TARGETS)
    kernel, bias, size = np.zeros((4, 3)), np.zeros(3), 4 * devices
    for start in range(0, len(X), size):
        x, y = X[start : start + size], TARGETS[start : start + size]
        step = 0.05 * devices * 2 * (x @ kernel + bias - y) / 3 / size
        kernel, bias = kernel - x.T @ step, bias - step.sum(0)
    np.testing.assert_allclose(made["model"].get_weights()[0], kernel, atol=1e-6)


def test_the_numbers_name_may_also_hold_a_sum_elsewhere():
    text = "n = y.sum()\nn = strategy.num_replicas_in_sync\nshare = 1 / n\nloss = loss * share\n"
    found = lines.divisions((("a.py", text),), frozenset({Line("a.py", 2)}), frozenset())
    assert Line("a.py", 4) in found.by_replicas


def test_another_half_is_not_taken_for_the_replicas(script):
    made = script(program("half * tf.reduce_mean(losses)", "half = 0.5"))
    made["fit"](X[:8], TARGETS[:8])
    want = 0.1 * X[:8].T @ TARGETS[:8] / 24
    np.testing.assert_allclose(made["model"].get_weights()[0], want, atol=1e-6)


@pytest.mark.parametrize(
    "parts",
    [
        "Penalty(n), 'mse'",
        more("keras.layers.Identity(), lambda y, p: ops.mean((y - p) ** 2, -1) / n"),
    ],
)
def test_a_layer_or_a_loss_that_divides_is_refused(script, parts):
    made = script(
        textwrap.dedent(f"""
        import keras, tensorflow as tf
        from keras import ops
        class Penalty(keras.Layer):
            def __init__(self, replicas):
                super().__init__()
                self.share = 1.0 / replicas
            def call(self, x):
                self.add_loss(ops.mean(x**2) * self.share)
                return x
        n = tf.distribute.MirroredStrategy().num_replicas_in_sync
        layer, loss = {parts}
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), layer])
        model.compile("sgd", loss)
        """)
    )
    with pytest.raises(tfmulti.Error, match=r"train\.py:(9|12)\n"):
        made["model"].fit(X, TARGETS, verbose=0)


def test_a_loop_with_strategy_run_divides_as_before(script):
    loop = """
        @tf.function
        def run(x, y):
            def step():
                half = tf.distribute.get_replica_context().replica_id_in_sync_group
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((y[half] - model(x[half])) ** 2) / n
                weights = model.trainable_weights
                model.optimizer.apply(tape.gradient(loss, weights), weights)
            strategy.run(step)
    """
    made = script(program("0") + textwrap.dedent(loop))
    made["run"](X[:8].reshape(2, 4, 4), TARGETS[:8].reshape(2, 4, 3))
    want = 0.2 * X[:8].T @ TARGETS[:8] / 24
    np.testing.assert_allclose(made["model"].get_weights()[0], want, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "divides"),
    [
        ("loss /= np.float32(n)", True),
        ("a, b = 3, int(n); c = b ** -1; tf.multiply(c, loss)", True),
        ("config = {'gpus': max(1, n)}; loss / config.get('gpus')", True),
        ("args.world = n; loss / args.world", True),
        ("class C:\n  a: int\n  b: int\nc = C(1, n)\nloss / c.b", True),
        ("class C:\n  a: int\n  b: int\nc = C(1, n)\nloss / c.a", False),
        ("class C:\n  @property\n  def w(self): return 1 / n\nloss * c.w", True),
        ("f = partial(g, k=n)\ndef g(loss, k): return loss / k", True),
        ("from settings import n as gpus\nloss / gpus", True),
        ("def g(loss, n): return loss / n", False),
        ("rate = 0.1 * n; weight - rate * gradient", False),
        ("size = 8 * n; steps = 100 // size; data.batch(size); loss / size", False),
        ("size = each * n; data.batch(size)\nloss * each / size", True),
        ("data.batch(n); loss / n", True),
        ("loss = tf.reduce_sum(x) / n\nloss * 2", False),
    ],
)
def test_the_number_is_followed_through_the_source(text, divides):
    modules = (("settings.py", "n = strategy.num_replicas_in_sync"), ("train.py", text))
    found = lines.divisions(modules, frozenset({Line("settings.py", 1)}), frozenset())
    assert (Line("train.py", len(text.splitlines())) in found.by_replicas) == divides
