"""Put a stopwatch between Keras's loop and a model's train function."""

import collections
import itertools
import statistics
from collections.abc import Iterator

import keras
import tensorflow as tf

from tfmulti.aliases import Nest, NestFunction
from tfmulti.compat.epochs import FETCHES_EAGERLY
from tfmulti.input import stopwatch
from tfmulti.input.batches import Batch, examples_in
from tfmulti.input.stopwatch import Stopwatch, Totals

# Where Keras fetches inside its graph, a batch is taken out to be timed only this often.
_SAMPLE_SECONDS = 0.04


class FitTimer:
    """It stands in for the train function for one call at a time."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._function: NestFunction = lambda _: None  # until `begin`
        self._in_graph = model.steps_per_execution > 1 or not FETCHES_EAGERLY
        self._waits: collections.deque[float] = collections.deque(maxlen=9)  # the last seen
        self._due = 0.0
        self._has_run_in_graph = False
        self.watch = Stopwatch()

    def begin(self) -> None:
        """Take the next call. The model has its function back before that runs, or can fail."""
        self._function = self._model.train_function
        vars(self._model)["train_function"] = self._run

    def end(self) -> Totals:
        """The call that has just ended."""
        lap = self.watch.end()
        if not lap.batches:  # Keras fetched them, so the calls that were seen stand for this one
            lap.batches = self._model.steps_per_execution
            lap.examples = self.watch.largest() * lap.batches
            usual = statistics.median_low(self._waits or [0.0])  # a mean would spread one stall
            lap.waited = min(usual * lap.batches, lap.stepping)
            lap.first_times, self._has_run_in_graph = 0 if self._has_run_in_graph else 1, True
        elif not lap.first_times:
            self._waits.append(lap.waited / lap.batches)
            self._due = stopwatch.now() + _SAMPLE_SECONDS * lap.batches - lap.stepping
        return lap

    def _run(self, iterator: Iterator[Batch | Nest]) -> Nest:
        vars(self._model)["train_function"] = self._function
        self.watch.begin()
        if (
            self._in_graph
            and stopwatch.now() < self._due
            and isinstance(iterator, tf.data.Iterator)
        ):
            return self._function(iterator)
        fetched = self._fetch(iterator)
        return self._function(itertools.chain([next(fetched)], fetched))

    def _fetch(self, iterator: Iterator[Batch | Nest]) -> Iterator[Batch | Nest]:
        while True:
            with self.watch.fetching():
                batch = next(iterator, None)
            if batch is None:
                return
            self.watch.count(examples_in(batch))
            yield batch
