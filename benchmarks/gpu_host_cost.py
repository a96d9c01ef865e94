"""What a training step costs the host and each GPU, on TensorFlow's GPU path over the null driver.

    python benchmarks/gpu_host_cost.py
    python benchmarks/gpu_host_cost.py --models=transformer --counts=2 --contenders=tfmulti

No kernel computes here, so it says nothing of a GPU's own time, of the links between GPUs, or of
cuDNN's workspaces. It needs a C compiler and the `test` extra. Every GPU gets 32 examples. Each
line has a process of its own, and those of one model are in memory together. Ratios are against
plain Keras on one GPU, and those of a step's time and memory are for each GPU.

Stock cannot train an embedding here: it reads the sizes of sparse gradients back from the GPUs.
`tfmulti` has xla_collectives=True, since no check of values can pass here. `stretches` has False.
"""

import contextlib
import functools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.null_driver import A100, Driver, build, record

EXAMPLES = 32  # for each GPU
ROUNDS = 15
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
_NEW_SHAPE = flags.DEFINE_bool("new_shape", False, "Also time a new length, or else batch size.")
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


class Training:
    """A model that trains in this process."""

    def __init__(self, name: str, contender: str, gpus: int, any_length: bool) -> None:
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
        self.any_length = any_length and example is TOKENS
        with scopes[contender]():
            shape = (None,) if self.any_length else example.shape
            inputs = keras.Input(shape, dtype=str(example.dtype))
            x = body(keras, inputs)
            x = keras.layers.GlobalAveragePooling1D()(x) if None in x.shape[1:] else x
            self.model = keras.Model(inputs, keras.layers.Dense(10)(keras.layers.Flatten()(x)))
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            self.model.compile("adam", loss, metrics=["accuracy"])
        self.gpus, size = gpus, EXAMPLES * gpus
        batch = np.stack([example] * size), np.zeros(size, "int32")
        self.data = tf.data.Dataset.from_tensors(batch)

    def fit(self, steps: int) -> dict[str, Any]:
        began = cpu_seconds()
        with record.counting(self.gpus) as calls:
            self.model.fit(self.data.repeat(), steps_per_epoch=steps, verbose=0, shuffle=False)
        return {**calls, "cpu": cpu_seconds() - began}

    def step(self, steps: int) -> dict[str, float]:
        """The difference of two fits leaves out what an epoch costs."""
        short, long = self.fit(4), self.fit(4 + steps)
        return {kind: float(np.max(long[kind] - short[kind])) / steps for kind in long}

    def peak(self) -> float:
        import tensorflow as tf

        infos = (tf.config.experimental.get_memory_info(f"GPU:{i}") for i in range(self.gpus))
        return max(info["peak"] for info in infos) / 2**20

    def new_shape(self) -> float:
        """A quarter fewer tokens in each sequence, or else a quarter fewer examples."""
        began, fewer = cpu_seconds(), EXAMPLES * self.gpus * 3 // 4
        if self.any_length:
            data = self.data.map(lambda x, y: (x[:, : len(TOKENS) * 3 // 4], y))
        else:
            data = self.data.map(lambda x, y: (x[:fewer], y[:fewer]))
        self.model.fit(data, verbose=0, shuffle=False)
        return cpu_seconds() - began


_training = functools.cache(Training)


def _call(setup: tuple[str, str, int, bool], method: str, *arguments: int) -> Any:
    return getattr(_training(*setup), method)(*arguments)


@contextlib.contextmanager
def process(libraries: Path, model: str, contender: str, gpus: int) -> Iterator[Callable[..., Any]]:
    """A `Training` in a fresh process, as a function that calls one of its methods by name."""
    setup = (model, contender, gpus, _NEW_SHAPE.value)
    driver = Driver(libraries, Path(tempfile.mkdtemp(dir=libraries)))
    driver.set(*[A100()] * gpus)
    os.environ.update(driver.for_tensorflow)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(int).result()  # which starts it, with this environment
        yield lambda *call: pool.submit(_call, setup, *call).result()
    record.take_collectives(driver.folder)


def measure(runs: Sequence[Callable[..., Any]]) -> list[dict[str, float]]:
    """The processes take turns, since a step's CPU time doubles with what else the machine does."""
    firsts = [run("fit", 4)["cpu"] for run in runs]
    seconds = _SECONDS.value / ROUNDS
    counts = [max(10, min(200, round(seconds * 20 / run("fit", 20)["cpu"]))) for run in runs]
    rounds = [
        [run("step", count) for run, count in zip(runs, counts, strict=True)] for _ in range(ROUNDS)
    ]
    results = []
    for run, first, own in zip(runs, firsts, zip(*rounds, strict=True), strict=True):
        got = {kind: statistics.median(each[kind] for each in own) for kind in own[0]}
        got |= {"cpu": 1000 * got["cpu"], "first": first, "memory": run("peak")}
        results.append(got | ({"new_shape": run("new_shape")} if _NEW_SHAPE.value else {}))
    return results


def row(got: dict[str, Any], plain: dict[str, Any]) -> str:
    shared_by = {"cpu": got["gpus"], "memory": 1, "first": 1, "new_shape": 1}
    cells = [str(got[key]) for key in ("model", "with", "gpus")]
    cells += [
        f"{got[key]:.4g} ({got[key] / count / plain[key]:.2f}x)" if key in got else ""
        for key, count in shared_by.items()
    ]
    cells += [f"{got[kind]:.0f}" for kind in ("launches", "collectives", "to_host")]
    return f"| {' | '.join(cells)} |"


def main(_: list[str]) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    setups = [("plain", 1), *((c, int(n)) for n in _COUNTS.value for c in _CONTENDERS.value)]
    print("| Model | With | GPUs | Host CPU, ms a step | Peak MiB | CPU s to start | For a new shape | Launches | Collectives | Reads |")  # fmt: skip  # noqa: E501
    print("|---" * 10 + "|")
    results = []
    with tempfile.TemporaryDirectory() as name:
        build.everything(Path(name))
        for model in _MODELS.value:
            able = [each for each in setups if each[0] != "stock" or MODELS[model][1] is not TOKENS]
            with contextlib.ExitStack() as stack:
                found = measure([stack.enter_context(process(Path(name), model, *s)) for s in able])
            for (contender, gpus), got in zip(able, found, strict=True):
                results.append({"model": model, "with": contender, "gpus": gpus, **got})
                print(row(results[-1], found[0]), flush=True)
            if _JSON.value:
                Path(_JSON.value).write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    app.run(main)
