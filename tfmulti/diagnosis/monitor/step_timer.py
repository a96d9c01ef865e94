"""Time the steps of a `fit`, and the part of each that is spent fetching its batches."""

import collections
import dataclasses
import itertools
import statistics
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from tfmulti.aliases import Nest, NestFunction
from tfmulti.compat.epochs import FETCHES_EAGERLY
from tfmulti.devices.slices import example_count, has_examples
from tfmulti.diagnosis.monitor import clock
from tfmulti.input.batches import Batch

# A batch that is ready still takes this long to hand over, and a pipeline this long to start.
HANDOVER, _START = 0.0005, 0.02
# Where Keras fetches inside its graph, a batch is taken out to be timed only this often.
_SAMPLE_SECONDS = 0.04
MOST_SIZES = 8


@dataclasses.dataclass
class Totals:
    """Sums over steps."""

    batches: float = 0
    examples: float = 0
    waited: float = 0.0
    stepping: float = 0.0  # seconds in the train function, with the wait
    between: float = 0.0  # seconds from one call of it to the next

    def add(self, other: "Totals") -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value

    @property
    def seconds(self) -> float:
        return self.stepping + self.between

    @property
    def examples_per_second(self) -> float:
        return self.examples / self.seconds if self.seconds else 0.0

    @property
    def input_wait(self) -> float:
        return min(self.waited / self.seconds, 1.0) if self.seconds else 0.0


class StepTimer:
    """Stands between Keras's loop and the model's train function, one call at a time."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._function: NestFunction = lambda _: None  # until `begin`
        self._in_graph = model.steps_per_execution > 1 or not FETCHES_EAGERLY
        self._call = Totals()
        self._waits: collections.deque[float] = collections.deque(maxlen=9)  # the last seen
        self._usual_wait = 0.0
        self._sizes: set[int] = set()
        self._began = self._due = 0.0
        self._ended: float | None = None
        self._tracing = self._has_run_in_graph = False
        self.sample: Batch | Nest = None  # the first batch
        self.examples = 0  # of the largest batch
        self.busy: collections.deque[float] = collections.deque(maxlen=1000)  # a step's seconds

    def new_epoch(self) -> None:
        self._ended = None

    def begin(self) -> None:
        """Take the next call. The model has its function back before that runs, or can fail."""
        self._function = self._model.train_function
        vars(self._model)["train_function"] = self._run
        self._call, self._tracing, self._began = Totals(), False, clock.now()

    def end(self) -> tuple[Totals, bool]:
        """The call that just ended, and whether it was steady: it had nothing to trace."""
        now, call = clock.now(), self._call
        call.stepping = now - self._began
        call.between = self._began - (self._ended or self._began)
        self._ended = now
        if not call.batches:
            call.batches = self._model.steps_per_execution
            call.examples = self.examples * call.batches
            call.waited = min(self._usual_wait * call.batches, call.stepping)
        elif not self._tracing:
            if self._in_graph:  # the median, or one stall would count for all the unseen calls
                self._waits.append(call.waited / call.batches)
                self._usual_wait = statistics.median_low(self._waits)
            self.busy.append((call.stepping - call.waited) / call.batches)
            self._due = now + _SAMPLE_SECONDS * call.batches - call.stepping
        return call, not self._tracing

    def _run(self, iterator: Iterator[Batch | Nest]) -> Nest:
        vars(self._model)["train_function"] = self._function
        self._began = clock.now()  # again, now that the other callbacks have run
        if self._in_graph and self._began < self._due and isinstance(iterator, tf.data.Iterator):
            self._tracing, self._has_run_in_graph = not self._has_run_in_graph, True
            return self._function(iterator)
        fetched = self._fetch(iterator)
        return self._function(itertools.chain([next(fetched)], fetched))

    def _fetch(self, iterator: Iterator[Batch | Nest]) -> Iterator[Batch | Nest]:
        call = self._call
        while True:
            began = clock.now()
            batch = next(iterator, None)
            if batch is None:
                return
            allowed = HANDOVER if self._ended or call.batches else _START
            call.waited += max(clock.now() - began - allowed, 0.0)
            examples = examples_in(batch)
            call.batches += 1
            call.examples += examples
            if examples not in self._sizes and len(self._sizes) < MOST_SIZES:
                self._sizes.add(examples)
                self._tracing = True
                self.examples = max(self.examples, examples)
                self.sample = batch if self.sample is None else self.sample
            yield batch


def examples_in(batch: object) -> int:
    """The length of a batch's first tensor or array."""
    if isinstance(batch, Batch):
        return batch.total
    for leaf in tf.nest.flatten(batch):
        pieces = leaf.values if isinstance(leaf, tf.distribute.DistributedValues) else [leaf]
        if isinstance(leaf, np.ndarray) and leaf.ndim:
            return len(leaf)
        if has_examples(pieces[0]) and not isinstance(leaf, tf.Variable | keras.Variable):
            return sum(int(example_count(piece)) for piece in pieces)
    return 1
