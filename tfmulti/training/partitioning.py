"""Have a trace partitioned for a group's devices and a batch's shapes, alike on all workers."""

import functools
import itertools

import tensorflow as tf

from tfmulti.devices import slices
from tfmulti.devices.grid import Grid
from tfmulti.devices.group import HOST, Group
from tfmulti.devices.xla import teams
from tfmulti.devices.xla.team import Team
from tfmulti.multiworker import traces
from tfmulti.partition.nodes import Mesh
from tfmulti.partition.partitioner import Partitioned
from tfmulti.training import recovery
from tfmulti.training.operands import Operands
from tfmulti.training.running import Runnable
from tfmulti.training.signatures import Binding
from tfmulti.training.traced_step import TracedStep


def runnable(group: Group, trace: TracedStep, given: Operands, *, compiled: bool) -> Runnable:
    """Use a partitioned form of the trace that takes these operands, or make one."""
    counts = given.counts
    if trace.grid:
        counts = slices.counts(given.batch.total, trace.grid.batch.size if trace.grid.batch else 1)
    operands = given.described(counts)
    # A form for open sizes may not take small ones, which then get a form of their own.
    for exact in (compiled or bool(trace.grid), True):
        binding = trace.signatures.of(operands, exact=exact)
        if binding.signature not in trace.partitioned:
            trace.partitioned[binding.signature] = _partition(group, trace, binding, compiled)
        if trace.partitioned[binding.signature].takes(binding.varying):
            break
    with tf.device(HOST):
        numbers = [tf.constant(value, tf.int32) for value in (*binding.varying, *binding.counts)]
    return Runnable(trace, trace.partitioned[binding.signature], numbers)


def _partition(group: Group, trace: TracedStep, binding: Binding, compiled: bool) -> Partitioned:
    mesh, team = _mesh_of(group, trace.grid), functools.partial(_team_of, group)
    for ops in itertools.chain([trace.ops], traces.without_logging(trace.name, trace.ops)):
        made = Partitioned(
            ops, binding.signature, mesh, binding.varying, compiled=compiled, team=team
        )
        if group.workers == 1 or traces.communicate_alike(trace.name, made.summary):
            return made
    raise traces.differing(trace.name)


def _mesh_of(group: Group, grid: Grid | None) -> Mesh:
    """The group's devices as the partitioner sees them."""
    return Mesh(
        group.devices,
        HOST,
        group.workers,
        group.worker,
        group.own_memory,
        group.all_reduce,
        recovery.collectives_key(group),
        group.settings.num_packs,
        group.same_draws,
        compares_data=group.settings.worker_data == "auto",
        grid=grid,
    )


def _team_of(group: Group) -> Team:
    with recovery.collectives:  # forming a team runs an all-gather
        return teams.of(group)
