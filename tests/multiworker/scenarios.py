"""What the workers of the tests run: `python -m tests.multiworker.scenarios FOLDER NAME...`."""

import contextlib
import functools
import importlib.util
import os
import pickle
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks, layers

import tfmulti
from tests.multiworker import kit
from tests.null_driver import eventually
from tests.training.cases import CASES
from tests.training.kit import FIT, LABELS, SPARSE, X, built, mlp, on, result, sgd, trained
from tfmulti.config import settings
from tfmulti.hardware.clusters import cluster
from tfmulti.multiworker import peers

ROWS = 23
IDS = np.arange(ROWS)
SCENARIOS = {}
scope = on(1, peer_timeout=240)
Dataset = tf.data.Dataset


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def place():
    found = cluster.find(settings.resolve(), os.environ)
    return found.worker, len(found.addresses)


def unseed():
    """Give each worker its own random numbers, as a script that sets no seed has."""
    keras.utils.set_random_seed(os.getpid())
    tf.random.set_seed(None)


def refusal(action):
    try:
        action()
    except tfmulti.Error as error:
        return str(error)
    return "not refused"


class Tally(keras.metrics.Metric):
    """How often each row came. A row's label is its number."""

    def __init__(self):
        super().__init__(name="tally")
        self.counts = self.add_variable((ROWS,), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        ids = tf.cast(tf.reshape(y_true, [-1]), tf.int32)
        self.counts.assign_add(tf.reduce_sum(tf.one_hot(ids, ROWS), 0))

    def result(self):
        return tf.reduce_sum(self.counts)


@functools.cache
def tallying(setting="auto"):
    tally = Tally()
    model = built(
        on(1, peer_timeout=240, worker_data=setting),
        lambda: keras.Sequential([keras.Input((4,)), layers.Dense(ROWS, "softmax")]),
        metrics=[tally],
    )
    return model, tally


def tallies(data, setting="auto", epochs=2, **options):
    """The tally of each epoch, and then of `evaluate`."""
    model, tally = tallying(setting)
    unseed()
    seen = []
    note = callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(tally.counts.numpy()))
    model.fit(*data(), epochs=epochs, verbose=0, callbacks=[note], **options)
    model.evaluate(*data(), verbose=0)
    return [*seen, tally.counts.numpy()]


def rows(ids=IDS):
    return Dataset.from_tensor_slices((X[ids], ids))


def own_ids():
    """Parts of very unequal length."""
    worker, workers = place()
    return np.split(IDS, [2, 9][: workers - 1])[worker]


def pieces(ids):
    return ((X[ids[i : i + 5]], ids[i : i + 5]) for i in range(0, len(ids), 5))


class Items(keras.utils.PyDataset):
    def __init__(self, ids, noise=0.0):
        super().__init__()
        self.ids, self.noise = np.random.permutation(ids), noise

    def __len__(self):
        return -(-len(self.ids) // 5)

    def __getitem__(self, index):
        x, y = list(pieces(self.ids))[index]
        return x + np.float32(self.noise * np.random.rand()), y


def from_generator(ids):
    spec = (tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int64))
    return Dataset.from_generator(lambda: pieces(ids()), output_signature=spec)


def own_file():
    path = f"part-{place()[0]}.txt"
    np.savetxt(path, own_ids(), "%d")
    ids = tf.data.TextLineDataset(path).map(lambda line: tf.strings.to_number(line, tf.int64))
    return ids.map(lambda i: (tf.gather(X, i), i)).shuffle(9).batch(5)


def distributed():
    with scope() as strategy:
        return strategy.distribute_datasets_from_function(lambda _: rows(own_ids()).batch(3))


def permuted():
    ids = np.random.permutation(IDS)
    return X[ids], ids


