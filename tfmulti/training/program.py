"""A function written for one device, traced once and partitioned over a group's devices."""

import contextlib
import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from tfmulti.aliases import Function, Nest, Tensor
from tfmulti.compat.graph import tracing
from tfmulti.compat.state import lazy_sync, variables
from tfmulti.devices import mirroring, slices
from tfmulti.devices.grid import Grid
from tfmulti.devices.group import HOST, Group
from tfmulti.devices.xla import teams
from tfmulti.devices.xla.team import Team
from tfmulti.input import distribution
from tfmulti.input.batches import Batch
from tfmulti.log import logger
from tfmulti.multiworker import agreement, peers, traces
from tfmulti.partition import traced
from tfmulti.partition.nodes import Mesh
from tfmulti.partition.partitioner import Partitioned
from tfmulti.partition.summary import Summary
from tfmulti.training import op_sources, recovery, sharding, signatures, stuck, trace
from tfmulti.training.retracing import Traces
from tfmulti.training.signatures import Operand
from tfmulti.training.traced_step import TracedStep

LEAST_SPLIT = 0.75  # of a step's work; below that it gets a warning
_MOST_SHAPES = 1000  # that are remembered, so that ever new lengths do not fill the memory

# What batches must share to share a trace: their form, and their tensors' types and ranks.
_Kind: TypeAlias = tuple[object, ...]

# Collectives of one size share a key, so two threads must not run steps that have some at once.
_collectives = threading.Lock()


def mesh_of(group: Group, grid: Grid | None = None) -> Mesh:
    """The group's devices as the partitioner sees them."""
    return Mesh(
        group.devices,
        HOST,
        group.workers,
        group.worker,
        group.prefetch,
        group.all_reduce,
        recovery.collectives_key(group),
        group.settings.num_packs,
        group.same_draws,
        compares_data=group.settings.worker_data == "auto",
        grid=grid,
    )


