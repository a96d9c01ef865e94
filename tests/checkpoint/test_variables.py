"""A backup holds every variable that training reads."""

import keras
import pytest
import tensorflow as tf
from keras import callbacks, layers, optimizers

from tests.checkpoint.kit import ARRAYS, At, crash, fit, outcome
from tests.training.kit import LABELS, TOKENS, X, assert_same, built, embedded, mlp, net, on

STEP = "on_train_batch_end"
WHOLE = {**ARRAYS, "x": X[:18], "y": LABELS[:18], "shuffle": False}
VALIDATED = {**WHOLE, "validation_data": (X[:12], LABELS[:12])}


def adapted():
    return embedded(
        layers.Conv1D(4, 2, lora_rank=2),
        layers.EinsumDense("abc,cd->abd", (4, 5), lora_rank=2),
        layers.Flatten(),
        layers.Dense(200, "tanh"),
        layers.Dense(200, "tanh", lora_rank=2),
        lora_rank=2,
    )


class Untracked(layers.Layer):
    """Reads variables that Keras knows nothing of, and writes them in validation too."""

    def __init__(self):
        super().__init__()
        calls, draws = tf.Variable(0, trainable=False), tf.random.Generator.from_seed(1)
        self.small = tf.Variable(1, dtype=tf.bfloat16, trainable=False)
        self.text = tf.Variable("\0", trainable=False)
        self.hidden = lambda: (calls, draws)

    def call(self, x):
        calls, draws = self.hidden()
        calls.assign_add(1)
        self.text.assign(self.text + "a")
        count = tf.cast(calls + tf.strings.length(self.text), x.dtype)
        return x * count / 20 * tf.cast(self.small, x.dtype) + draws.normal([6], stddev=0.1)


def annealed():
    """Changes a bare variable at each epoch's start, by an amount that depends on its value."""

    def anneal(epoch, _):
        small = callback.model.layers[1].small
        small.assign(small * 0.75)

    return (callback := callbacks.LambdaCallback(on_epoch_begin=anneal))


def recurrent():
    first = [keras.Input(batch_shape=(6, 4)), layers.Reshape((2, 2))]
    return keras.Sequential(
        [*first, layers.SimpleRNN(3, stateful=True), layers.Dense(3, "softmax")]
    )


def resetting():
    def reset(*_):
        callback.model.layers[1].reset_state()

    return (callback := callbacks.LambdaCallback(on_epoch_end=reset))


class Adversaries(keras.Model):
    """Its optimizers each train a part. One is in a list, and one is not the model's at all."""

    def __init__(self):
        super().__init__()
        self.inner, self.built = mlp(layers.Dense(4)), True
        self.listed, other = [optimizers.Adam(0.05)], optimizers.RMSprop(0.01)
        self.other = lambda: other

    def train_step(self, data):
        with tf.GradientTape(persistent=True) as tape:
            loss = self.compute_loss(y=data[1], y_pred=self.inner(data[0]))
        trainers = self.optimizer, self.listed[0], self.other()
        for optimizer, layer in zip(trainers, self.inner.layers, strict=True):
            optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
        return {"last": loss}


def untracked():
    return mlp(Untracked())


def averaged():
    return optimizers.SGD(0.3, use_ema=True, ema_momentum=0.7)


def scaled():
    return optimizers.LossScaleOptimizer(optimizers.Adam(0.01), 8.0, dynamic_growth_steps=4)


def swapping():
    return callbacks.SwapEMAWeights(swap_on_epoch=True)


# The arguments of `built`, the data, and the functions that make further callbacks.
CASES = {
    "lora": ({"build": adapted}, {**ARRAYS, "x": TOKENS}, []),
    "untracked": ({"build": untracked}, VALIDATED, [annealed]),
    "untracked_eagerly": ({"build": untracked, "run_eagerly": True}, WHOLE, [annealed]),
    "untracked_by_twos": ({"build": untracked, "steps_per_execution": 2}, WHOLE, []),
    "stateful": ({"build": recurrent}, VALIDATED, []),
    "stateful_and_reset": ({"build": recurrent}, WHOLE, [resetting]),
    "swapped": ({"optimizer": averaged}, VALIDATED, [swapping]),
    "scaled": ({"optimizer": scaled}, WHOLE, []),
    "adversaries": ({"build": Adversaries, "optimizer": optimizers.Adam}, WHOLE, []),
}
STOPS = {
    "epoch": lambda: At("on_epoch_begin", 3, crash),
    "step": lambda: At(STEP, 5),
    "validation": lambda: At("on_test_batch_begin", 3),
}
QUICK = {("untracked", "epoch", 1), ("swapped", "epoch", 1)}
SLOW = {
    ("stateful_and_reset", "epoch", 1),
    ("lora", "step", 2),
    ("untracked", "validation", 2),
    ("adversaries", "epoch", 1),
}


def check(name, stop, folder, scope, resuming=None):
    options, data, more = CASES[name]

    def run(scope, *stops):
        model = built(scope, **options)
        return fit(model, folder, data, *(make() for make in more), *stops), model

    want = run(scope)[1]
    assert run(scope, STOPS[stop]())[0] in (143, "crashed")
    code, resumed = run(resuming or scope)
    assert code is None and resumed.history.epoch[0] > 0
    assert_same(outcome(resumed), outcome(want, resumed.history.epoch[0]), 1e-4)


def marked(*case):
    rare = pytest.mark.slow if case in SLOW else pytest.mark.thorough
    return pytest.param(*case, marks=pytest.mark.core if case in QUICK else rare)


@pytest.mark.parametrize(
    ("name", "stop", "devices"),
    [
        marked(name, stop, devices)
        for name, (_, data, _) in CASES.items()
        for stop in STOPS
        for devices in (1, 2)
        if stop != "validation" or data is VALIDATED
    ],
)
def test_a_resumed_run_ends_as_an_uninterrupted_one(tmp_path, name, stop, devices):
    check(name, stop, tmp_path, on(devices))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("lora", {"shard": "weights"}, marks=pytest.mark.slow),
        pytest.param("untracked", {"xla": True}, marks=pytest.mark.slow),
        pytest.param("untracked", {"shard": "weights"}, marks=pytest.mark.thorough),
        pytest.param("adversaries", {"shard": "weights"}, marks=pytest.mark.thorough),
    ],
)
def test_so_it_does_on_other_devices_with_the_feed_of_gpus(tmp_path, name, settings, monkeypatch):
    monkeypatch.setenv("TFMULTI_REHEARSE", "true")
    check(name, "step", tmp_path, on(3, **settings), on(2, **settings))


def test_weights_that_keras_saves_as_they_are_take_no_more_room(tmp_path):
    model = built(on(1), lambda: net(layers.Dense(300), layers.Dense(300)), optimizers.Adam)
    fit(model, tmp_path, WHOLE, At(STEP, 1))
    model.save_weights(alone := tmp_path / "alone.weights.h5")
    assert (tmp_path / "backup/latest.weights.h5").stat().st_size < 1.1 * alone.stat().st_size
