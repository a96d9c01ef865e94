"""What each remedy for a model that does not fit saves, and what it costs, over the null driver.

    python benchmarks/sharding.py --table=settings
    python benchmarks/sharding.py --table=activations
    python benchmarks/sharding.py --table=too_large

TensorFlow's allocator, XLA and the calls to NCCL are real, and no kernel computes. So memory and
bytes are what GPUs would see, and the time is the host's alone. Each row has a fresh process.
"""

import dataclasses
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.null_driver import A100, Driver, build, record

SETTINGS = ("none", "optimizer", "weights")
STEPS = 40  # that are timed
COLUMNS = ("shard", "Remedy", "GPUs", "Peak MiB", "Peak / weights", "Sent / weights")
COLUMNS += ("Collectives", "Host ms a GPU")


@dataclasses.dataclass(frozen=True)
class Setup:
    """Dense layers with Adam."""

    shard: str = "none"
    gpus: int = 4
    layers: int = 24
    width: int = 2048
    examples: int = 32  # for each GPU
    remedy: str = ""
    gib: int = 40

    @property
    def weights(self) -> int:
        """In bytes."""
        return 4 * self.layers * self.width * (self.width + 1)


LARGE_BATCH = {"examples": 8192, "layers": 24}
TABLES = {
    "settings": [Setup(shard, gpus) for gpus in (2, 4, 8) for shard in SETTINGS],
    "activations": [
        *(Setup(s, remedy=r, **LARGE_BATCH) for s in SETTINGS for r in ("", "recompute_grad")),
        *(Setup(remedy=r, **LARGE_BATCH) for r in ("fp16", "accumulation")),
    ],
    "too_large": [Setup(shard, 8, layers=20, width=4096, gib=1) for shard in SETTINGS],
}

_TABLE = flags.DEFINE_enum("table", "settings", list(TABLES), "Which measurements.")
_XLA = flags.DEFINE_bool("xla", True, "Compile the step, as Keras does on a GPU.")
_INSIDE = flags.DEFINE_bool("xla_collectives", True, "Let the collectives run inside XLA.")
_SHARD = flags.DEFINE_list("shard", list(SETTINGS), "Only the rows with these settings.")
_GPUS = flags.DEFINE_list("gpus", ["2", "4", "8"], "Only the rows with these numbers of GPUs.")


def model_of(setup: Setup) -> Any:
    import keras
    import tensorflow as tf

    class Block(keras.Layer):
        """Four layers, whose activations the backward pass computes again if so asked."""

        def build(self, shape: Any) -> None:
            self.inner = keras.Sequential([keras.layers.Dense(shape[-1], "relu") for _ in range(4)])
            self.inner.build(shape)

        def call(self, x: Any) -> Any:
            again = setup.remedy == "recompute_grad"
            return (tf.recompute_grad(self.inner) if again else self.inner)(x)

    blocks = [Block() for _ in range(setup.layers // 4)]
    model = keras.Sequential([keras.Input((setup.width,)), *blocks])
    steps = 4 if setup.remedy == "accumulation" else None
    model.compile(keras.optimizers.Adam(gradient_accumulation_steps=steps), "mse")
    return model


def measure(setup: Setup, xla: bool, inside: bool) -> dict[str, float] | str:
    """The figures, or the message if the GPUs are too small."""
    import tensorflow as tf

    import tfmulti

    size = setup.examples * setup.gpus // (4 if setup.remedy == "accumulation" else 1)
    x = np.zeros((size, setup.width), "float32")
    try:
        dtype = "fp16" if setup.remedy == "fp16" else None
        with tfmulti.scope(shard=setup.shard, xla=xla, dtype=dtype, xla_collectives=inside):
            model = model_of(setup)
        with tf.device("CPU:0"):
            data = tf.data.Dataset.from_tensors((x, x)).repeat()

        def fit(steps: int) -> float:
            began = time.process_time()
            model.fit(data, steps_per_epoch=steps, verbose=0, shuffle=False)
            return time.process_time() - began

        fit(2)
        short = fit(2)
        with record.counting(setup.gpus) as calls:
            long = fit(2 + STEPS)
    except tf.errors.ResourceExhaustedError as error:
        return str(error)
    peaks = (tf.config.experimental.get_memory_info(f"GPU:{i}")["peak"] for i in range(setup.gpus))
    return {
        "peak": max(peaks),
        "cpu": (long - short) / STEPS / setup.gpus,
        "collectives": np.max(calls["collectives"]) / (2 + STEPS),
    }


def bytes_sent(collectives: list[Any], gpus: int) -> float:
    """By one GPU in a ring, for one rank's record."""
    passes = {"all-reduce": 2 * (gpus - 1) / gpus, "all-gather": gpus - 1}
    passes["reduce-scatter"] = gpus - 1  # NCCL counts these two by one rank's part
    return sum(passes[c.operation] * c.elements * np.dtype(c.dtype).itemsize for c in collectives)


def main(_: list[str]) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    print("|", " | ".join(COLUMNS), "|")
    print("|---" * len(COLUMNS) + "|")
    with tempfile.TemporaryDirectory() as name:
        driver = Driver(Path(name), Path(name))
        build.everything(driver.libraries)
        os.environ.update(driver.for_tensorflow)
        for setup in TABLES[_TABLE.value]:
            if setup.shard not in _SHARD.value or str(setup.gpus) not in _GPUS.value:
                continue
            driver.set(*[A100(total=setup.gib * 2**30)] * setup.gpus)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                got = pool.submit(measure, setup, _XLA.value, _INSIDE.value).result()
            taken = record.take_collectives(driver.folder)
            row = f"| {setup.shard} | {setup.remedy} | {setup.gpus} |"
            if isinstance(got, str):
                print(f"{row} out of memory |\n{got}", flush=True)
                continue
            sent = bytes_sent(taken, setup.gpus) / (6 + STEPS) / setup.weights
            peak = f"{got['peak'] / 2**20:.0f} | {got['peak'] / setup.weights:.2f}"
            cost = f"{sent:.2f} | {got['collectives']:.0f} | {1000 * got['cpu']:.1f}"
            print(f"{row} {peak} | {cost} |", flush=True)


if __name__ == "__main__":
    app.run(main)
