"""The workers of test_worker_data.py: `python -m tests.multiworker.inputs FOLDER NAME...`.

Each has a working directory of its own, as on machines that share no disk.
"""

import functools
import os
import random
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfmulti
from tests.multiworker import scenarios
from tests.multiworker.scenarios import (
    IDS,
    ROWS,
    Items,
    from_generator,
    pieces,
    place,
    refusal,
    rows,
    tallying,
)
from tests.training.kit import X, on

Dataset = tf.data.Dataset
AT_THE_START = random.random(), np.random.rand(), hash("word")
WORDS = [f"w{number}" for number in IDS]


def scope(setting="auto"):
    return on(1, peer_timeout=240, worker_data=setting)()


def own():
    return IDS[place()[0] :: place()[1]]


def own_rng():
    return np.random.default_rng(place()[0])


def split():
    """What `train_test_split` gives with a generator that the workers do not share."""
    return own_rng().permutation(IDS)[:18]


def arrays(ids):
    return X[ids], ids


def example(number):
    return tf.gather(X, number), number


def written(ids, names=IDS, folder="files"):
    """A file for each id."""
    Path(folder).mkdir(exist_ok=True)
    paths = [f"{folder}/{name}" for name in names[: len(ids)]]
    for path, number in zip(paths, ids, strict=True):
        Path(path).write_text(f"{number:03}\n")
    return np.array(paths)


def parsed(text):
    return example(tf.strings.to_number(tf.strings.strip(text), tf.int64))


def read(path):
    return parsed(tf.io.read_file(path))


def opened(path):
    number = tf.numpy_function(
        lambda path: np.int64(Path(path.decode()).read_text()), [path], tf.int64
    )
    return example(tf.ensure_shape(number, []))


def by_number(ids):
    """Python opens files that the pipeline does not name. All workers have as many."""
    written(ids)
    return tfmulti.dataset(
        IDS[: len(ids)], batch_size=4, parse=lambda at: opened("files/" + tf.as_string(at))
    )


def named(paths):
    return Dataset.from_tensor_slices(paths).map(read).batch(5)


def lines(ids):
    np.savetxt("lines.txt", ids, "%03d")
    return tf.data.TextLineDataset("lines.txt").map(parsed).batch(5)


def looked_up():
    """Only the chief's table gives each word its number."""
    lookup = layers.StringLookup(vocabulary=WORDS[:: 1 if tfmulti.is_chief() else -1])
    return Dataset.from_tensor_slices(WORDS).batch(5).map(lambda w: example(lookup(w) - 1))


def distributed(data):
    return tf.distribute.get_strategy().experimental_distribute_dataset(data)


def endless():
    while True:
        yield from pieces(np.random.permutation(IDS))


class InOrder(Items):
    def __init__(self, ids):
        super().__init__(ids)
        self.ids = ids


EVEN, ODD = IDS[:22:2], IDS[1::2]
ONCE, CHIEFS = np.ones(ROWS), np.isin(IDS, EVEN) * 1
OF_22 = (IDS < 22) * 1


def half():
    return EVEN if tfmulti.is_chief() else ODD


