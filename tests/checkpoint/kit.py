"""Runs that are stopped at a chosen moment and resumed."""

import signal

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks, layers

import tfmulti
from tests.training.kit import LABELS, ROWS, X, built, mlp, result

Dataset = tf.data.Dataset
EPOCHS = 3


class At(callbacks.Callback):
    """Calls `act` the `count`th time that Keras calls the hook."""

    def __init__(self, hook, count, act=lambda: signal.raise_signal(signal.SIGTERM)):
        super().__init__()
        self.calls = 0

        def called(*args, **kwargs):
            self.calls += 1
            if self.calls == count:
                act()

        setattr(self, hook, called)


def crash():
    raise KeyboardInterrupt


class Items(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, at):
        return X[6 * at : 6 * at + 6], LABELS[6 * at : 6 * at + 6]


def generated():
    rng = np.random.default_rng(0)
    while True:
        chosen = rng.choice(ROWS, 6)
        yield X[chosen], LABELS[chosen]


def example(number):
    return tf.gather(X, number), tf.gather(LABELS, number)


def records(folder):
    paths = [f"{folder}/{at}.tfrecord" for at in range(3)]
    for at, path in enumerate(paths):
        with tf.io.TFRecordWriter(path) as writer:
            for number in range(at, ROWS, 3):
                writer.write(b"%d" % number)
    return ours(paths, parse=lambda record: example(tf.strings.to_number(record, tf.int64)))


def ours(source=(X, LABELS), **options):
    return tfmulti.dataset(source, **{"batch_size": 6, "shuffle": True, **options})


def rows():
    return Dataset.from_tensor_slices((X, LABELS))


ARRAYS = {"x": X, "y": LABELS, "batch_size": 6}
# Each has 4 batches in a pass, of which the last is short.
SOUGHT = {
    "arrays": lambda _: ARRAYS,
    "arrays_in_order": lambda _: {**ARRAYS, "shuffle": False},
    "arrays_by_steps": lambda _: {**ARRAYS, "batch_size": 3, "steps_per_epoch": 4},
    "ours": lambda _: {"x": ours()},
    "ours_parsed": lambda _: {"x": ours(np.arange(ROWS), parse=example, seed=2).prefetch(1)},
    "ours_cached": lambda _: {"x": ours(cache=True)},
    "ours_cached_in_order": lambda _: {"x": ours(cache=True, shuffle=False)},
    "ours_repeated": lambda _: {"x": ours().repeat(), "steps_per_epoch": 5},
    "ours_mapped_on_device": lambda _: {"x": tfmulti.map_on_device(ours(), layers.Rescaling(2))},
    "ours_of_a_dataset": lambda _: {"x": ours(rows())},
    "records": lambda folder: {"x": records(folder)},
    "records_repeated": lambda folder: {"x": records(folder).repeat(), "steps_per_epoch": 5},
}
# These have a checkpoint of their iterator, unless it has read ahead to the end of a pass.
RESTORED = {
    "dataset": lambda _: {"x": rows().shuffle(ROWS).batch(6)},
    "repeated": lambda _: {"x": rows().shuffle(ROWS).repeat().batch(6), "steps_per_epoch": 5},
}
REPLAYED = {
    "unknown_length": lambda _: {"x": rows().shuffle(ROWS).filter(lambda *_: True).batch(6)},
    "ours_mapped": lambda _: {"x": ours().map(lambda x, y: (2 * x, y))},
    "ours_of_a_shuffle": lambda _: {"x": ours(rows().shuffle(ROWS))},
    "generator": lambda _: {"x": generated(), "steps_per_epoch": 4},
    "items": lambda _: {"x": Items()},
}
DATA = {**SOUGHT, **RESTORED, **REPLAYED}


def model_in(scope, **options):
    options = {"metrics": ["accuracy"], **options}
    return built(scope, lambda: mlp(layers.Dropout(0.3)), keras.optimizers.Adam, **options)


def wide(scope):
    """A model that is large enough to be sharded."""

    def build():
        return mlp(layers.Dense(200, "tanh"), layers.Dense(200, "tanh"))

    return built(scope, build, keras.optimizers.Adam, metrics=["accuracy"])


def fit(model, folder, data, *more, save_freq="epoch", **options):
    """Returns the exit code, if `fit` exits."""
    backup = callbacks.BackupAndRestore(folder / "backup", save_freq)
    # As a stateful schedule, this shows an epoch that is begun twice.
    decay = callbacks.LearningRateScheduler(lambda _, rate: 0.7 * rate)
    given = DATA[data](folder) if isinstance(data, str) else data
    try:
        model.fit(
            **{"epochs": EPOCHS, **given, **options}, verbose=0, callbacks=[decay, backup, *more]
        )
    except SystemExit as stop:
        return stop.code
    except KeyboardInterrupt:
        return "crashed"


def outcome(model, first_epoch=0):
    """The weights, the number of steps, and the logs from `first_epoch` on."""
    kept = [epoch >= first_epoch for epoch in model.history.epoch]
    logs = {name: np.array(values)[kept] for name, values in model.history.history.items()}
    return {**result(model), **logs, "steps": model.optimizer.iterations.numpy()}
