"""Measure one `fit` for a `Monitor`."""

import dataclasses
import functools
from collections.abc import Iterator

import keras
import tensorflow as tf

from tfmulti.compat import keras_models
from tfmulti.devices import group as groups
from tfmulti.diagnosis.monitor import reports, timings
from tfmulti.diagnosis.monitor.advice import Setup
from tfmulti.diagnosis.monitor.gpu_usage import Gauges
from tfmulti.diagnosis.monitor.step_timer import StepTimer, Totals
from tfmulti.diagnosis.monitor.time_spent import Ledger, Spent
from tfmulti.hardware.gpus import GIB
from tfmulti.input import offloading


class Fit:
    """The measurements of a running `fit` of `model` on `data`."""

    def __init__(self, model: keras.Model, data: object) -> None:
        self._model, self._setup = model, _setup_of(data, groups.owner(model))
        self._timer = StepTimer(model)
        self._run = {True: Totals(), False: Totals()}  # by whether the steps were steady
        self._epoch = {True: Totals(), False: Totals()}
        self._first_reading = 0
        group = groups.latest() if hasattr(model, "split_plan") else groups.owner(model)
        self.gauges = Gauges(reports.gpus_of(group))
        self.ledger = Ledger()

    def begin_epoch(self) -> None:
        self._epoch = {True: Totals(), False: Totals()}
        self._timer.new_epoch()
        self.gauges.thin()
        self.gauges.postpone()
        self._first_reading = len(self.gauges.readings)
        self.ledger.begin_epoch()

    def begin_step(self) -> None:
        self.ledger.begin_step(is_first=not _best(self._epoch).batches)
        self._timer.begin()

    def end_step(self) -> None:
        call, steady = self._timer.end()
        self._epoch[steady].add(call)
        self._run[steady].add(call)
        if steady:
            self.gauges.read()
        else:
            self.gauges.postpone()
        self.ledger.end_step()

    def end_epoch(self) -> dict[str, float]:
        """Returns the epoch's figures for the logs."""
        self.ledger.end_epoch()
        self.gauges.read(now=len(self.gauges.readings) == self._first_reading)
        totals = _best(self._epoch)
        logs = {"examples_per_second": totals.examples_per_second, "input_wait": totals.input_wait}
        for gpu in self.gauges.use(self._first_reading):
            if gpu.load is not None:
                logs[f"gpu{gpu.index}_load"] = gpu.load
            if gpu.memory is not None:
                logs[f"gpu{gpu.index}_memory"] = gpu.memory / GIB
        return logs

    def spent(self) -> Spent:
        return self.ledger.spent(self._run[True], self._run[False])

    def steps(self) -> reports.Steps | None:
        """None if there were none."""
        model, timer, totals = self._model, self._timer, _best(self._run)
        if not totals.batches:
            return None
        setup = dataclasses.replace(
            self._setup,
            is_half=any(
                e.compute_dtype in ("float16", "bfloat16") for e in keras_models.layers(model)
            ),
            is_eager=model.run_eagerly or tf.config.functions_run_eagerly(),
            is_grouped=model.steps_per_execution > 1,
        )
        place, passes = reports.Place.of_model(model), functools.partial(timings.passes, model)
        gradients, timed = _dense_gradients(model), functools.partial(passes, timer.sample)
        return reports.Steps(place, setup, totals, timer.examples, timer.busy, gradients, timed)


def _best(totals: dict[bool, Totals]) -> Totals:
    return totals[bool(totals[True].batches)]


def _dense_gradients(model: keras.Model) -> list[tf.TensorSpec]:
    tables = (
        layer for layer in keras_models.layers(model) if isinstance(layer, keras.layers.Embedding)
    )
    sparse = {id(weight) for layer in tables for weight in layer.weights}
    return [tf.TensorSpec(w.shape, w.dtype) for w in model.trainable_weights if id(w) not in sparse]


def _setup_of(data: object, group: groups.Group | None) -> Setup:
    if isinstance(data, keras.utils.PyDataset):
        return Setup("PyDataset", data.workers, data.use_multiprocessing)
    if hasattr(data, "num_workers"):
        return Setup("DataLoader", data.num_workers)
    if isinstance(data, Iterator):
        return Setup("generator")
    is_arrays = all(hasattr(leaf, "__array__") for leaf in tf.nest.flatten(data))
    remedies = functools.partial(offloading.remedies, group, data)
    return Setup("arrays" if is_arrays else "tf.data", for_dataset=remedies)
