"""Measure one `fit` for a `Monitor`."""

import dataclasses
import functools
from collections.abc import Iterator

import keras
import tensorflow as tf

from tfmulti.aliases import Function, NestFunction
from tfmulti.compat import keras_models, saving
from tfmulti.devices import group as groups
from tfmulti.diagnosis.monitor import reports
from tfmulti.diagnosis.monitor.advice import Setup
from tfmulti.diagnosis.monitor.fit_timer import FitTimer
from tfmulti.diagnosis.monitor.gpu_usage import Gauges
from tfmulti.diagnosis.monitor.time_spent import Laps, Timesheet
from tfmulti.diagnosis.monitor.verdict import Report
from tfmulti.hardware.gpus import GIB
from tfmulti.input import offloading, stopwatch
from tfmulti.training import trainer


class MonitoredFit:
    """The measurements of a running `fit` of `model` on `data`."""

    def __init__(self, model: keras.Model, data: object) -> None:
        self._model, self._setup = model, _setup_of(data, groups.owner(model))
        self._venue = reports.Venue.of_model(model)
        self._timer = FitTimer(model)
        self._run, self._epoch = Laps(), Laps()
        self._first_reading = 0
        self.gauges = Gauges(reports.gpus_of(self._venue.group))
        self.timesheet = Timesheet()
        self.traffic = 0.0  # the seconds that a step communicates

    def begin_epoch(self) -> None:
        self._epoch = Laps()
        self._timer.watch.restart()
        self.gauges.thin()
        self.gauges.postpone()
        self._first_reading = len(self.gauges.readings)
        self.timesheet.begin_epoch()

    def begin_step(self) -> None:
        self.timesheet.begin_step(is_first=not self._epoch.usual.batches)
        self._timer.begin()

    def end_step(self) -> None:
        lap = self._timer.end()
        self._epoch.add(lap)
        self._run.add(lap)
        self.gauges.after(lap)
        self.timesheet.end_step()

    def end_epoch(self) -> dict[str, float]:
        """Returns the epoch's figures for the logs."""
        self.timesheet.end_epoch()
        self.gauges.read(now=len(self.gauges.readings) == self._first_reading)
        totals = self._epoch.usual
        logs = {"examples_per_second": totals.examples_per_second, "input_wait": totals.input_wait}
        for gpu in self.gauges.use(self._first_reading):
            if gpu.load is not None:
                logs[f"gpu{gpu.index}_load"] = gpu.load
            if gpu.memory is not None:
                logs[f"gpu{gpu.index}_memory"] = gpu.memory / GIB
        return logs

    def report(self) -> Report | None:
        """For the time until now. None if there was no step."""
        if not self._run.usual.batches:
            return None
        model, spent, began = self._model, self.timesheet.spent(self._run), stopwatch.now()
        setup = dataclasses.replace(
            self._setup,
            is_half=keras_models.is_half(model),
            is_eager=keras_models.is_eager(model),
            is_grouped=model.steps_per_execution > 1,
        )
        size, traces = self._timer.watch.largest(), _traces(model.train_function)
        steps = reports.Steps(self._venue, setup, self._run, size, traces, self.traffic)
        report = reports.report(steps, self.gauges, spent)
        self.timesheet.leave_out(stopwatch.now() - began)
        return report


def _traces(function: NestFunction) -> list[Function]:
    if isinstance(function, trainer.LoopFunction):
        return function.traces()
    return saving.step_traces(function)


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
