"""What layouts, sharded int8 weights and a sharded `generate` take, over the null driver.

    python benchmarks/language_models.py
    python benchmarks/language_models.py --cases=generate   # this one needs keras-hub

TensorFlow's allocator, XLA and the calls to NCCL are real, and no kernel computes. Each case has a
fresh process.
"""

import math
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import app, flags

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.null_driver import A100, Driver, build, record

STEPS = 4


class Measured(NamedTuple):
    weights: int  # bytes, as are the others
    peak: int
    resident: int
    sent: float  # in a GPU's collectives, for each step


def pairs() -> Any:
    """Four pairs of layers, of 4,096 and 1,024 units."""
    import keras

    made = [keras.Input((1024,))]
    for pair in range(4):
        made.append(keras.layers.Dense(4096, "relu", name=f"up_{pair}"))
        made.append(keras.layers.Dense(1024, name=f"down_{pair}"))
    return keras.Sequential(made)


def train(model: Any) -> Measured:
    import keras

    model.compile(keras.optimizers.SGD(momentum=0.9), "mse")
    x = np.zeros((8 * STEPS, 1024), "float32")
    model.fit(x, x, batch_size=8, verbose=0)
    return measured(model, STEPS)


def measured(model: Any, steps: float) -> Measured:
    import tensorflow as tf

    size = sum(int(np.prod(w.shape)) * tf.as_dtype(w.dtype).size for w in model.weights)
    gpus = tf.config.list_logical_devices("GPU")
    used = [tf.config.experimental.get_memory_info(gpu.name) for gpu in gpus]
    peak, resident = (max(each[key] for each in used) for key in ("peak", "current"))
    return Measured(
        size, peak, resident, record.counts(len(gpus))["collective_bytes"].max() / steps
    )


def with_layouts(shape: tuple[int, int]) -> Measured:
    from keras import distribution

    import tfmulti

    tfmulti.init()
    layouts = distribution.LayoutMap(distribution.DeviceMesh(shape, ["batch", "model"]))
    layouts[".*up_./kernel"] = (None, "model")
    layouts[".*down_./kernel"] = ("model", None)
    distribution.set_distribution(distribution.ModelParallel(layout_map=layouts))
    return train(pairs())


def mesh_1x4() -> Measured:
    return with_layouts((1, 4))


def mesh_2x2() -> Measured:
    return with_layouts((2, 2))


def sharded() -> Measured:
    import tfmulti

    tfmulti.init(shard="weights")
    return train(pairs())


def int8_lora() -> Measured:
    import tfmulti

    tfmulti.init(shard="weights")
    model = pairs()
    model.quantize("int8")
    for layer in model.layers:
        layer.enable_lora(4)
    return train(model)


def generate() -> Measured:
    """A GPT-2 of 0.75 GiB."""
    import keras_hub

    import tfmulti

    tfmulti.init(shard="weights")
    sizes = {"num_heads": 16, "hidden_dim": 1024, "intermediate_dim": 4096}
    backbone = keras_hub.models.GPT2Backbone(12288, num_layers=15, **sizes)
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    model.compile(sampler="greedy")
    prompts = {"token_ids": np.ones((8, 4), "int32"), "padding_mask": np.ones((8, 4), bool)}
    # The null driver never ends a loop, so this watches until several tokens are out.
    running = ThreadPoolExecutor().submit(model.generate, prompts, stop_token_ids=None)
    while record.counts(8)["collectives"].min() < 1000 and not running.done():
        wait([running], timeout=1)
    if running.done():
        running.result()
    return measured(model, math.nan)


# For each case: what it runs, on how many GPUs, and their size in GiB.
CASES: dict[str, tuple[Callable[[], Measured], int, float]] = {
    "mesh_1x4": (mesh_1x4, 4, 16),
    "mesh_2x2": (mesh_2x2, 4, 16),
    "sharded": (sharded, 4, 16),
    "int8_lora": (int8_lora, 4, 16),
    "generate": (generate, 8, 0.25),
}
_CASES = flags.DEFINE_list("cases", list(CASES)[:-1], "Which measurements.")


def main(_: list[str]) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    print("| Case | GPUs | Weights, MiB | Peak / weights | Resident / weights | Sent / weights |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as name:
        driver = Driver(Path(name), Path(name))
        build.everything(driver.libraries)
        os.environ.update(driver.for_tensorflow)
        for case in _CASES.value:
            function, gpus, gib = CASES[case]
            driver.set(*[A100(total=int(gib * 2**30))] * gpus)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                got = pool.apply(function)
            shares = " | ".join(f"{size / got.weights:.3f}" for size in got[1:])
            print(f"| {case} | {gpus} | {got.weights / 2**20:.0f} | {shares} |", flush=True)


if __name__ == "__main__":
    app.run(main)