# The arguments of `fit` and `evaluate`, and for each setting the tally or some words of the error.
INPUTS = {
    "equal_arrays": (lambda: arrays(IDS), {"same": ONCE, "own": 2 * ONCE}),
    "own_arrays": (lambda: arrays(half()), {"auto": OF_22, "same": CHIEFS, "own": OF_22}),
    "global_split": (lambda: arrays(np.random.permutation(IDS)), {"auto": ONCE}),
    "own_split": (lambda: arrays(split()), {"auto": "also on another worker"}),
    "own_encoding": (lambda: (X + place()[0], IDS), {"auto": "encoded", "same": ONCE}),
    "equal_round_of_weights": (
        lambda: [Dataset.from_tensor_slices((*arrays(half()), IDS[:11] % 2 + 1.0)).batch(5)],
        {"auto": OF_22},
    ),
    "own_split_dataset": (lambda: [rows(split()).batch(5)], {"auto": "also on another worker"}),
    "own_split_ours": (
        lambda: [tfmulti.dataset(arrays(split()), batch_size=5)],
        {"auto": "also on another worker"},
    ),
    "own_zip": (
        lambda: [Dataset.zip(tuple(map(Dataset.from_tensor_slices, arrays(own())))).batch(5)],
        {"auto": ONCE},
    ),
    "common_part": (
        lambda: [rows(own()).concatenate(rows(IDS[:2])).batch(5)],
        {"auto": "only some of the datasets"},
    ),
    "own_range": (
        lambda: [Dataset.range(place()[0], ROWS, 2).map(example).batch(5)],
        {"auto": ONCE},
    ),
    "skip_and_take": (lambda: [rows().skip(12 * place()[0]).take(12).batch(5)], {"auto": ONCE}),
    "overlapping_takes": (lambda: [rows().take(9 + place()[0]).batch(5)], {"auto": "`take`"}),
    "numbered_filter": (
        lambda: [
            rows()
            .enumerate()
            .filter(lambda at, _: at % 2 == place()[0])
            .map(lambda _, row: row)
            .batch(5)
        ],
        {"auto": ONCE},
    ),
    "own_mask": (
        lambda: [rows().filter(lambda _, i: tf.gather(np.isin(IDS, half()), i)).batch(5)],
        {"auto": "`filter`", "own": OF_22},
    ),
    "own_offset": (
        lambda: [Dataset.range(11).map(lambda i: example(2 * i + place()[0])).batch(5)],
        {"auto": "`map`", "same": CHIEFS, "own": OF_22},
    ),
    "shuffled_shard": (
        lambda: [rows().shuffle(9).shard(2, place()[0]).batch(5)],
        {"auto": "shuffled before", "own": "shuffled before"},
    ),
    "seeded_shard": (
        lambda: [rows().shuffle(9, seed=1).shard(2, place()[0]).batch(5)],
        {"auto": ONCE},
    ),
    "reordered_shard": (
        lambda: [rows(own_rng().permutation(IDS)).shard(2, place()[0]).batch(5)],
        {"auto": "another order"},
    ),
    "generator_shard": (
        lambda: [from_generator(lambda: IDS).shard(2, place()[0])],
        {"auto": ONCE},
    ),
    "random_map": (
        lambda: [rows().map(lambda x, y: (x + tf.random.normal([4]), y)).shuffle(9).batch(5)],
        {"auto": ONCE},
    ),
    "random_layer": (
        lambda: [
            rows()
            .batch(5)
            .map(functools.partial(noisy, layers.RandomBrightness(0.1, seed=place()[0])))
        ],
        {"auto": ONCE},
    ),
    "shuffled_then_python": (
        lambda: [
            Dataset.range(ROWS)
            .shuffle(9)
            .map(lambda i: example(tf.ensure_shape(tf.numpy_function(np.abs, [i], tf.int64), [])))
            .batch(5)
        ],
        {"auto": ONCE},
    ),
    "augmented_items": (lambda: [Items(IDS, noise=0.1)], {"auto": ONCE}),
    "own_items": (lambda: [Items(half())], {"auto": "Python code", "same": CHIEFS, "own": OF_22}),
    "longer_items": (lambda: [InOrder(IDS[: 10 + 13 * place()[0]])], {"auto": "other numbers of"}),
    "own_generator": (
        lambda: [from_generator(half)],
        {"auto": "first batches", "same": CHIEFS, "own": OF_22},
    ),
    "unnamed_copies": (lambda: [by_number(IDS)], {"auto": ONCE}),
    "unnamed_files": (
        lambda: [by_number(half())],
        {"auto": "through Python", "same": CHIEFS, "own": OF_22},
    ),
    "named_copies": (
        lambda: [tfmulti.dataset(written(IDS), batch_size=4, parse=opened)],
        {"auto": ONCE},
    ),
    "named_files": (
        lambda: [tfmulti.dataset(written(half()), batch_size=4, parse=opened)],
        {"auto": OF_22, "same": CHIEFS},
    ),
    "copies_elsewhere": (lambda: [named(written(IDS, folder=f"at-{place()[0]}"))], {"auto": ONCE}),
    "listed_in_own_order": (lambda: [named(own_rng().permutation(written(IDS)))], {"auto": ONCE}),
    "split_files": (lambda: [named(written(IDS)[split()])], {"auto": "files are also on another"}),
    "lines_in_own_order": (lambda: [lines(own_rng().permutation(IDS))], {"auto": ONCE}),
    "own_lines": (lambda: [lines(half())], {"auto": OF_22, "same": CHIEFS}),
    "own_distributed": (lambda: [distributed(rows(own()).batch(4))], {"auto": ONCE, "own": ONCE}),
    "shuffled_distributed": (
        lambda: [distributed(rows().shuffle(ROWS, seed=place()[0]).batch(4))],
        {"auto": ONCE},
    ),
    "own_table": (lambda: [looked_up()], {"auto": "look-up", "same": ONCE, "own": "look-up"}),
}


