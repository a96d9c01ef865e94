"""What `tfmulti.Monitor` adds to a step, and how long its verdict takes at the end.

    python benchmarks/monitor.py --devices=cpu --virtual_devices=2
    python benchmarks/monitor.py --devices=cpu --steps_per_execution=8

Fits with and without it alternate, so that a change in the machine's load meets both.
"""

import statistics
import time

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import tfmulti

WIDTHS = flags.DEFINE_list("widths", ["32", "512"], "Units in each layer, for each model.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "Examples in a batch.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 200, "Steps in a fit.", lower_bound=2)
GROUPED = flags.DEFINE_integer("steps_per_execution", 1, "As in compile.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 15, "Pairs of fits; the median counts.", lower_bound=2)


def timed(model: keras.Model, data: tf.data.Dataset, monitored: bool) -> tuple[float, float]:
    """The seconds of a step, and those from the last step to the end of the fit."""
    marks = []

    def mark(*_: object) -> None:
        marks.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
    monitors = [tfmulti.Monitor(verbose=False)] if monitored else []
    model.fit(data, callbacks=[*monitors, clock], shuffle=False, verbose=0)
    return (marks[1] - marks[0]) / STEPS.value, time.perf_counter() - marks[1]


def main(_: list[str]) -> None:
    for width in map(int, WIDTHS.value):
        with tfmulti.scope():
            layers = [keras.layers.Dense(width, activation="relu") for _ in range(3)]
            model = keras.Sequential([keras.Input((width,)), *layers])
            model.compile("adam", "mse", steps_per_execution=GROUPED.value)
        x = np.random.default_rng(0).normal(size=(BATCH_SIZE.value, width)).astype("float32")
        data = tf.data.Dataset.from_tensors((x, x)).repeat(STEPS.value)
        timed(model, data, False)
        verdict = timed(model, data, True)[1]
        pairs = [
            {monitored: timed(model, data, monitored)[0] for monitored in (odd, not odd)}
            for odd in (bool(number % 2) for number in range(ROUNDS.value))
        ]
        low, middle, high = statistics.quantiles(pair[True] / pair[False] for pair in pairs)
        step = statistics.median(pair[False] for pair in pairs)
        print(
            f"width {width}: a step takes {step * 1000:.2f} ms, and {middle:.3f} times that with "
            f"the monitor (quartiles {low:.3f} to {high:.3f}); the verdict takes {verdict:.2f} s"
        )


if __name__ == "__main__":
    tfmulti.define_flags()
    app.run(main)
