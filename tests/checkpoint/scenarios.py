"""What the workers of test_workers.py run: `python -m tests.checkpoint.scenarios FOLDER NAME...`.

Each worker has a working directory of its own, as on machines that share no disk.
"""

import json
import logging
import os
import pickle
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

import tfmulti
from tests.checkpoint import kit
from tests.training.kit import ROWS, built, on
from tfmulti.checkpoint import preemption

WORKER = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {}).get("index", 0)
STEP, HERE, COUNT = "on_train_batch_end", Path(), 32
scope = on(1, peer_timeout=240)
Dataset = tf.data.Dataset


def resumed(data, how="step"):
    """Worker 1 alone gets a signal, and the run is resumed by new models."""

    def make():
        sharded = how in ("optimizer", "weights")
        return kit.wide(on(1, shard=how)) if sharded else kit.model_in(scope)

    given = {"x": kit.rows().shard(2, WORKER).batch(6)} if data == "shard" else data
    stop = kit.At("on_test_batch_begin", 2) if how == "validation" else kit.At(STEP, 7)
    more = {"validation_data": kit.rows().batch(ROWS)} if how == "validation" else {}
    want = make()
    kit.fit(want, HERE, given, **more)
    with mock.patch.object(preemption, "_MOST_STEPS", 1):  # or the step would depend on the clock
        code = kit.fit(stopped := make(), HERE, given, *[stop] * WORKER, **more)
    found = code, int(stopped.optimizer.iterations), Path("backup").exists()
    kit.fit(model := make(), HERE, given, **more)
    return found, kit.outcome(model), kit.outcome(want, 1)


def parse(text):
    return tf.strings.to_number(text, tf.int32)


def by_number(at):
    return parse(tf.io.read_file("texts/" + tf.strings.as_string(at)))


SOURCES = {
    "records": lambda: tf.data.TFRecordDataset("train.tfrecord").map(parse).batch(4),
    "ours": lambda: tfmulti.dataset("train*.tfrecord", batch_size=4, parse=parse, shuffle=True),
    "listed": lambda: (
        Dataset.list_files("train*.tfrecord")
        .interleave(tf.data.TFRecordDataset)
        .map(parse)
        .batch(4)
    ),
    "lines": lambda: tf.data.TextLineDataset("train.txt").shuffle(9).map(parse).batch(4),
    "images": lambda: tfmulti.dataset(
        "images", batch_size=4, image_size=1, parse=lambda x, _: tf.cast(x[0, 0, 0], tf.int32)
    ),
    "mapped": lambda: tfmulti.dataset(
        np.array([f"texts/{at}" for at in range(COUNT)]),
        batch_size=4,
        parse=lambda name: parse(tf.io.read_file(name)),
    ),
    "computed": lambda: Dataset.range(COUNT).map(by_number).batch(4),
    "computed_by_ours": lambda: tfmulti.dataset(np.arange(COUNT), batch_size=4, parse=by_number),
}


def copies(source, content):
    """How often an epoch has each number, from files of one name and size on all workers."""
    numbers = range(COUNT * WORKER if content == "other" else 0, 2 * COUNT)[:COUNT]
    Path("train.txt").write_text("".join(f"{each:03}\n" for each in numbers))
    for folder in "images/a", "texts":
        Path(folder).mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter("train.tfrecord") as writer:
        for at, each in enumerate(numbers):
            writer.write(b"%03d" % each)
            Path(f"texts/{at}").write_text(f"{each:03}")
            Image.new("L", (1, 1), each).save(f"images/a/{at}.bmp")
    with scope():
        seen = tf.Variable(tf.zeros(2 * COUNT))

        @tfmulti.step
        def count(batch):
            seen.assign_add(tf.reduce_sum(tf.one_hot(batch, 2 * COUNT), 0))

    try:
        list(count.over(SOURCES[source]()))
    except tfmulti.Error as error:
        return str(error)
    return seen.numpy().tolist()


def subsets():
    """With no seed, and a global one that differs."""
    keras.utils.set_random_seed(WORKER)
    split = {"validation_split": 0.25, "subset": "both", "shuffle": True}
    pair = tfmulti.dataset(np.arange(COUNT), batch_size=COUNT, **split)
    return [sorted(next(each.as_numpy_iterator())) for each in pair]


def endless():
    """Trains until the test sends a signal."""
    model = built(scope, metrics=["accuracy"])
    backup = keras.callbacks.BackupAndRestore("backup")
    tells = kit.At(STEP, 2, lambda: print("is training"))
    model.fit(kit.ours(seed=1), epochs=10**6, verbose=0, callbacks=[backup, tells], shuffle=False)


def main(folder, *names):
    own, said = Path(folder, str(WORKER)), []
    own.mkdir()
    os.chdir(own)
    with scope():
        pass
    logging.getLogger("tfmulti").addFilter(lambda record: said.append(record.getMessage()) or True)
    for name in names:
        print(f"scenario {name}")
        said.clear()
        function, *arguments = name.split("-")
        result = globals()[function](*arguments), "\n".join(said)
        Path(folder, f"{name}.{WORKER}.pickle").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
