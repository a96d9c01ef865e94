"""A function written for one device, run on all of a group's: feed, trace, partition, run."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import tensorflow as tf

from tfmulti.aliases import Function, Nest
from tfmulti.compat.state import variables
from tfmulti.devices.group import Group
from tfmulti.input import distribution
from tfmulti.input.batches import Batch
from tfmulti.log import logger
from tfmulti.partition.partitioner import Partitioned
from tfmulti.partition.summary import Summary
from tfmulti.training import op_sources, operands, partitioning, recovery, running, stuck, trace
from tfmulti.training.operands import Kind, Operands
from tfmulti.training.retracing import Traces
from tfmulti.training.running import Runnable
from tfmulti.training.traced_step import TracedStep

LEAST_SPLIT = 0.75  # of a step's work; below that it gets a warning
_MOST_SHAPES = 1000  # that are remembered, so that ever new lengths do not fill the memory


class Program:
    """Calling it runs `function` on a `Batch`, with the result that one device would give."""

    def __init__(
        self,
        group: Group,
        function: Callable[[Nest], Nest],
        name: str,
        *,
        eager: bool = False,
        compiled: bool = False,
    ) -> None:
        self._group, self._function, self._name = group, function, name
        self._eager, self._compiled = eager, compiled
        self._traces: dict[Kind, Traces[TracedStep]] = {}
        self._runnables: dict[tuple[object, ...], Runnable] = {}  # by the operands' key
        self._generation = variables.generation()
        self._key = recovery.collectives_key(group)
        self._has_warned = False
        self.takes_whole = False  # a mesh divides batches otherwise than the feed does

    def __call__(self, batch: Batch) -> Nest:
        stuck.check(self._group)
        if self._eager or tf.config.functions_run_eagerly():
            return self._eagerly(batch)
        step, given = self._prepare(batch)
        if step.partitioned.summary.split_share < LEAST_SPLIT and not self._has_warned:
            self._warn(self.summary(batch))
        return running.run(self._group, step, given.tensors())

    def _prepare(self, batch: Batch) -> tuple[Runnable, Operands]:
        """Trace and partition the step, unless an earlier batch had the same shapes."""
        self._forget_what_is_stale()
        given = (operands.whole if self.takes_whole else operands.sliced)(self._group, batch)
        if step := self._runnables.get(given.key):
            return step, given
        traced = self._trace(given)
        if traced.grid and not self.takes_whole:
            self.takes_whole, given = True, operands.whole(self._group, batch)
        step = partitioning.runnable(self._group, traced, given, compiled=self._compiled)
        if len(self._runnables) < _MOST_SHAPES:
            self._runnables[given.key] = step
        return step, given

    def _trace(self, given: Operands) -> TracedStep:
        group, batch = self._group, given.batch
        make = functools.partial(trace.trace, group, self._function, batch.form, batch.transform)
        keep = functools.partial(TracedStep, group, self._name)
        specs = [operand.spec for operand in given.described(given.counts)]
        known = self._traces.setdefault(given.kind, Traces(make, keep))
        return known.of(specs, batch.divided, varies=batch.varies)

    def _forget_what_is_stale(self) -> None:
        """A trace is stale once one of its variables has moved, and its forms after a new key."""
        if self._generation != variables.generation():
            self._generation = variables.generation()
            if any(variables.is_retired(v) for traced in self._traced for v in traced.held):
                self._traces.clear()
                self._runnables.clear()
        if self._key != recovery.collectives_key(self._group):
            self._key = recovery.collectives_key(self._group)
            self._runnables.clear()
            for traced in self._traced:
                traced.partitioned.clear()

    @property
    def _traced(self) -> list[TracedStep]:
        return list(itertools.chain(*self._traces.values()))

    @property
    def functions(self) -> list[Function]:
        """The concrete functions traced so far."""
        return [traced.function for traced in self._traced]

    @property
    def partitioned(self) -> list[Partitioned]:
        """Their forms for several devices."""
        return [form for traced in self._traced for form in traced.partitioned.values()]

    def summary(self, batch: Batch) -> Summary:
        """How the step is partitioned for such a batch. It is not run."""
        # As on GPUs, where no device has the whole of an input.
        batch = dataclasses.replace(batch, parts=batch.by_device(self._group))
        return self._prepare(batch)[0].partitioned.summary

    def divides(self, batch: Batch) -> bool:
        """Whether the devices would share any work on this batch. It is not run."""
        step = self._prepare(batch)[0]
        return bool(step.partitioned.summary.split_work or step.trace.grid)

    def _eagerly(self, batch: Batch) -> Nest:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s runs eagerly, and so on one device of %d. To use them all, leave "
                "run_eagerly and tf.config.run_functions_eagerly off.",
                self._name,
                self._group.replicas,
            )
        element = batch.form.fill(distribution.all_gather(self._group, batch))
        with trace.on_one_device(self._group), tf.device(self._group.devices[0]):
            return self._function(trace.mapped(element, batch.transform))

    def _warn(self, summary: Summary) -> None:
        self._has_warned = True
        largest = max(summary.gathers, key=lambda gather: gather.size, default=None)
        cause = f" {op_sources.describe(largest.op)} needs the whole batch." if largest else ""
        logger.warning(
            "%s does %d%% of its work on the whole batch on every device, so more devices help "
            "little.%s The result is right. tfmulti.explain(model, data) tells more.",
            self._name,
            100 - math.floor(100 * summary.split_share),
            f" The cause is that {summary.fallback}." if summary.fallback else cause,
        )