def noisy(layer, x, y):
    return layer(x[:, :, None, None])[:, :, 0, 0], y


def tally(name, setting):
    """The tallies of `fit`, its validation and `evaluate`, or an error and the steps before it."""
    model, metric = tallying(setting)
    data, steps, seen = INPUTS[name][0], int(model.optimizer.iterations), []
    tf.random.set_seed(None)
    note = keras.callbacks.LambdaCallback()
    note.on_test_begin = note.on_test_end = lambda _: seen.append(metric.counts.numpy())

    def held_out():
        given = data()
        return given if len(given) > 1 else given[0]

    with scope(setting):
        try:
            model.fit(*data(), validation_data=held_out(), epochs=2, verbose=0, callbacks=[note])
            model.evaluate(*data(), verbose=0)
        except tfmulti.Error as error:
            told = [str(error), refusal(lambda: model.evaluate(*data(), verbose=0))]
            told += [refusal(lambda: model.fit(X, IDS, validation_data=held_out(), verbose=0))]
            return told, int(model.optimizer.iterations) - steps
    return [*seen, metric.counts.numpy()], None


def over(name, setting):
    with scope(setting):
        seen = tf.Variable(tf.zeros(ROWS))
        count = tfmulti.step(
            lambda _, ids: seen.assign_add(tf.reduce_sum(tf.one_hot(ids, ROWS), 0))
        )
    told = refusal(lambda: list(count.over(*INPUTS[name][0]())))
    return told, seen.numpy()


def calls(setting):
    """The tallies of calls with own batches of 12 and 11 examples, or the errors."""
    model, metric = tallying(setting)
    with scope(setting):
        count = tfmulti.step(
            lambda ones, ids, scale: (
                scale * ones[0] @ tf.ones((2, 1)) * tf.reduce_sum(tf.one_hot(ids, ROWS), 0)
            )
        )

    def on_batch(call):
        model.reset_metrics()
        call(*arrays(own()))
        return metric.counts.numpy()

    actions = [
        functools.partial(on_batch, each) for each in (model.train_on_batch, model.test_on_batch)
    ]
    actions.append(lambda: count(tf.ones((3, 1, 2)), own(), tf.constant(0.5)).numpy()[0])
    results = []
    for action in actions:
        try:
            results.append(action())
        except tfmulti.Error as error:
            results.append(str(error))
    return results


def one_batch(devices):
    """Own batches of several lengths, and then of other widths."""
    with on(int(devices), peer_timeout=240, worker_data="own")():
        sums = tfmulti.step(lambda x: tf.cumsum(x))
    parts = [np.split(X, [edge])[place()[0]] for edge in (12, 1, 0, 22)]
    return [sums(part).numpy() for part in parts], refusal(lambda: sums(X[:, : 2 + place()[0]]))


