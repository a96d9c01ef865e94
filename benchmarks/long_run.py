"""Memory and step time of two workers over a long run, beside those of an earlier commit.

    python benchmarks/long_run.py --against a696816

The model is tiny, so a step's time is nearly all overhead. Memory is the resident size of the
worker that grows most, counted from the end of the first tenth of the run.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from absl import app, flags

STEPS = flags.DEFINE_integer("steps", 100_000, "Steps of this tree's run.", lower_bound=10)
AGAINST = flags.DEFINE_string("against", None, "A commit to compare with.")
FEWER = flags.DEFINE_integer("against_steps", 5_000, "Steps of its run.", lower_bound=10)
MEASURE = flags.DEFINE_bool("measure", False, "Be one of the workers.")

ROOT = Path(__file__).resolve().parents[1]
MARK = "readings: "


def measure() -> None:
    import keras

    import tfmulti

    with tfmulti.scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    x = np.random.default_rng(0).normal(size=(8 * (STEPS.value // 10), 4)).astype("float32")
    process, readings = psutil.Process(), []

    def read(*_: object) -> None:
        readings.append((process.memory_info().rss, time.perf_counter(), time.process_time()))

    each_tenth = keras.callbacks.LambdaCallback(on_epoch_end=read)
    model.fit(x, x.sum(axis=1), batch_size=8, epochs=10, verbose=0, callbacks=[each_tenth])
    print(MARK + json.dumps(readings))


def report(name: str, tree: Path | str, steps: int) -> None:
    command = [sys.executable, "-m", "tfmulti", "launch", "--workers=2", "--devices=cpu"]
    command += [str(Path(__file__).resolve()), "--measure", f"--steps={steps}"]
    environment = {**os.environ, "PYTHONPATH": str(tree)}
    ended = subprocess.run(command, env=environment, cwd=tree, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    lines = [line.partition(MARK)[2] for line in ended.stdout.splitlines() if MARK in line]
    readings = np.array([json.loads(line) for line in lines])  # by worker, tenth and kind
    growth = max(readings[:, :, 0] - readings[:, :1, 0], key=lambda each: each[-1])
    wall, cpu = 1000 * np.median(np.diff(readings[:, :, 1:], axis=1), axis=(0, 1)) / (steps // 10)
    print(f"{name}: {steps:,} steps")
    print(f"  a step: {wall:.2f} ms, and {cpu:.2f} ms of each worker's CPU time")
    print(f"  MiB gained, by tenth: {' '.join(f'{each / 2**20:.1f}' for each in growth[1:])}")
    print(f"  bytes gained in a step: {growth[-1] / (steps // 10 * 9):.0f}", flush=True)


def main(_: list[str]) -> None:
    if MEASURE.value:
        return measure()
    if AGAINST.value:
        archive = subprocess.check_output(["git", "archive", AGAINST.value, "tfmulti"], cwd=ROOT)
        with tempfile.TemporaryDirectory() as tree:
            subprocess.run(["tar", "-xC", tree], input=archive, check=True)
            report(AGAINST.value, tree, FEWER.value)
    report("This tree", ROOT, STEPS.value)


if __name__ == "__main__":
    app.run(main)
