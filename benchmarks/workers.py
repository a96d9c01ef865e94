"""Step time of `fit` in one process and on several workers of this machine, at one global batch.

    python benchmarks/workers.py --workers 1,2
    python benchmarks/workers.py --workers 2 --against ../another_checkout --rounds 5

With GPUs, each worker has one. Without, the workers share the CPU, so the ratio shows what
their communication costs and not a gain. CPU time is that of all workers and their relays.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from absl import app, flags

WORKERS = flags.DEFINE_list("workers", ["1", "2"], "The numbers of workers to compare.")
WIDTH = flags.DEFINE_integer("width", 512, "Units in each of the three hidden layers.")
BATCH = flags.DEFINE_integer("batch_size", 1024, "The global batch.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 20, "Steps in an epoch.", lower_bound=1)
EPOCHS = flags.DEFINE_integer("epochs", 3, "Timed epochs; the median counts.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 1, "Runs of each, in turn; the median counts.", 1)
AGAINST = flags.DEFINE_string("against", None, "Another checkout of tfmulti to compare with.")
MEASURE = flags.DEFINE_bool("measure", False, "Be one of the workers.")

MARK = "milliseconds: "


def clocks() -> tuple[float, float]:
    """The time, and the CPU time of this worker and its children."""
    children = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    return time.perf_counter(), time.process_time() + children


def measure() -> None:
    import keras
    import numpy as np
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
    ends: list[tuple[float, float]] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(clocks()))
    times = {}
    for name, data in inputs.items():
        ends.clear()
        model.fit(**data, epochs=EPOCHS.value + 1, verbose=0, callbacks=[clock])
        seconds, cpu_seconds = np.diff(ends, axis=0).T
        # The mean, since the children's CPU time comes in ticks of 10 ms.
        times[name] = [1000 * t / STEPS.value for t in (np.median(seconds), np.mean(cpu_seconds))]
    print(MARK + json.dumps(times))


def launch(workers: int, checkout: str) -> dict[str, tuple[float, float]]:
    """For each input, a step's milliseconds on the clock and on the CPUs."""
    script = str(Path(__file__).resolve())
    command = [sys.executable, "-m", "tfmulti", "launch", f"--workers={workers}", script]
    environment = {**os.environ, "TFMULTI_NUM_GPUS": str(workers), "PYTHONPATH": checkout}
    command += ["--measure", *sys.argv[1:]]
    ended = subprocess.run(command, env=environment, cwd=checkout, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    told = [json.loads(part.splitlines()[0]) for part in ended.stdout.split(MARK)[1:]]
    return {name: (told[0][name][0], sum(each[name][1] for each in told)) for name in told[0]}


def main(_: list[str]) -> None:
    if MEASURE.value:
        return measure()
    checkouts = {"other": str(Path(AGAINST.value).resolve())} if AGAINST.value else {}
    checkouts["this"] = str(Path(__file__).resolve().parents[1])
    runs = {(n, code): [] for n in sorted(map(int, WORKERS.value)) for code in checkouts}
    for turn in range(ROUNDS.value):
        for workers, code in reversed(runs) if turn % 2 else runs:
            runs[workers, code].append(launch(workers, checkouts[code]))
    print(f"{'input':18} workers  code  ms a step  ratio  CPU ms  ratio")
    for name in next(iter(runs.values()))[0]:
        medians = {
            key: [statistics.median(run[name][clock] for run in each) for clock in (0, 1)]
            for key, each in runs.items()
        }
        base, cpu_base = next(iter(medians.values()))
        for (workers, code), (step, cpu) in medians.items():
            print(
                f"{name:18} {workers:7} {code:>5} {step:10.1f} {step / base:5.2f}x "
                f"{cpu:7.1f} {cpu / cpu_base:5.2f}x"
            )


if __name__ == "__main__":
    app.run(main)