@dataclasses.dataclass(frozen=True)
class _Call:
    """How batches of one shape are run."""

    trace: TracedStep
    partitioned: Partitioned
    numbers: list[tf.Tensor]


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
        self._traces: dict[_Kind, Traces[TracedStep]] = {}
        self._calls: dict[tuple[object, ...], _Call] = {}  # by the shapes of a batch
        self._generation = variables.generation()
        self._key = recovery.collectives_key(group)
        self._has_warned = False
        self.takes_whole = False  # a mesh divides batches otherwise than the feed does

    @property
    def functions(self) -> list[Function]:
        """The concrete functions traced so far."""
        return [each.function for known in self._traces.values() for each in known]

    @property
    def partitioned(self) -> list[Partitioned]:
        """Their forms for several devices."""
        return [p for known in self._traces.values() for t in known for p in t.partitioned.values()]

    def __call__(self, batch: Batch) -> Nest:
        stuck.check(self._group)
        if self._eager or tf.config.functions_run_eagerly():
            return self._eagerly(batch)
        call, tensors = self._prepare(batch)
        summary = call.partitioned.summary
        if summary.split_share < LEAST_SPLIT and not self._has_warned:
            self._warn(self.summary(batch))
        if self._group.workers > 1:
            agreement.after_lone_restore(call.trace, call.trace.unsharded)
        lazy_sync.catch_up(call.trace.mirrored)
        held = call.trace.sharded
        locks = summary.collectives and self._group.all_reduce != "one_device"
        try:
            with (
                _collectives if locks else contextlib.nullcontext(),
                sharding.stepping(self._group, held) if held else contextlib.nullcontext(),
                peers.waiting(self._group),
                recovery.stepping(self._group, call.trace.grid, communicates=bool(locks)),
            ):
                results = call.partitioned([*tensors, *call.trace.captures(), *call.numbers])
        except BaseException as error:  # some devices may have got further than others
            stuck.check(self._group)
            mirroring.equalize([*call.trace.mirrored, *held])
            if located := op_sources.with_origin(error, call.trace.ops):
                raise located from None
            raise
        mirroring.equalize(call.trace.foreign)
        return tracing.pack_results(call.trace.function, results)

    def summary(self, batch: Batch) -> Summary:
        """How the step is partitioned for such a batch. It is not run."""
        # As on GPUs, where no device has the whole of an input.
        batch = dataclasses.replace(batch, parts=batch.by_device(self._group))
        return self._prepare(batch)[0].partitioned.summary

    def divides(self, batch: Batch) -> bool:
        """Whether the devices would share any work on this batch. It is not run."""
        call = self._prepare(batch)[0]
        return bool(call.partitioned.summary.split_work or call.trace.grid)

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

    def _prepare(self, batch: Batch) -> tuple[_Call, list[tf.Tensor]]:
        if self._generation != variables.generation():
            self._drop_stale_traces()
        if self._key != recovery.collectives_key(self._group):
            self._key = recovery.collectives_key(self._group)
            self._calls.clear()
            for each in itertools.chain(*self._traces.values()):
                each.partitioned.clear()
        counts = batch.device_counts(self._group)
        columns = self._columns(batch, counts)
        types = ((type(c[0]), c[0].dtype, c[0].shape.rank) for c in columns)
        kind = (batch.form.key, batch.transform, *types)
        key = (kind, counts, batch.zipped, *(tuple(t.shape) for column in columns for t in column))
        call = self._calls.get(key) or self._call(kind, batch, columns, counts)
        if call is None:
            self.takes_whole = True
            self._calls.clear()
            return self._prepare(batch)
        if len(self._calls) < _MOST_SHAPES:
            self._calls[key] = call
        return call, tf.nest.flatten(columns, expand_composites=True)

    def _columns(self, batch: Batch, counts: tuple[int, ...]) -> list[Sequence[Tensor]]:
        """Each tensor of the batch: whole, or as the slices of this worker's devices."""
        group = self._group
        if self.takes_whole:
            return [[tensor] for tensor in distribution.all_gather(group, batch)]
        if len(batch.parts) == 1 == group.workers:
            may_cut = group.has_gpus and all(counts)
            pairs = zip(batch.parts[0], batch.divided, strict=True)
            return [_cut_on_its_gpu(t, counts) if may_cut and d else [t] for t, d in pairs]
        # No kernel may get zero examples, so a batch that is too short is not split.
        stay = [
            d and all(counts) and isinstance(t, tf.Tensor)
            for t, d in zip(batch.parts[0], batch.divided, strict=True)
        ]
        wanted = [d and not s for d, s in zip(batch.divided, stay, strict=True)]
        whole = distribution.all_gather(group, batch, wanted) if any(wanted) else batch.parts[0]
        parts = batch.by_device(group) if any(stay) else ()
        return [
            [part[i] for part in parts] if stays else [whole[i]] for i, stays in enumerate(stay)
        ]

    def _call(
        self,
        kind: _Kind,
        batch: Batch,
        columns: Sequence[Sequence[Tensor]],
        counts: tuple[int, ...],
    ) -> _Call | None:
        """None if the step needs its batches whole, and has not been given this one so."""
        operands = self._operands(batch, columns, counts)
        chosen = self._trace(kind, batch, [operand.spec for operand in operands])
        if chosen.grid:
            if not self.takes_whole:
                return None
            rows = chosen.grid.batch.size if chosen.grid.batch else 1
            operands = self._operands(batch, columns, slices.counts(batch.total, rows))
        # A program for open sizes may not take small ones.
        for exact in (self._compiled or bool(chosen.grid), True):
            call = chosen.signatures.of(operands, exact=exact)
            if call.signature not in chosen.partitioned:
                chosen.partitioned[call.signature] = self._partition(chosen, call)
            if chosen.partitioned[call.signature].takes(call.varying):
                break
        with tf.device(HOST):
            numbers = [tf.constant(each, tf.int32) for each in (*call.varying, *call.counts)]
        return _Call(chosen, chosen.partitioned[call.signature], numbers)

    def _operands(
        self, batch: Batch, columns: Sequence[Sequence[Tensor]], counts: tuple[int, ...]
    ) -> list[Operand]:
        is_part, operands = self._group.workers > 1 and not self.takes_whole, []
        for column, divided in zip(columns, batch.divided, strict=True):
            spec = tf.type_spec_from_value(column[0])
            if divided and all(counts):
                is_cut = len(column) > 1 or (is_part and isinstance(spec, tf.TensorSpec))
                operands.append(Operand(signatures.with_length(spec, batch.total), counts, is_cut))
            else:
                operands.append(
                    Operand(spec, signatures.even(spec, len(counts)) if batch.zipped else ())
                )
        return operands

    def _partition(self, chosen: TracedStep, call: signatures.Call) -> Partitioned:
        def attempt(ops: traced.Function) -> Partitioned | None:
            mesh = mesh_of(self._group, chosen.grid)
            team = functools.partial(_team_of, self._group)
            made = Partitioned(
                ops, call.signature, mesh, call.varying, compiled=self._compiled, team=team
            )
            fits = mesh.workers == 1 or traces.communicate_alike(self._name, made.summary)
            return made if fits else None

        for version in itertools.chain(
            [chosen.ops], traces.without_logging(self._name, chosen.ops)
        ):
            if made := attempt(version):
                return made
        raise traces.differing(self._name)

    def _trace(self, kind: _Kind, batch: Batch, specs: Sequence[tf.TypeSpec]) -> TracedStep:
        def kept(function: Function, specs: Sequence[tf.TypeSpec]) -> TracedStep:
            return TracedStep(self._group, self._name, function, specs)

        make = functools.partial(
            trace.trace, self._group, self._function, batch.form, batch.transform
        )
        known = self._traces.setdefault(kind, Traces(make, kept))
        return known.of(specs, batch.divided, varies=batch.varies)

    def _drop_stale_traces(self) -> None:
        self._generation = variables.generation()
        held = (v for known in self._traces.values() for each in known for v in each.held)
        if any(map(variables.is_retired, held)):
            self._traces.clear()
            self._calls.clear()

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


def _team_of(group: Group) -> Team:
    with _collectives:  # forming it takes some
        return teams.of(group)


def _cut_on_its_gpu(tensor: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
    """Cut a tensor that is on a GPU there. The step would copy it to the host to cut it."""
    if not isinstance(tensor, tf.Tensor) or "GPU" not in tensor.backing_device:
        return [tensor]
    with tf.device(tensor.backing_device):
        return list(tf.split(tensor, counts))
