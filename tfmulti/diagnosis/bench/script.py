"""Run a user's script up to its first `fit` or loop of steps, and measure that. A child."""

import contextlib
import functools
import gc
import json
import os
import runpy
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import NoReturn

import keras
import tensorflow as tf

from tfmulti.compat import keras_models
from tfmulti.config import settings
from tfmulti.devices import group as groups
from tfmulti.diagnosis.bench import fit_timing, loop_timing
from tfmulti.diagnosis.bench.runs import ChildTask
from tfmulti.diagnosis.bench.windows import Windows
from tfmulti.diagnosis.child import tell
from tfmulti.errors import Error, RequestError
from tfmulti.runtime import mirror, placement
from tfmulti.training import watchers

_CHOICE = ("devices", "num_gpus", "max_gpus", "virtual_devices", "distribution_strategy")
_WRITERS = (
    (keras.Model, ("save", "save_weights", "export")),
    (keras.saving, ("save_model", "save_weights")),
    (keras.models, ("save_model",)),
    (tf.keras.models, ("save_model",)),
    (tf.train.Checkpoint, ("save", "write")),
    (tf.train.CheckpointManager, ("save",)),
    (tf.saved_model, ("save",)),
)


def main(request: ChildTask, argv: list[str]) -> None:
    _steer_scopes(request["settings"], request["count"])
    for owner, names in _WRITERS:
        for name in names:
            setattr(owner, name, functools.wraps(getattr(owner, name))(lambda *_, **__: None))

    def fit(model: keras.Model, *args: object, **kwargs: object) -> None:
        def measure() -> None:
            _take_over(model, request["count"])
            fit_timing.measure(model, args, kwargs, request)

        _end_with(measure)

    watch: loop_timing.LoopTimer = loop_timing.LoopTimer(
        Windows(request["steps"], request["repeats"]),
        request["batch_sizes"],
        lambda: _end_with(watch.measure),
    )
    keras.Model.fit = fit
    sys.argv[:] = argv
    sys.path[0] = os.path.dirname(os.path.realpath(argv[0]))
    tell(alive=True)
    try:
        with watchers.watching(watch):
            runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    if watch.has_trained:  # in a loop that ended before all its windows had
        _end_with(watch.measure)


def _end_with(measure: Callable[[], None]) -> NoReturn:
    """The process ends here, so that no `finally` or `except` of the script's saves anything."""
    status = 0
    try:
        with watchers.unwatched():
            measure()
    except BaseException as error:
        traceback.print_exc(limit=0 if isinstance(error, Error) else None)
        tell(error=" ".join(str(error).split())[:400])
        status = 1
    gc.collect()  # an iterator removes the half-written files of a `cache` as it goes
    for folder in gc.get_objects():
        if type(folder) is tempfile.TemporaryDirectory:
            shutil.rmtree(folder.name, ignore_errors=True)
    tell(done=not status)
    os._exit(status)


def _steer_scopes(asked: dict[str, object], count: int) -> None:
    """Every scope gets the first `count` of the devices that bench or the script asks for."""
    choice = settings.combine(asked, {}, {})
    forced = {name: getattr(choice, name) for name in _CHOICE} if asked else {}
    if set(asked) == {"virtual_devices"}:  # it says how to cut, and leaves open what
        forced = {"virtual_devices": choice.virtual_devices}
    settings.overrule({**forced, "worker_hosts": (), "task_index": None})

    def report(found: placement.Placement) -> None:
        pool = {"count": len(found.devices), "shared": found.shared}
        tell(pool={**pool, "gpus": len(found.plan.gpus), "uuids": found.plan.uuids})

    placement.limit(count, report)
    # A script with no scope starts TensorFlow itself. One with a scope may yet ask for less.
    with contextlib.suppress(*(() if asked else (RequestError,))):
        placement.place(settings.resolve())


def _take_over(model: keras.Model, count: int) -> None:
    """Put the model on the devices being measured, however the script placed it."""
    if hasattr(model, "split_plan"):
        return
    if not groups.owner(model):
        tell(unscoped=True)
        keras_models.forget_strategy(model)
        mirror.mirror(model)
    group = groups.owner(model)
    # `multi_gpu_model(model, 2)` leaves it on fewer.
    if group and group.replicas < count:
        mirror.mirror(model)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])
