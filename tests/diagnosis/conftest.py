"""A clock that moves only when a test says so, so that no verdict rests on the machine's speed."""

import contextlib
import itertools

import pytest
import tensorflow as tf

from tfmulti.diagnosis.monitor import costs, fits
from tfmulti.diagnosis.monitor.fit_timer import FitTimer
from tfmulti.input import stopwatch
from tfmulti.training import step as step_module
from tfmulti.training import traffic, watchers


class Clock:
    def __init__(self, monkeypatch):
        self.seconds, self._patch = 1.0, monkeypatch
        monkeypatch.setattr(stopwatch, "now", lambda: self.seconds)

    def sleep(self, seconds):
        self.seconds += seconds

    def plant(self, model, *, step, wait=0, compute=0, communication=0, validation=0, tracing=0):
        """Give each batch of the model's `fit` these seconds, and its first calls `tracing`."""
        estimate = costs.Costs(step - compute - communication, compute, 0)
        self._patch.setattr(costs, "of", lambda *_: estimate)
        self._patch.setattr(traffic, "seconds", lambda *_: communication)
        self._patch.setattr(fits, "_traces", lambda _: [None])
        fetch = FitTimer._fetch

        def slowly(batches):
            for batch in batches:
                self.sleep(wait)
                yield batch

        def costing(function, seconds, wait_in_graph):
            extras = itertools.chain([tracing], itertools.repeat(0))

            def call(batches):
                logs = function(batches)
                each = seconds + (wait_in_graph if isinstance(batches, tf.data.Iterator) else 0)
                self.sleep(each * model.steps_per_execution + next(extras))
                return logs

            return call

        self._patch.setattr(FitTimer, "_fetch", lambda own, batches: fetch(own, slowly(batches)))
        model.make_train_function()
        model.make_test_function()
        vars(model).update(
            train_function=costing(model.train_function, step, wait),
            test_function=costing(model.test_function, validation, 0),
        )

    @contextlib.contextmanager
    def planted_in_steps(self, *, step, wait):
        """Inside a monitor's block: the seconds of each `tfmulti.step`, and of each fetch."""
        run, clock = watchers.run, self

        class Slow:
            def fetching(self):
                clock.sleep(0 if clock.has_batch else wait)
                clock.has_batch = True
                return contextlib.nullcontext()

            def run(self, own, batch, call):
                clock.has_batch = False
                return call()

        def costing(own, batch, call):
            return run(own, batch, lambda: (self.sleep(step), call())[1])

        self.has_batch = False
        self._patch.setattr(step_module.watchers, "run", costing)
        with watchers.watching(Slow()):
            yield


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)