# Each has every row once, over all workers or on each of them.
SOURCES = {
    "arrays": lambda: (X, IDS),
    "permuted_arrays": permuted,
    "unequal_arrays": lambda: (X[own_ids()], own_ids()),
    "unseeded_shuffle": lambda: [rows().shuffle(ROWS).batch(11)],
    "shard": lambda: [rows().shard(*place()[::-1]).shuffle(9).batch(6)],
    "filter": lambda: [rows().filter(lambda _, i: i % place()[1] == place()[0]).batch(6)],
    "own_files": lambda: [own_file()],
    "random_generator": lambda: [from_generator(lambda: np.random.permutation(IDS))],
    "unequal_generators": lambda: [from_generator(own_ids)],
    "longer_on_the_chief": lambda: [
        from_generator(lambda: IDS[: ROWS if tfmulti.is_chief() else 10])
    ],
    "augmented_items": lambda: [Items(IDS, noise=0.1)],
    "sharded_items": lambda: [Items(IDS[place()[0] :: place()[1]])],
    "ours": lambda: [tfmulti.dataset((X, IDS), batch_size=11, shuffle=True)],
    "ours_one_row_a_batch": lambda: [tfmulti.dataset((X, IDS), batch_size=1)],
    "ours_from_a_stream": lambda: [tfmulti.dataset(rows().shuffle(ROWS), batch_size=11)],
    "ours_from_own_arrays": lambda: [tfmulti.dataset((X[own_ids()], own_ids()), batch_size=4)],
    "distributed": lambda: [distributed()],
}
# What the user has to say of those that come from Python code.
SETTINGS = {
    **dict.fromkeys(["random_generator", "longer_on_the_chief", "augmented_items"], "same"),
    **dict.fromkeys(["unequal_generators", "sharded_items"], "own"),
}
for name, data in SOURCES.items():
    SCENARIOS[name] = functools.partial(tallies, data, SETTINGS.get(name, "auto"))


@scenario
def unclear_items():
    return refusal(lambda: tallies(SOURCES["sharded_items"]))


@scenario
def shuffled_before_shard():
    return refusal(lambda: tallies(lambda: [rows().shuffle(9).shard(*place()[::-1]).batch(6)]))


@scenario
def own_predictions():
    model, _ = tallying()
    x = X[own_ids()]
    got = [model.predict(x, batch_size=4, verbose=0), model.predict_on_batch(x)]
    got.append(model.predict(Dataset.from_tensor_slices(x).batch(3), verbose=0))
    return got, model(x).numpy()


@scenario
def chiefs_text_and_ragged():
    """Only the chief's batches count here, so they have to travel."""
    words = tf.constant(["é" * i for i in range(ROWS)])
    ragged = tf.ragged.range(IDS)
    data = Dataset.from_tensor_slices((words, ragged, ragged.to_sparse()))
    data = data.shuffle(ROWS, seed=place()[0]).batch(11)
    with on(1, peer_timeout=240, worker_data="same")():

        @tfmulti.step
        def lengths(words, ragged, sparse):
            ones = tf.sparse.to_dense(sparse.with_values(tf.ones_like(sparse.values)))
            counts = [
                tf.strings.length(words, unit="UTF8_CHAR"),
                ragged.row_lengths(),
                tf.reduce_sum(ones, 1),
            ]
            return tf.stack([tf.cast(count, tf.float32) for count in counts], 1)

    return np.concatenate(list(lengths.over(data))), np.concatenate([lengths(*b) for b in data])


@scenario
def unseeded_weights():
    unseed()
    outside = mlp(layers.Dropout(0.3))
    with scope():
        lazy = keras.Sequential([layers.Dense(4), layers.Dropout(0.3), layers.Dense(3, "softmax")])
        assigned = mlp()
        models = [lazy, assigned, tfmulti.mirror(outside)]
    assigned.set_weights([np.random.normal(size=w.shape) for w in assigned.weights])
    for model in models:
        model.compile(sgd(), SPARSE)
        model.fit(X, LABELS, batch_size=12, verbose=0)
    return np.concatenate([np.ravel(v.numpy()) for model in models for v in model.variables])


