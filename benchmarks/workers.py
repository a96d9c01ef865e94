"""Step time of `fit` in one process and on several workers of this machine, at one global batch.

    python benchmarks/workers.py --workers 1,2

With GPUs, each worker has one. Without, the workers share the CPU, so the ratio shows what
their communication costs and not a gain.
"""

import json
import os
import statistics
import subprocess
import sys
import time

from absl import app, flags

WORKERS = flags.DEFINE_list("workers", ["1", "2"], "The numbers of workers to compare.")
WIDTH = flags.DEFINE_integer("width", 512, "Units in each of the three hidden layers.")
BATCH = flags.DEFINE_integer("batch_size", 1024, "The global batch.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 20, "Steps in an epoch.", lower_bound=1)
EPOCHS = flags.DEFINE_integer("epochs", 3, "Timed epochs; the median counts.", lower_bound=1)
MEASURE = flags.DEFINE_bool("measure", False, "Be one of the workers.")

MARK = "milliseconds: "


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
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    times = {}
    for name, data in inputs.items():
        ends.clear()
        model.fit(**data, epochs=EPOCHS.value + 1, verbose=0, callbacks=[clock])
        times[name] = 1000 * statistics.median(np.diff(ends)) / STEPS.value
    if tfmulti.is_chief():
        print(MARK + json.dumps(times))


def launch(workers: int) -> dict[str, float]:
    command = [sys.executable, "-m", "tfmulti", "launch", f"--workers={workers}", __file__]
    environment = {**os.environ, "TFMULTI_NUM_GPUS": str(workers)}
    command += ["--measure", *sys.argv[1:]]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    return json.loads(ended.stdout.partition(MARK)[2].splitlines()[0])


def main(_: list[str]) -> None:
    if MEASURE.value:
        return measure()
    times = {int(workers): launch(int(workers)) for workers in WORKERS.value}
    fewest = min(times)
    print(f"{'input':18} {'workers':>7} {'ms a step':>10} {f'against {fewest}':>10}")
    for name, base in times[fewest].items():
        for workers, each in times.items():
            print(f"{name:18} {workers:7} {each[name]:10.1f} {each[name] / base:9.2f}x")


if __name__ == "__main__":
    app.run(main)
