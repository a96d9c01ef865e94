"""What a scope of one device costs against no scope, finer than separate processes can show.

    python benchmarks/one_device.py --models=dense,cnn

Twin models take short turns in one process, so that both meet the same state of the machine.
"""

import contextlib
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import keras
import networks
from absl import app, flags

import tfmulti
from tfmulti.hardware.survey import survey

_MODELS = flags.DEFINE_list("models", ["dense", "cnn", "transformer"], "Which models.")
_ROUNDS = flags.DEFINE_integer("rounds", 60, "Turns for each twin.", lower_bound=2)
flags.register_validator(
    _MODELS, lambda v: set(v) <= set(networks.NETWORKS), f"Choose from {list(networks.NETWORKS)}"
)


def twin(name: str, scope: Any) -> dict[str, Callable[[], float]]:
    """Functions that give the seconds of 20 steps."""
    with scope:
        model = networks.NETWORKS[name](keras)
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    data, marks = networks.batches(name, model, 64), []
    example = networks.data(name, model)[0][:1]

    def mark(*_: Any) -> None:
        marks.append(time.perf_counter())

    def fit() -> float:
        clock = keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
        model.fit(data, steps_per_epoch=20, callbacks=[clock], shuffle=False, verbose=0)
        return marks[-1] - marks[-2]

    def predict_on_batch() -> float:
        return timeit.timeit(lambda: model.predict_on_batch(example), number=20)

    fit(), predict_on_batch()
    return {"fit": fit, "predict_on_batch": predict_on_batch}


def main(_: list[str]) -> None:
    print("| Model | Call | Scope over no scope | Quartiles |\n|---|---|---|---|")
    gpus = min(1, len(survey().gpus))
    for name in _MODELS.value:
        scoped = twin(name, tfmulti.scope(num_gpus=gpus))
        plain = twin(name, contextlib.nullcontext())
        for call in scoped:
            ratios = [scoped[call]() / plain[call]() for _ in range(_ROUNDS.value)]
            low, median, high = statistics.quantiles(ratios)
            print(f"| {name} | `{call}` | {median:.2f} | {low:.2f} to {high:.2f} |", flush=True)


if __name__ == "__main__":
    app.run(main)
