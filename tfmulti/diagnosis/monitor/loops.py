"""Measure a hand-written loop of `tfmulti.step` calls for a `Monitor`."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from tfmulti.compat.graph import reading
from tfmulti.diagnosis.monitor import reports
from tfmulti.diagnosis.monitor.advice import Setup
from tfmulti.diagnosis.monitor.gpu_usage import Gauges
from tfmulti.diagnosis.monitor.time_spent import Laps, Spent
from tfmulti.diagnosis.monitor.verdict import Report
from tfmulti.input import stopwatch
from tfmulti.input.batches import examples_in
from tfmulti.training import traffic
from tfmulti.training.watchers import Watched, Watcher

Result = TypeVar("Result")


class MonitoredLoop(Watcher):
    """A watcher of steps that keeps their times."""

    def __init__(self) -> None:
        self.gauges = Gauges(())  # until the first step shows the devices
        self._laps: dict[Watched, Laps] = collections.defaultdict(Laps)
        self._watch, self._began = stopwatch.Stopwatch(), stopwatch.now()

    def fetching(self) -> contextlib.AbstractContextManager[None]:
        return self._watch.fetching()

    def run(self, step: Watched, batch: object, call: Callable[[], Result]) -> Result:
        if not self._laps:
            self.gauges = Gauges(reports.gpus_of(step.group()))
        self._watch.begin()
        result = call()
        tf.test.experimental.sync_devices()  # or its time would count for whoever waits next
        self._watch.count(examples_in(batch), step)
        lap = self._watch.end()
        self._laps[step].add(lap)
        self.gauges.after(lap)
        return result

    def report(self) -> Report | None:
        """For the step that took the most time. None if there was no step."""
        if not self._laps:
            return None
        spent = self._spent()
        step, laps = max(self._laps.items(), key=lambda pair: pair[1].steady.stepping)
        traces, group = step.functions, step.group()
        ops = reading.operations(traces[0].graph) if traces else []
        setup = Setup(
            is_half=any(t.dtype in (tf.float16, tf.bfloat16) for op in ops for t in op.outputs),
            is_eager=tf.config.functions_run_eagerly(),
            is_loop=True,
        )
        seconds = 0.0
        if group and group.workers == 1:  # other workers need not have a monitor here
            seconds = traffic.seconds(group, traffic.bytes_of(step.summaries))
        venue, size = reports.Venue.of_group(group), self._watch.largest(step)
        steps = reports.Steps(venue, setup, laps, size, traces, seconds)
        return reports.report(steps, self.gauges, spent)

    def _spent(self) -> Spent:
        everyone, after_last = self._laps.values(), self._watch.end()
        # A step that was called only once has shown nothing but its start-up.
        repeated = [laps for laps in everyone if laps.steady.batches] or everyone
        in_steps = [Spent.in_steps(laps) for laps in repeated]
        between = sum(laps.steady.between + laps.tracing.between for laps in everyone)
        spent = Spent(
            waiting=sum(part.waiting for part in in_steps) + after_last.waited,
            working=sum(part.working for part in in_steps),
            callbacks=between + after_last.between,
        )
        startup = max(stopwatch.now() - self._began - spent.lasting, 0.0)
        return dataclasses.replace(spent, startup=startup)
