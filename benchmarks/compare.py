"""Compare tfmulti with plain Keras, stock MirroredStrategy, tf-keras and Keras on JAX.

    python benchmarks/compare.py                       # everything: 50 minutes on two cores
    python benchmarks/compare.py --models=dense,cnn --counts=2 --contenders=stock,tfmulti

It uses the machine's GPUs if it has two or more, and logical CPU devices otherwise. Each
measurement has a fresh process, and the contenders take turns. The peers need the `bench` extra.
"""

import collections
import importlib.util
import itertools
import json
import logging
import multiprocessing
import os
import pathlib
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

import contenders
import networks
from absl import app, flags
from contenders import CONTENDERS, ONE_DEVICE, Job

from tfmulti.hardware.survey import survey

_MODELS = flags.DEFINE_list("models", list(networks.NETWORKS), "Which models.")
_COUNTS = flags.DEFINE_list("counts", ["2", "4", "8"], "Numbers of devices.")
_CONTENDERS = flags.DEFINE_list("contenders", list(CONTENDERS), "Which ways of training.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Processes for each figure.", lower_bound=1)
_SECONDS = flags.DEFINE_float("seconds", 1.5, "Timed training in each process.", lower_bound=0)
_BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Examples in a step, over all devices.", 1)
_GROWTH = flags.DEFINE_bool("growth", False, "Also measure memory after ten times the steps.")
_JSON = flags.DEFINE_string("json", None, "Write every measurement to this file.")
flags.register_validator(
    _MODELS, lambda v: set(v) <= set(networks.NETWORKS), f"Choose from {list(networks.NETWORKS)}"
)
flags.register_validator(
    _CONTENDERS, lambda v: set(v) <= set(CONTENDERS), f"Choose from {list(CONTENDERS)}"
)
flags.register_validator(
    _COUNTS, lambda v: all(n.isdecimal() and int(n) > 1 for n in v), "Counts start at 2"
)

TITLES = {
    "fit": "fit, ms a step",
    "evaluate": "evaluate, ms a step",
    "predict": "predict, ms a step",
    "first": "Time to the first step, s",
    "memory": "Peak memory of the host, MiB",
    "gpu": "Peak memory of a GPU, MiB",
    "growth": "Peak memory after ten times the steps, as a factor",
}


def jobs(gpus: int) -> list[Job]:
    """One round. Contenders are innermost, so that those compared run close in time."""
    counts = [n for n in map(int, _COUNTS.value) if not gpus or n <= gpus]
    chosen = []
    for name in _CONTENDERS.value:
        if missing := [m for m in CONTENDERS[name] if not importlib.util.find_spec(m)]:
            print(f"Leaving out {name}: {missing[0]} is not installed.", file=sys.stderr)
        elif not (gpus and name == "rehearsal"):
            chosen.append(name)
    found = []
    for model, count, name in itertools.product(_MODELS.value, counts, chosen):
        if (name, model) != ("jax", "resnet_local"):  # JAX always normalizes over the batch
            devices = 1 if name in ONE_DEVICE else count
            options = (_BATCH_SIZE.value, _SECONDS.value, model == "dense", _GROWTH.value)
            found.append(Job(name, model, devices, bool(gpus), *options))
    return list(dict.fromkeys(found))


def in_fresh_process(job: Job) -> dict[str, float]:
    """Fork from a process that has imported TensorFlow but never started it.

    That import brings Keras with it and fixes its back end, so each back end has its own parent.
    """
    os.environ["KERAS_BACKEND"] = "jax" if job.contender == "jax" else "tensorflow"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["contenders", "tensorflow"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(quietly, job).result()


def quietly(job: Job) -> dict[str, float]:
    logging.disable(logging.WARNING)
    return contenders.measure(job)


def report(results: dict[Job, list[dict[str, float]]]) -> None:
    """Markdown tables of medians, half the range, and how many times tfmulti's each figure is."""
    names = list(dict.fromkeys(job.contender for job in results))
    lines = list(dict.fromkeys((job.network, job.devices) for job in results if job.devices > 1))
    for key, title in TITLES.items():
        figures = {
            (job.network, job.devices, job.contender): [run[key] for run in runs]
            for job, runs in results.items()
            if runs and key in runs[0]
        }
        if not figures:
            continue
        print(f"\n{title}\n\n| Model | Devices | {' | '.join(names)} |")
        print("|---" * (len(names) + 2) + "|")
        for model, devices in lines or {(job.network, 1): None for job in results}:
            found = {n: figures.get((model, 1 if n in ONE_DEVICE else devices, n)) for n in names}
            if any(found.values()):
                cells = (_cell(values, found.get("tfmulti")) for values in found.values())
                print(f"| {model} | {devices} | {' | '.join(cells)} |")


def headline(results: dict[Job, list[dict[str, float]]]) -> None:
    """A Markdown table of how many times stock's steps a second tfmulti's `fit` makes."""
    step = {
        (job.network, job.devices, job.contender): statistics.median(run["fit"] for run in runs)
        for job, runs in results.items()
        if runs
    }
    lines = [(model, devices) for model, devices, name in step if name == "stock"]
    ours = [n for n in ("tfmulti", "rehearsal") if any((*line, n) in step for line in lines)]
    if ours:
        print(f"\nSteps a second against stock\n\n| Model | Devices | {' | '.join(ours)} |")
        print("|---" * (len(ours) + 2) + "|")
        for line in lines:
            found = (step.get((*line, name)) for name in ours)
            cells = (f"{step[(*line, 'stock')] / ms:.1f}x" if ms else "" for ms in found)
            print(f"| {line[0]} | {line[1]} | {' | '.join(cells)} |")


def _cell(values: list[float] | None, ours: list[float] | None) -> str:
    if not values:
        return ""
    median = statistics.median(values)
    text = f"{median:.0f}" if median >= 100 else f"{median:.3g}"
    if len(values) > 1:
        text += f" ±{(max(values) - min(values)) / 2 / median:.0%}"
    return text if ours in (None, values) else f"{text} ({median / statistics.median(ours):.2f}x)"


def main(_: list[str]) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    gpus = len(survey().gpus)
    if gpus < 2:
        gpus, os.environ["CUDA_VISIBLE_DEVICES"] = 0, "-1"
    print(f"{gpus} GPUs" if gpus else f"Logical CPU devices that share {os.cpu_count()} cores")
    results: dict[Job, list[dict[str, float]]] = collections.defaultdict(list)
    planned = jobs(gpus) * _ROUNDS.value
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as for_jax, ProcessPoolExecutor(1, spawn) as for_others:
        for done, job in enumerate(planned, 1):
            label = f"[{done}/{len(planned)}] {job.network}, {job.contender} on {job.devices}"
            parent = for_jax if job.contender == "jax" else for_others
            try:
                results[job].append(parent.submit(in_fresh_process, job).result())
                print(f"{label}: {results[job][-1]['fit']:.3g} ms", file=sys.stderr, flush=True)
            except Exception as error:
                print(f"{label} failed: {error!r:.300}", file=sys.stderr, flush=True)
            if _JSON.value:
                rows = [{**vars(job), "runs": runs} for job, runs in results.items()]
                pathlib.Path(_JSON.value).write_text(json.dumps(rows, indent=1))
    report(results)
    headline(results)


if __name__ == "__main__":
    app.run(main)
