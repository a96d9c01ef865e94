"""A loop of the user's own that saves and resumes, and scenarios with it for real workers."""

import contextlib
import functools
import itertools
import os
import pickle
import re
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tfmulti
from tests.multiworker import kit
from tests.multiworker.scenarios import place, refusal
from tests.training.kit import on, plain
from tfmulti.checkpoint import preempted
from tfmulti.multiworker import peers

X = np.random.default_rng(0).normal(size=(11, 128)).astype("float32")
ROWS = np.arange(11)
STEPS = 14  # of 3 in a pass, the last of which is short
Dataset = tf.data.Dataset

DATA = {
    "ours": lambda: tfmulti.dataset((X, ROWS), batch_size=4, shuffle=True, seed=1),
    "cached": lambda: tfmulti.dataset((X, ROWS), batch_size=4, shuffle=True, seed=1, cache=True),
    "stock": lambda: Dataset.from_tensor_slices((X, ROWS)).shuffle(11, seed=1).batch(4),
    # TensorFlow's own checkpoint of "stock" lacks the next orders once its shuffle has run out.
    "stream": lambda: Dataset.from_tensor_slices((X, ROWS)).repeat().shuffle(9, seed=1).batch(4),
}


class Loop:
    """`how` is "next" for an endless iterator, "over" for a pass at a time, or "over_endless"."""

    def __init__(self, scope, folder, data="ours", how="next", seed=0, **managing):
        keras.utils.set_random_seed(seed)
        with scope():
            self.model = keras.Sequential([keras.Input((128,)), keras.layers.Dense(128)])
            self.optimizer, self.mean = keras.optimizers.Adam(0.01), keras.metrics.Mean()
            self.steps = tf.Variable(0, dtype=tf.int64)
        self.train, self.how = tfmulti.step(self._train), how
        tf.random.set_seed(0)  # which a shuffle mixes with its own
        options = tf.data.Options()
        options.autotune.enabled = False  # freeing an iterator would wait for its tuner to wake
        self.data = (DATA[data]() if isinstance(data, str) else data).with_options(options)
        if scope is plain:
            self.train.group = lambda: None
        held = {name: vars(self)[name] for name in ("model", "optimizer", "steps")}
        held["mean"] = self.mean.variables
        self.checkpoint = tf.train.Checkpoint(**held, batches=self._start())
        self.manager = tf.train.CheckpointManager(self.checkpoint, folder, 2, **managing)

    @tf.autograph.experimental.do_not_convert  # which would take most of the time
    def _train(self, x, rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self.model(x) - 1))
        weights = self.model.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        self.mean.update_state(loss)
        self.steps.assign_add(1)
        return rows

    def _start(self):
        data = self.data if self.how == "over" else self.data.repeat()
        return iter(data) if self.how == "next" else self.train.over(data)

    def step(self):
        """Returns the rows that it trained on."""
        if self.how == "next":
            return self.train(*next(self.checkpoint.batches)).numpy().tolist()
        for rows in self.checkpoint.batches:
            return rows.numpy().tolist()
        self.checkpoint.batches = self._start()
        return self.step()

    def run(self, until=STEPS):
        return [self.step() for _ in range(int(self.steps), until)]

    def state(self):
        held = [*self.model.weights, *self.optimizer.variables, *self.mean.variables]
        return {number: variable.numpy() for number, variable in enumerate(held)}


def resumed(first, second, folder, data, how, stop=7, save=lambda loop: loop.manager.save()):
    """The rows and the last state of a run that stops and resumes."""
    loop = Loop(first, folder, data, how)
    rows = loop.run(stop)
    save(loop)
    loop = Loop(second, folder, data, how, seed=1)
    if loop.manager.latest_checkpoint:
        loop.checkpoint.restore(loop.manager.latest_checkpoint)
    return rows + loop.run(), loop.state()


@functools.cache
def uninterrupted(data):
    loop = Loop(plain, "unused", data)
    return loop.run(), loop.state()


def by_chief(loop):
    if tfmulti.is_chief():
        loop.manager.save()


def barrier():
    tfmulti.broadcast(None)


def listing(folder):
    barrier()
    return sorted(os.listdir(folder)) if os.path.exists(folder) else None


@contextlib.contextmanager
def own_disk():
    os.makedirs(folder := f"disk-{place()[0]}", exist_ok=True)
    usual = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(usual)


def resuming(data, how, shard, saver, disk):
    scope, folder = on(1, shard=shard), "-".join([data, how, shard, saver, disk])
    with own_disk() if disk == "unshared" else contextlib.nullcontext():
        save = by_chief if saver == "chief" else lambda loop: loop.manager.save()
        return resumed(scope, scope, folder, data, how, save=save), listing(folder)


def from_one_process(data, how):
    loop = Loop(on(1), f"one-{data}-{how}", data, how, seed=1)
    loop.manager.restore_or_initialize()
    return loop.run(), loop.state()