@scenario
def decisions():
    worker, _ = place()

    class Stop(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = int(self.model.optimizer.iterations) == 5

    model = built(scope)
    rates = callbacks.LearningRateScheduler(lambda epoch: 0.25 / (1 + epoch + worker))
    model.fit(X, LABELS, **{**FIT, "epochs": 9}, callbacks=[rates, *[Stop()] * worker])
    optimizer = model.optimizer
    return int(optimizer.iterations), float(optimizer.learning_rate), model.get_weights()[0]


@scenario
def own_numbers():
    """Each worker draws a captured tensor, a constant and a Python result of its own."""
    np.random.seed(place()[0])
    return with_drawn_numbers(scope)


def with_drawn_numbers(scope):
    table, factors, shift = tf.constant(np.random.rand(6, 4), "float32"), *np.random.rand(2, 4)

    def drawn(x):
        more = tf.numpy_function(lambda: np.float32(shift), [], tf.float32)
        return x @ table * factors + tf.ensure_shape(more, [4])

    model = built(scope, lambda: mlp(layers.Lambda(drawn, output_shape=(4,))))
    model.fit(X, LABELS, **FIT)
    return model.get_weights()[0]


@scenario
def own_ops():
    with scope():
        step = tfmulti.step(lambda x: tf.sin(x) if tfmulti.is_chief() else tf.cos(x))
    return refusal(lambda: step(X))


@scenario
def chiefs_prints():
    def step(x, more):
        total = tf.reduce_sum(x)
        if tfmulti.is_chief():
            tf.print(f"printed with more={more}", tf.reduce_sum(x**2, 0) if more else total)
        return total

    with scope():
        return [float(tfmulti.step(step)(X, more)) for more in (False, True)]


@scenario
def own_padding():
    """Each worker pads its part of a batch with -1, to another length."""
    with scope() as strategy:
        ragged = Dataset.range(1, 3).map(lambda n: (tf.ones([n + 2 * place()[0]]), 0.0))
        padded = ragged.padded_batch(2, padding_values=(-1.0, 0.0)).prefetch(1)
        model = keras.Sequential([layers.Lambda(lambda x: tf.reduce_sum(x, 1))])
        model.compile(loss=lambda _, sums: sums)

    def loss(data):
        return model.evaluate(strategy.distribute_datasets_from_function(lambda _: data), verbose=0)

    return loss(padded), refusal(lambda: loss(padded.map(lambda *both: both)))


@scenario
def iterators_in_steps():
    """For each way to read: the sum of equal data, that of the chief's, and the refusal."""

    def once(batches):
        return tf.reduce_sum(next(batches))

    def to_the_end(batches):
        total = 0.0
        for batch in batches:
            total += tf.reduce_sum(batch)
        return total

    def run(function, added, **settings):
        with on(1, **settings)():
            step = tfmulti.step(function)
        try:
            return float(step(iter(Dataset.from_tensor_slices(np.float32(IDS + added)).batch(12))))
        except tf.errors.OpError as error:
            return error.message

    own = place()[0]
    return [(run(f, 0), run(f, own, worker_data="same"), run(f, own)) for f in (once, to_the_end)]


@scenario
def different_paths():
    model, _ = tallying()
    if tfmulti.is_chief():
        return refusal(lambda: model.evaluate(X, IDS, verbose=0))
    return refusal(lambda: model.predict(X, verbose=0))


@scenario
def unequal_devices():
    return refusal(on(1 + tfmulti.is_chief())().__enter__)


@scenario
def files():
    """Each worker has its own folder, as on machines that share no disk."""
    own = Path(f"files-{place()[0]}")
    own.mkdir()
    model = built(scope)
    best = callbacks.ModelCheckpoint(own / "best/{epoch}.keras", "loss", save_best_only=True)
    others = [
        callbacks.CSVLogger(own / "log.csv"),
        callbacks.BackupAndRestore(own / "backup", delete_checkpoint=False),
    ]
    if importlib.util.find_spec("tensorboard"):
        others.append(callbacks.TensorBoard(own / "board"))
    model.fit(X, LABELS, **{**FIT, "verbose": 2}, callbacks=[best, *others])
    model.save(own / "model.keras")
    np.testing.assert_equal(
        keras.saving.load_model(own / "best/2.keras").get_weights(), model.get_weights()
    )
    unshared = keras.saving.load_model(own / "model.keras")
    np.testing.assert_equal(unshared.get_weights(), model.get_weights())
    model.save_weights(own / "model.weights.h5")
    unshared.set_weights([0 * weight for weight in model.get_weights()])
    unshared.load_weights(own / "model.weights.h5")
    np.testing.assert_equal(unshared.get_weights(), model.get_weights())
    if tfmulti.is_chief():
        model.save(own / "alone.keras")
    model.evaluate(X, LABELS, verbose=0)
    model.save("shared.keras")
    loaded = keras.saving.load_model("shared.keras")
    return tfmulti.is_chief(), best.best, loaded.get_weights()[0], model.get_weights()[0]


def once(name):
    """True in the first attempt that asks."""
    first = not Path(name).exists()
    Path(name).touch()
    return first


def training(name, faults=()):
    model = built(scope, lambda: mlp(layers.Dropout(0.3)), lambda: keras.optimizers.Adam(0.01))
    data = Dataset.from_tensor_slices((X, LABELS)).shuffle(ROWS).repeat().batch(6)
    backup = callbacks.BackupAndRestore(f"{name}-{place()[0]}")
    history = model.fit(data, epochs=5, steps_per_epoch=3, verbose=0, callbacks=[backup, *faults])
    return history.epoch, np.concatenate([np.ravel(w) for w in model.get_weights()])


@scenario
def uninterrupted():
    return training("uninterrupted")


@scenario
def killed():
    """Worker 1 dies in the middle of epoch 2, and later the chief while it saves epoch 4."""
    die = functools.partial(os.kill, os.getpid(), signal.SIGKILL)

    class Faults(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            steps = int(self.model.optimizer.iterations)
            if steps == 5 and place()[0] == 1 and once("first fault"):
                die()
            if steps == 11 and tfmulti.is_chief() and once("second fault"):
                self.model.layers[-1].save_own_variables = lambda store: die()

    return training("killed", [Faults()])


def fail_with(fault, moment="on_epoch_begin"):
    """The last worker has the fault, and the others report what they were told."""
    worker, workers = place()
    model = built(on(1, peer_timeout=240))
    model.fit(X, LABELS, **FIT)
    on(1, peer_timeout=8)().__enter__()
    broken = callbacks.LambdaCallback(**{moment: lambda *_, **__: fault()})
    return refusal(
        lambda: model.fit(X, LABELS, **FIT, callbacks=[broken] if worker == workers - 1 else [])
    )


@scenario
def stuck():
    def wait_for_the_others():
        while len(list(Path().glob("stuck.*.pickle"))) < place()[1] - 1:
            time.sleep(0.1)

    return fail_with(wait_for_the_others, "on_train_batch_begin")  # the others are inside a step


@scenario
def lost():
    return fail_with(lambda: os.kill(os.getpid(), signal.SIGKILL))


@scenario
def frozen():
    return fail_with(lambda: os.kill(os.getpid(), signal.SIGSTOP))


@scenario
def ended():
    return fail_with(sys.exit)


def caught(name, action):
    """The last worker catches an error of its own. Returns what each is told, and told next."""
    worker, workers = place()
    model = built(scope)
    model.fit(X, LABELS, **FIT)
    if worker < workers - 1:
        told = refusal(lambda: action(model, False))
    else:
        with contextlib.suppress(ValueError, tf.errors.OpError):
            action(model, True)
        told = None
        if name.endswith("idling"):
            eventually(Path(f"{name}.0.pickle").exists, 600)
    return told, refusal(lambda: model.fit(X, LABELS, **FIT))


def fail(really=True):
    if really:
        raise ValueError("no such label: é")
    return np.float32(0)


def in_a_callback(model, fails, moment="on_train_batch_end"):
    broken = callbacks.LambdaCallback(**{moment: lambda *_, **__: fail(fails)})
    model.fit(X, LABELS, **FIT, callbacks=[broken])


def in_the_data(model, fails):
    def batches():
        for number in range(100):
            fail(fails and number == 50)
            yield X, LABELS

    model.fit(batches(), verbose=0, shuffle=False)


def in_a_step(model, fails):
    """Only the last worker's slice has the bad label."""
    model.evaluate(X, np.append(LABELS[:-1], 7), verbose=0)


def in_the_block(model, fails):
    with scope():
        fail(fails)
        mlp()


def in_a_loop(model, fails):
    """This error passes through no code of tfmulti."""
    with scope():
        step = tfmulti.step(tf.reduce_sum)
    for number, _ in enumerate(step.over(tfmulti.dataset(X, batch_size=4))):
        fail(fails and number == 1)


CAUGHT = {
    "callback_then_idling": in_a_callback,
    "callback_then_fit": functools.partial(in_a_callback, moment="on_epoch_end"),
    "data_then_idling": in_the_data,
    "step_then_fit": in_a_step,
    "block_then_idling": in_the_block,
    "loop_then_fit": in_a_loop,
}
SCENARIOS.update({name: functools.partial(caught, name, act) for name, act in CAUGHT.items()})


@scenario
def harmless_errors():
    """Errors that leave no worker waiting: the same one on all, and one after the last step."""
    model = built(scope)
    with contextlib.suppress(ValueError):
        in_a_callback(model, True)
    late = callbacks.LambdaCallback()
    late.on_test_end = lambda _: fail(tfmulti.is_chief())
    with contextlib.suppress(ValueError):
        model.evaluate(X, LABELS, verbose=0, callbacks=[late])
    return trained(scope)


@scenario
def failed_save():
    model, _ = tallying()
    try:
        model.save("no such folder/model.keras")
    except OSError as error:
        return error.errno, str(error), model.evaluate(X, IDS, verbose=0)


def with_backup(scope, folder, *more):
    model = built(scope, optimizer=lambda: keras.optimizers.Adam(0.01))
    backup = callbacks.BackupAndRestore(str(folder))
    history = model.fit(X, LABELS, **{**FIT, "epochs": 4}, callbacks=[backup, *more])
    return history.epoch, result(model)


@scenario
def cut_off():
    """The test unplugs a host when the third epoch begins."""

    def pause(epoch, _):
        if epoch == 2:
            Path("waiting").touch()
            eventually(Path("unplugged").exists, 600)
            peers.program().watch.timeout = 6

    with_backup(scope, "../backup", callbacks.LambdaCallback(on_epoch_begin=pause))


@scenario
def restarted():
    return with_backup(scope, "../backup")


@scenario
def order():
    """Pairs of what came back and what should have."""
    worker, workers = place()
    x = np.random.default_rng(0).normal(size=(2 * workers + 5, 4)).astype("float32")
    words, model = tf.strings.as_string(tf.range(len(x))), built(scope)
    with scope() as strategy:
        sums = tfmulti.step(lambda x: tf.cumsum(x))
        texts = tfmulti.step(lambda words: tf.reverse(words, [0]))
    own = strategy.run(lambda: tf.fill([2, 1 + worker % 3], worker))
    everyone = [[each for each in range(workers) for _ in range(1 + each % 3)]] * 2

    def all_gather(own):
        return tf.distribute.get_replica_context().all_gather(tf.cast(own, tf.float32), 1)

    return {
        "predict": (model.predict(x, batch_size=len(x) - 3, verbose=0), model(x).numpy()),
        "own predict": (model.predict(x + worker, verbose=0), model(x + worker).numpy()),
        "a gather in a step": (sums(x).numpy(), x.cumsum(0)),
        "text": (tf.strings.to_number(texts(words)).numpy(), np.arange(len(x))[::-1]),
        "strategy.gather": (strategy.gather(own, 1).numpy(), everyone),
        "all_gather": (tf.function(lambda: strategy.run(all_gather, (own,)))().numpy(), everyone),
    }


@scenario
def large_variable():
    length = 2**21 + 1
    start = keras.initializers.Constant(1.0 + place()[0])
    with scope():
        table = layers.Embedding(length, 256, embeddings_initializer=start)
        model = keras.Sequential([keras.Input((), dtype="int32"), table])
        model.compile(sgd(), lambda _, rows: 2 * rows[:, -1])
    model.fit(np.array([0, length - 1]), np.zeros(2), verbose=0)
    return model(np.array([0, length // 2, length - 1])).numpy()[:, -1]


def run(name):
    """A name such as `uneven@2` is a conformance case on that many devices of each worker."""
    if "@" not in name:
        return SCENARIOS[name]()
    case, devices = name.split("@")
    with mock.patch.dict(os.environ, TFMULTI_REHEARSE=str(devices != "1")):
        return {key: np.asarray(value) for key, value in CASES[case](on(int(devices))).items()}


def main(folder, *names, run=run):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
    with scope():
        pass
    for name in names:
        print(f"scenario {name}")
        pickled = pickle.dumps(run(name))
        kit.write_whole(Path(folder, f"{name}.{place()[0]}.pickle"), pickled)


if __name__ == "__main__":
    main(*sys.argv[1:])
