"""The part of `tfmulti test` that loads TensorFlow. It runs as a child, and reports as it goes."""

import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

import keras
import numpy as np
import tensorflow as tf

import tfmulti
from tfmulti.aliases import NestFunction
from tfmulti.config import settings
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.devices.xla import teams
from tfmulti.devices.xla.team import OutsideError
from tfmulti.diagnosis.bench import windows
from tfmulti.diagnosis.child import Facts, tell
from tfmulti.diagnosis.self_test import networks
from tfmulti.diagnosis.self_test.networks import Subject
from tfmulti.errors import Error
from tfmulti.runtime import placement, scope, strategy

_EXAMPLES = 64  # for each device, in a timed step
_SECONDS = 1.0  # of each timed run
_ROUNDING = 0.05  # of the largest prediction; fp16 and TF32 stay far below it

Verdict = tuple[bool, str]


def main(asked: Facts) -> None:
    tell(tensorflow=tf.__version__, keras=keras.__version__, stage="opening the devices")
    try:
        placed = placement.place(settings.resolve(**asked))
        if len(placed.devices) == 1:
            asked = {**asked, "virtual_devices": 2}
            placed = placement.place(settings.resolve(**asked))
        group = scope.open_group(**asked)
    except Error as error:
        return tell(refusal=str(error))
    tell(devices=placed.summary, count=group.replicas, shared=placed.shared)
    tell(all_reduce=group.all_reduce)

    checks = {
        name: functools.partial(_collective, group, *case) for name, case in _COLLECTIVES.items()
    }
    for name, subject in networks.COMPARED.items():
        checks[name] = functools.partial(_compared, group, asked, subject)
    tell(stage="checking the collectives inside XLA")
    why_outside = _why_outside_xla(group)
    tell(why_outside_xla=why_outside)
    for name, subject in () if why_outside else networks.INSIDE_XLA.items():
        checks[name] = functools.partial(_compared, group, asked, subject, inside_xla=True)
    results = []
    for name, check in checks.items():
        tell(stage=f"checking the {name}")
        try:
            ok, detail = check()
        except (tf.errors.OpError, Error) as error:
            ok, detail = False, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        results.append({"check": name, "ok": ok, "detail": detail})
        tell(checks=results)
    why_outside = _why_outside_xla(group)  # a step's copies may have come apart since
    tell(why_outside_xla=why_outside)
    if all(result["ok"] for result in results):  # the speed of a wrong result means nothing
        _time_all(group, shared=placed.shared, both_ways=not why_outside)
    return tell(stage=None)


def _why_outside_xla(group: Group) -> str:
    """Steps are right either way, so a reason is no failure."""
    try:
        teams.of(group)
    except OutsideError as error:
        return str(error)
    return ""


def _sum(x: tf.Tensor) -> tf.Tensor:
    return tf.zeros_like(x) + tf.reduce_sum(x, 0)


# A function whose every example depends on all others, a dtype, and the numbers in an example.
_COLLECTIVES: dict[str, tuple[NestFunction, str, int]] = {
    "all-reduce of floats": (_sum, "float32", 1 << 20),
    "all-reduce of integers": (_sum, "int64", 1000),
    "all-gather": (lambda x: tf.reverse(x, [0]), "float32", 1000),
}


def _collective(group: Group, function: NestFunction, dtype: str, width: int) -> Verdict:
    """Whole numbers add up exactly. The slices are uneven, and every device's result counts."""
    given = np.random.default_rng(0).integers(-999, 999, (group.replicas + 1, width)).astype(dtype)
    with groups.entered(group):
        got = tfmulti.step(function)(given).numpy()
    with tf.device(groups.HOST):
        wrong = int(np.sum(got != function(given).numpy()))
    return not wrong, f"{wrong} of {got.size} numbers are wrong" if wrong else "exact"


def _compared(group: Group, asked: Facts, subject: Subject, *, inside_xla: bool = False) -> Verdict:
    """An uneven batch keeps the collectives outside XLA."""
    models, starts = [], []

    def build() -> keras.Model:
        models.append(subject.build())
        starts.append(models[-1].get_weights())
        return models[-1]

    size = 4 * group.replicas + (0 if inside_xla else 1)
    shard = subject.shard or group.settings.shard
    with tfmulti.scope(**{**asked, "dtype": subject.dtype or "float32", "shard": shard}):
        report = tfmulti.check(build, subject.examples(3 * size), steps=3, batch_size=size)
    # A fault that all devices share would leave them equal.
    if all(map(np.array_equal, starts[0], models[0].get_weights())):
        return False, "training on one device changed no weight"
    on_all = models[-1]  # `check` builds those for one device first
    if not _predicts_as_the_cpu(on_all, subject, size):
        return False, "its predictions differ from the CPU's"
    detail = f"weights differ from one device's by {report.largest_difference:.1e} at most"
    detail += "" if report else f", first in {report.first_layer}"
    if inside_xla and (reason := _why_it_ran_outside(on_all)):
        detail += f" (outside XLA, because {reason})"
    return report.matches, detail


def _why_it_ran_outside(model: keras.Model) -> str:
    """`explain` only plans a step. Compiling it or running it may show more."""
    summaries = (form.summary for form in model.train_function.program.partitioned)
    return next((summary.why_outside for summary in summaries if not summary.inside_xla), "")


def _predicts_as_the_cpu(model: keras.Model, subject: Subject, size: int) -> bool:
    x = subject.examples(size)[0]
    with groups.outside_scope(), tf.device(groups.HOST):
        twin = subject.build()
        twin.set_weights(model.get_weights())
        expected = twin(x).numpy()
    error = np.abs(model.predict_on_batch(x) - expected).max()
    return bool(error < _ROUNDING * np.abs(expected).max())


def _time_all(group: Group, *, shared: bool, both_ways: bool) -> None:
    # NCCL, which is stock's default, refuses logical devices that share a GPU.
    copying = tf.distribute.ReductionToOneDevice() if shared else None
    stock = functools.cache(lambda: tf.distribute.MirroredStrategy(group.devices, copying))
    contenders: dict[str, tuple[int, Callable[[], AbstractContextManager[object]]]] = {
        "one": (1, lambda: groups.entered(strategy.narrowed(group, group.devices[:1]))),
        "tfmulti": (group.replicas, lambda: groups.entered(group)),
    }
    if both_ways:
        outside = dataclasses.replace(group.settings, xla_collectives=False)
        apart = dataclasses.replace(group, settings=outside)
        contenders["outside_xla"] = (group.replicas, lambda: groups.entered(apart))
    contenders["stock"] = (group.replicas, lambda: stock().scope())  # last, in case it fails
    subjects = networks.timed(on_gpus=group.has_gpus)
    speeds: dict[str, dict[str, float]] = {name: {} for name in subjects}
    for contender, (devices, entered) in contenders.items():
        for name, subject in subjects.items():
            tell(stage=f"timing the {name} ({contender})", optional=contender == "stock")
            with entered():
                model = subject.build()
            speeds[name][contender] = _examples_a_second(model, subject, devices * _EXAMPLES)
            tell(speeds=speeds)


def _examples_a_second(model: keras.Model, subject: Subject, size: int) -> float:
    with tf.device(groups.HOST):
        data = tf.data.Dataset.from_tensors(subject.examples(size)).repeat().prefetch(2)
    return max(windows.of_fit(model, data, size, windows.Windows(3, 2, _SECONDS)))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
    os._exit(0)  # a broken driver can hang TensorFlow's shutdown