def many_saves():
    """With no step between them, so that nothing else keeps the workers together."""
    loop, paths = Loop(on(1), "many"), []
    for _ in range(12):
        paths.append(loop.manager.save())
        time.sleep(0.02 * place()[0])
        tf.train.load_checkpoint(paths[-1])
    by_chief(loop)
    loop.step()
    paths += [loop.manager.save(), loop.checkpoint.save("bare/a"), loop.checkpoint.write("bare/b")]
    paths += [tf.train.latest_checkpoint("bare"), *loop.manager.checkpoints]
    return paths, listing("many")


def interval():
    with on(1)():  # the job's first scope must come before its first op
        pass
    counter = tf.Variable(0)
    loop = Loop(on(1), "interval", step_counter=counter, checkpoint_interval=3)
    paths = []
    for _ in range(5):
        counter.assign_add(1)
        paths.append(loop.manager.save())
    return [*paths, *(loop.manager.save(check_interval=False) for _ in range(2))]


def in_the_block():
    """Also with a folder for each worker, and with a save that would not wait for its files."""
    loop = Loop(on(1), f"block-{place()[0]}")
    with on(1)():
        by_chief(loop)
        loop.step()
        path = loop.manager.save(options=tf.train.CheckpointOptions(enable_async=True))
        before = loop.state()
        loop.step()
        loop.checkpoint.restore(path).assert_consumed()
    return path, before, loop.state()


def alone():
    """Only the other worker saves, and then only the chief restores."""
    loop = Loop(on(1), "alone", how="over_endless")
    batch = X[:4], ROWS[:4]
    path = None if tfmulti.is_chief() else loop.manager.save()
    loop.train(*batch)
    loop.manager.save()
    loop.train(*batch)
    second = loop.state()
    if tfmulti.is_chief():
        loop.manager.restore_or_initialize()
    loop.train(*batch)
    return path, second, loop.state()


def failing():
    Path("a file").touch()
    checkpoint, found = tf.train.Checkpoint(v=tf.Variable(1.0)), []
    for call in (checkpoint.save, checkpoint.restore):
        try:
            call("a file/ckpt")
        except tf.errors.OpError as error:
            found.append(type(error).__name__)
    return found


def own_data():
    def data():
        return Dataset.from_tensor_slices((X, ROWS)).shard(2, place()[0]).shuffle(6, 1).batch(2)

    scope = on(1, worker_data="own")
    whole, first = (Loop(scope, "own", data().take(2)) for _ in range(2))
    rows = []
    for until in (1, 2, 3):
        rows += first.run(until)
        first.manager.save()
    second = Loop(scope, "own", data().take(2))
    second.manager.restore_or_initialize()
    return rows + second.run(6), whole.run(6), listing("own")


def replicas_metric():
    with on(1)() as strategy:
        total = keras.metrics.Sum()
    strategy.run(lambda: total.update_state(1.0 + place()[0]))
    path = tf.train.Checkpoint(total=total.variables).save("metric/ckpt")
    [name] = [name for name, _ in tf.train.list_variables(path) if name.startswith("total")]
    return float(tf.train.load_variable(path, name))


def broadcasting():
    own = {"worker": (place()[0], Path("a")), "array": np.full(300, place()[0])}
    got = tfmulti.broadcast(own)
    return got["worker"], got["array"].sum(), refusal(lambda: tfmulti.broadcast(lambda: 0))


def signalled():
    """The chief has also asked once alone."""
    loop = Loop(on(1), "signalled", how="over")
    if tfmulti.is_chief():
        tfmulti.preempted()
    while not tfmulti.preempted():
        loop.step()
        if int(loop.steps) == 5 and place()[0] == 1:
            os.kill(os.getpid(), signal.SIGTERM)
    barrier()
    preempted._watch.notices.answer()
    preempted._watch.agreed = 0
    peers.stopping().__init__(peers.program().watch, place()[1])
    barrier()
    return int(loop.steps)


def endless():
    """The chief is slow to save, and the other worker's exit code is one that ends a job."""
    loop = Loop(on(1, shard="weights"), "endless", how="over")
    for step in itertools.count():
        if tfmulti.preempted():
            break
        loop.step()
        if step == 3:
            print("is training")
    if tfmulti.is_chief():
        time.sleep(1)
        loop.manager.save()
    sys.exit(1)


def tools():
    """The manual's scripts for Optuna and MLflow, which broadcast before any scope is open."""
    page = (kit.ROOT / "docs" / "several-machines.md").read_text(encoding="utf-8")
    section = re.search(r"^## Experiment tracking.*?(?=^## )", page, re.S | re.M)[0]
    names = {"__name__": "manual"}
    exec("\n".join(re.findall(r"^```py\n(.*?)^```", section, re.S | re.M)), names)
    return names["run_id"], names["best"]["units"], names["loss"]


def run(name):
    function, *arguments = name.split("-")
    return globals()[function](*arguments)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        kit.write_whole(Path(f"{name}.{place()[0]}.pickle"), pickle.dumps(run(name)))