def predictions(setting):
    model, _ = tallying(setting)
    x = X[own()]
    generator = (batch[:1] for batch in pieces(own()))
    got = [model.predict(given, verbose=0) for given in (x, generator, InOrder(own()))]
    return [*got, model.predict_on_batch(x)], model(x).numpy()


def later():
    """The third batches differ."""
    model, _ = tallying()
    steps, ids = int(model.optimizer.iterations), np.append(IDS[:10], own())
    told = refusal(lambda: model.fit(pieces(ids[:20]), verbose=0))
    return told, int(model.optimizer.iterations) - steps


def drawing_generators():
    """Two generators share the global random state, and neither is read to its end."""
    model, metric = tallying()
    with scope():
        for _ in range(2):
            steps = {"steps_per_epoch": 3, "validation_steps": 5}
            model.fit(endless(), validation_data=endless(), epochs=3, verbose=0, **steps)
    return metric.counts.numpy().sum()


def shuffled_loop():
    tf.random.set_seed(None)
    with scope():
        total = tfmulti.step(lambda _, ids: ids + 0)
    data = rows().shuffle(ROWS).batch(5)
    return [np.concatenate([total(*batch) for batch in data]) for _ in range(2)]


def draws():
    keras.utils.set_random_seed(place()[0])
    keras.random.normal([1])
    with scope():
        drawn = (
            random.random(),
            np.random.rand(),
            float(keras.random.normal([])),
            float(tf.random.normal([])),
        )
    tf.random.set_seed(None)
    return AT_THE_START, drawn


def vocabularies():
    words = WORDS[:: 1 if tfmulti.is_chief() else -1]
    data = Dataset.from_tensor_slices((WORDS, IDS)).batch(5)

    def model(**options):
        with scope():
            stack = [layers.StringLookup(vocabulary=words), layers.Embedding(ROWS + 1, 1)]
            made = keras.Sequential([keras.Input((), dtype="string"), *stack])
            made.compile("sgd", "mse", **options)
        return made

    table = layers.StringLookup(vocabulary=words)
    mapped = tfmulti.map_on_device(data, lambda texts, ids: (table(texts), ids))
    return [
        refusal(lambda: model().fit(data, verbose=0)),
        refusal(lambda: model(run_eagerly=True).fit(data, verbose=0)),
        refusal(lambda: model().predict_on_batch(tf.constant(WORDS))),
        refusal(lambda: tfmulti.step(lambda texts: texts[:, None] == words)(tf.constant(WORDS))),
        refusal(lambda: list(tfmulti.step(lambda ids, _: ids).over(mapped))),
    ]


def own_folders():
    """Each worker names the folder after itself, as a clock would. The first epoch is the best."""
    model, _ = tallying()
    weights = []
    keep = functools.partial(keras.callbacks.ModelCheckpoint, save_weights_only=True)
    folder = Path(f"../run-{place()[0]}")
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(age=epoch)),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: weights.append(model.get_weights())),
        keep(folder / "best.weights.h5", "age", mode="min", save_best_only=True),
        keep(folder / "{epoch}.weights.h5"),
    ]
    model.fit(X, IDS, epochs=3, verbose=0, callbacks=callbacks)
    model.save_weights(folder / "final.weights.h5")
    loaded = []
    for name in ("best", "3", "final"):
        model.load_weights(folder / f"{name}.weights.h5")
        loaded.append(model.get_weights())
    return loaded, [weights[0], weights[2], weights[2]], folder.exists()


def disagreeing():
    return refusal(scope("own" if tfmulti.is_chief() else "same").__enter__)


def run(name):
    function, *arguments = name.split("-")
    return globals()[function](*arguments)


if __name__ == "__main__":
    Path(sys.argv[1], str(place()[0])).mkdir()
    os.chdir(Path(sys.argv[1], str(place()[0])))
    scenarios.main(*sys.argv[1:], run=run)
