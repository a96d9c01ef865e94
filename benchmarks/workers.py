"""Step time of `fit` in one process and on several workers of this machine, at one global batch.

    python benchmarks/workers.py --workers 1,2
    python benchmarks/workers.py --workers 2 --against ../another_checkout --epochs 30

With GPUs, each worker has one. Without, the workers share the CPU, so the ratio shows what
their communication costs and not a gain. The jobs take turns, epoch by epoch, so that a change
in the machine's load meets all alike. CPU time is that of a job's workers and their relays.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing import connection
from pathlib import Path

import numpy as np
import psutil
from absl import app, flags

WORKERS = flags.DEFINE_list("workers", ["1", "2"], "The numbers of workers to compare.")
WIDTH = flags.DEFINE_integer("width", 512, "Units in each of the three hidden layers.")
BATCH = flags.DEFINE_integer("batch_size", 1024, "The global batch.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 20, "Steps in an epoch.", lower_bound=1)
EPOCHS = flags.DEFINE_integer("epochs", 3, "Timed epochs; the median counts.", lower_bound=1)
AGAINST = flags.DEFINE_string("against", None, "Another checkout of tfmulti to compare with.")
MEASURE = flags.DEFINE_string("measure", None, "Be a worker, and take turns at this socket.")

INPUTS = ("arrays", "tfmulti.dataset", "unseeded shuffle")


def clocks() -> np.ndarray:
    """The time, and the CPU time of this worker and its children."""
    children = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    return np.array([time.perf_counter(), time.process_time() + children])


def measure() -> None:
    import keras
    import tensorflow as tf

    import tfmulti

    with tfmulti.scope():
        hidden = [keras.layers.Dense(WIDTH.value, "relu") for _ in range(3)]
        model = keras.Sequential([keras.Input((256,)), *hidden, keras.layers.Dense(10, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy")
    rng, batch = np.random.default_rng(0), BATCH.value
    count = batch * STEPS.value
    x, y = rng.normal(size=(count, 256)).astype("float32"), rng.integers(0, 10, count)
    own = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(count).batch(batch).prefetch(2)
    inputs = {
        "arrays": {"x": x, "y": y, "batch_size": batch},
        "tfmulti.dataset": {"x": tfmulti.dataset((x, y), batch_size=batch, shuffle=True)},
        "unseeded shuffle": {"x": own, "shuffle": False},
    }
    began = clocks()
    with connection.Client(MEASURE.value) as driver:

        def take_turns(*_: object) -> None:
            nonlocal began
            driver.send(1000 * (clocks() - began) / STEPS.value)
            driver.recv()
            began = clocks()

        turns = keras.callbacks.LambdaCallback(on_epoch_end=take_turns)
        for name in INPUTS:
            model.fit(**inputs[name], epochs=EPOCHS.value + 1, verbose=0, callbacks=[turns])


@contextlib.contextmanager
def launch(workers: int, checkout: Path) -> Iterator[list[connection.Connection]]:
    """Yields a connection to each worker, once all have ended their first epoch."""
    script = str(Path(__file__).resolve())
    command = [sys.executable, "-m", "tfmulti", "launch", f"--workers={workers}", script]
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        # Only one job computes at a time, so each has claims of its own and they may share GPUs.
        variables = {"TFMULTI_NUM_GPUS": str(workers), "TFMULTI_LOCK_DIR": folder}
        listener.bind(f"{folder}/turns")
        listener.listen(workers)
        command += [f"--measure={folder}/turns", *sys.argv[1:]]
        environment = {**os.environ, **variables, "PYTHONPATH": str(checkout)}
        with subprocess.Popen(command, env=environment, cwd=checkout) as process:
            try:
                ends = []
                while len(ends) < workers:
                    if connection.wait([listener], 1):
                        ends.append(connection.Connection(listener.accept()[0].detach()))
                    elif process.poll() is not None:
                        sys.exit(process.returncode)
                for end in ends:
                    end.recv()
                yield ends
            finally:
                process.terminate()


def epoch(ends: list[connection.Connection]) -> tuple[float, float]:
    """Let a job run one epoch. Returns a step's milliseconds on the clock and on the CPUs."""
    for end in ends:
        end.send(None)
    told = [end.recv() for end in ends]
    return told[0][0], sum(cpu for _, cpu in told)


def main(_: list[str]) -> None:
    if MEASURE.value:
        return measure()
    checkouts = {"other": Path(AGAINST.value).resolve()} if AGAINST.value else {}
    checkouts["this"] = Path(__file__).resolve().parents[1]
    with contextlib.ExitStack() as stack:
        jobs = {
            (workers, code): stack.enter_context(launch(workers, checkout))
            for workers in sorted(map(int, WORKERS.value))
            for code, checkout in checkouts.items()
        }
        print(f"{'input':18} workers  code  ms a step  ratio  CPU ms  ratio")
        for name in INPUTS:
            times = {job: [] for job in jobs}
            for turn in range(EPOCHS.value):
                for job in reversed(jobs) if turn % 2 else jobs:
                    times[job].append(epoch(jobs[job]))
            base = next(iter(times.values()))
            for (workers, code), each in times.items():
                step, cpu = np.median(each, axis=0)
                ratio, cpu_ratio = np.median(np.divide(each, base), axis=0)
                print(
                    f"{name:18} {workers:7} {code:>5} {step:10.1f} {ratio:5.2f}x "
                    f"{cpu:7.1f} {cpu_ratio:5.2f}x"
                )
            if name != INPUTS[-1]:
                for ends in jobs.values():
                    epoch(ends)  # the next input's first, which traces


if __name__ == "__main__":
    app.run(main)
