"""Measure a hand-written loop of `tfmulti.step` calls for a `Monitor`."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeVar

import tensorflow as tf

from tfmulti.data.maps import programs
from tfmulti.devices import group as groups
from tfmulti.diagnosis.monitor import clock, reports
from tfmulti.diagnosis.monitor.advice import Setup
from tfmulti.diagnosis.monitor.gpu_usage import Gauges
from tfmulti.diagnosis.monitor.step_timer import HANDOVER, MOST_SIZES, Totals, examples_in
from tfmulti.diagnosis.monitor.time_spent import Spent
from tfmulti.training.step import Step

Result = TypeVar("Result")


@dataclasses.dataclass
class _Calls:
    """Those of one step."""

    steady: Totals = dataclasses.field(default_factory=Totals)
    tracing: Totals = dataclasses.field(default_factory=Totals)
    sizes: set[int] = dataclasses.field(default_factory=set)
    busy: collections.deque[float] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=1000)
    )


class Loop:
    """A watcher of steps that keeps their times."""

    def __init__(self) -> None:
        self.gauges = Gauges(reports.gpus_of(groups.latest()))
        self._calls: dict[Step, _Calls] = collections.defaultdict(_Calls)
        self._ended: float | None = None  # the last step
        self._waited = self._handed_over = 0.0  # since then
        self._is_timing = False
        self._began = clock.now()

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        if self._is_timing:
            yield
            return
        self._is_timing, began = True, clock.now()
        try:
            yield
        finally:
            self._is_timing, seconds = False, clock.now() - began
            self._waited += max(seconds - HANDOVER, 0.0)
            self._handed_over += min(seconds, HANDOVER)

    def run(self, step: Step, batch: object, call: Callable[[], Result]) -> Result:
        if not self._calls and not self.gauges.has_gpus:  # the scope may have opened meanwhile
            self.gauges = Gauges(reports.gpus_of(step.group()))
        self._is_timing, began = True, clock.now()
        try:
            result = call()
            tf.test.experimental.sync_devices()  # or its time would count for whoever waits next
        finally:
            self._is_timing = False
        now, examples, calls = clock.now(), examples_in(batch), self._calls[step]
        fetched = self._waited + self._handed_over
        between = max(began - (self._ended or self._began) - fetched, 0.0)
        if self._ended is None:  # building the model and the data is start-up
            between = 0.0
        one = Totals(1, examples, self._waited, now - began + fetched, between)
        if examples in calls.sizes or len(calls.sizes) >= MOST_SIZES:
            calls.steady.add(one)
            calls.busy.append(one.stepping - one.waited)
            self.gauges.read()
        else:
            calls.sizes.add(examples)
            calls.tracing.add(one)
            self.gauges.postpone()
        self._ended, self._waited, self._handed_over = now, 0.0, 0.0
        return result

    def spent(self) -> Spent:
        now, everyone = clock.now(), self._calls.values()
        # A step that was called only once has shown nothing but its start-up.
        repeated = [calls for calls in everyone if calls.steady.batches] or everyone
        each = [Spent.in_steps(calls.steady, calls.tracing) for calls in repeated]
        between = sum(calls.steady.between + calls.tracing.between for calls in everyone)
        spent = Spent(
            waiting=sum(one.waiting for one in each) + self._waited,
            working=sum(one.working for one in each),
            callbacks=between + max(now - (self._ended or now) - self._waited, 0.0),
        )
        return dataclasses.replace(spent, startup=max(now - self._began - spent.lasting, 0.0))

    def steps(self) -> reports.Steps | None:
        """The calls of the step that took the most time, or None if there were none."""
        if not self._calls:
            return None
        step, calls = max(self._calls.items(), key=lambda pair: pair[1].steady.stepping)
        totals = calls.steady if calls.steady.batches else calls.tracing
        graphs = [function.graph for function in step.functions]
        weights = graphs[0].trainable_variables if graphs else ()
        kinds = {t.dtype for g in graphs[:1] for op in programs.operations(g) for t in op.outputs}
        setup = Setup(
            is_half=bool(kinds & {tf.float16, tf.bfloat16}),
            is_eager=tf.config.functions_run_eagerly(),
            is_loop=True,
        )
        # Frozen weights and sparse gradients are left out of what the step all-reduces.
        share = step.reduced_bytes // (4 * len(weights)) if weights else 0
        gradients = [tf.TensorSpec([share])] * len(weights)
        place = reports.Place.of_group(step.group())
        return reports.Steps(place, setup, totals, max(calls.sizes), calls.busy, gradients)
