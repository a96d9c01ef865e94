"""What a training step costs the host and each GPU, on TensorFlow's GPU path over the null driver.

    python benchmarks/gpu_host_cost.py
    python benchmarks/gpu_host_cost.py --models=transformer --counts=2 --contenders=tfmulti

No kernel computes here, so it says nothing of a GPU's own time, of the links between GPUs, or of
cuDNN's workspaces. It needs a C compiler and the `test` extra. Every GPU gets 32 examples, and each
measurement has a fresh process. Ratios are for each GPU, against plain Keras on one.

Stock cannot train an embedding here: it reads the sizes of sparse gradients back from the GPUs.
`tfmulti` has xla_collectives=True, since no check of values can pass here. `stretches` has False.
"""

import contextlib
import json
import multiprocessing
import os
import statistics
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

EXAMPLES = 32  # for each GPU
IMAGE, TOKENS = np.zeros((32, 32, 3), "float32"), np.ones(64, "int32")


def cnn(keras: Any, x: Any) -> Any:
    for filters in (32, 64):
        x = keras.layers.MaxPooling2D()(keras.layers.Conv2D(filters, 3, activation="relu")(x))
    return x


def lstm(keras: Any, x: Any) -> Any:
    return keras.layers.LSTM(128)(keras.layers.Embedding(8000, 64)(x))


def transformer(keras: Any, x: Any) -> Any:
    """Four blocks of width 256."""
    layers = keras.layers
    x = layers.Embedding(8000, 256)(x)
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64, dropout=0.1)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(256)(layers.Dense(1024, "gelu")(x)))
    return x


def batch_norms(keras: Any, x: Any) -> Any:
    """As many collectives as ResNet-50 has, around next to no work."""
    x = keras.layers.GlobalAveragePooling2D()(x)
    for _ in range(49):
        x = keras.layers.BatchNormalization()(x)
    return x


def resnet50(keras: Any, x: Any) -> Any:
    return keras.applications.ResNet50(include_top=False, weights=None, input_tensor=x).output


MODELS = {
    "cnn": (cnn, IMAGE),
    "lstm": (lstm, TOKENS),
    "transformer": (transformer, TOKENS),
    "batch_norms": (batch_norms, IMAGE),
    "resnet50": (resnet50, IMAGE),
}
CONTENDERS = ("stock", "stretches", "tfmulti")

_MODELS = flags.DEFINE_list("models", list(MODELS), "Which models.")
_COUNTS = flags.DEFINE_list("counts", ["2", "4", "8"], "Numbers of GPUs.")
_CONTENDERS = flags.DEFINE_list("contenders", list(CONTENDERS), "Besides plain Keras on one GPU.")
_SECONDS = flags.DEFINE_float("seconds", 8, "Timed training in each process.", lower_bound=0)
_NEW_SHAPE = flags.DEFINE_bool("new_shape", False, "Also time the first step on another shape.")
_JSON = flags.DEFINE_string("json", None, "Write every measurement to this file.")
flags.register_validator(_MODELS, lambda v: set(v) <= set(MODELS), f"Choose from {list(MODELS)}")
flags.register_validator(
    _CONTENDERS, lambda v: set(v) <= set(CONTENDERS), f"Choose from {list(CONTENDERS)}"
)
flags.register_validator(
    _COUNTS, lambda v: all(n.isdecimal() and int(n) > 1 for n in v), "Counts start at 2"
)


def cpu_seconds() -> float:
    """Over all threads, and the compilers that have run as child processes."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def measure(
    name: str, contender: str, gpus: int, seconds: float, new_shape: bool
) -> dict[str, float]:
    import keras
    import tensorflow as tf

    import tfmulti

    scopes = {
        "plain": contextlib.nullcontext,
        "stock": lambda: tf.distribute.MirroredStrategy().scope(),
        "stretches": lambda: tfmulti.scope(xla_collectives=False),
        "tfmulti": lambda: tfmulti.scope(xla_collectives=True),
    }
    body, example = MODELS[name]
    with scopes[contender]():
        inputs = keras.Input(example.shape, dtype=str(example.dtype))
        head = keras.layers.Dense(10)(keras.layers.Flatten()(body(keras, inputs)))
        model = keras.Model(inputs, head)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("adam", loss, metrics=["accuracy"])
    size = EXAMPLES * gpus
    data = tf.data.Dataset.from_tensors((np.stack([example] * size), np.zeros(size, "int32")))

    def fit(steps: int) -> dict[str, Any]:
        began = cpu_seconds()
        with record.counting(gpus) as calls:
            model.fit(data.repeat(), steps_per_epoch=steps, verbose=0, shuffle=False)
        return {**calls, "cpu": cpu_seconds() - began}

    def step(steps: int) -> dict[str, float]:
        """The difference of two fits leaves out what an epoch costs."""
        short, long = fit(4), fit(4 + steps)
        return {kind: float(np.max(long[kind] - short[kind])) / steps for kind in long}

    first = fit(4)["cpu"]
    count = max(10, min(200, round(seconds / 7 / max(step(20)["cpu"], 1e-3))))
    rounds = [step(count) for _ in range(7)]
    peak = max(tf.config.experimental.get_memory_info(f"GPU:{i}")["peak"] for i in range(gpus))
    steady = {kind: statistics.median(each[kind] for each in rounds) for kind in rounds[0]}
    if new_shape:
        began, fewer = cpu_seconds(), size - 8 * gpus
        model.fit(data.map(lambda x, y: (x[:fewer], y[:fewer])), verbose=0, shuffle=False)
        steady["new_shape"] = cpu_seconds() - began
    return {**steady, "cpu": 1000 * steady["cpu"], "first": first, "memory": peak / 2**20}


def main(_: list[str]) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    setups = [("plain", 1), *((c, int(n)) for n in _COUNTS.value for c in _CONTENDERS.value)]
    print("| Model | With | GPUs | Host CPU, ms a step | Peak MiB | CPU s to start | Launches | Collectives | Reads |")  # fmt: skip  # noqa: E501
    print("|---" * 9 + "|")
    results, options = [], (_SECONDS.value, _NEW_SHAPE.value)
    with tempfile.TemporaryDirectory() as name:
        driver = Driver(Path(name), Path(name))
        build.everything(driver.libraries)
        os.environ.update(driver.for_tensorflow)
        for model in _MODELS.value:
            plain: dict[str, float] = {}
            for contender, gpus in setups:
                if contender == "stock" and MODELS[model][1] is TOKENS:
                    continue
                driver.set(*[A100()] * gpus)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    got = pool.submit(measure, model, contender, gpus, *options).result()
                record.take_collectives(driver.folder)
                plain = plain or got
                shared_by = {"cpu": gpus, "memory": 1, "first": gpus}
                cells = [
                    f"{got[k]:.4g} ({got[k] / n / plain[k]:.2f}x)" for k, n in shared_by.items()
                ]
                cells += [f"{got[kind]:.0f}" for kind in ("launches", "collectives", "to_host")]
                print(f"| {model} | {contender} | {gpus} | {' | '.join(cells)} |", flush=True)
                if _NEW_SHAPE.value:
                    print(f"| | | | | | {got['new_shape']:.4g} for a new shape | | | |", flush=True)
                results.append({"model": model, "with": contender, "gpus": gpus, **got})
                if _JSON.value:
                    Path(_JSON.value).write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    app.run(main)
