"""Run a partitioned step, so that the variables and collectives stay usable if it fails."""

import contextlib
import dataclasses

import tensorflow as tf

from tfmulti.aliases import Nest
from tfmulti.compat.graph import tracing
from tfmulti.compat.state import lazy_sync
from tfmulti.devices import mirroring
from tfmulti.devices.group import Group
from tfmulti.multiworker import agreement, peers
from tfmulti.partition.partitioner import Partitioned
from tfmulti.training import op_sources, recovery, sharding, stuck
from tfmulti.training.traced_step import TracedStep


@dataclasses.dataclass(frozen=True)
class Runnable:
    """How batches of one shape are run."""

    trace: TracedStep
    partitioned: Partitioned
    numbers: list[tf.Tensor]  # the sizes and counts that vary between the batches of `partitioned`


def run(group: Group, step: Runnable, tensors: list[tf.Tensor]) -> Nest:
    """The step's result for a batch's tensors."""
    trace, shards = step.trace, step.trace.sharded
    if group.workers > 1:
        agreement.after_lone_restore(trace, trace.unsharded)
    lazy_sync.catch_up(trace.mirrored)
    communicates = bool(step.partitioned.summary.collectives) and group.all_reduce != "one_device"
    try:
        with (
            recovery.collectives if communicates else contextlib.nullcontext(),
            sharding.stepping(group, shards) if shards else contextlib.nullcontext(),
            peers.waiting(group),
            recovery.stepping(group, trace.grid, communicates=communicates),
        ):
            results = step.partitioned([*tensors, *trace.captures(), *step.numbers])
    except BaseException as error:  # some devices may have got further than others
        stuck.check(group)
        with contextlib.suppress(tf.errors.OpError):  # on a full GPU, the next step does it
            mirroring.equalize([*trace.mirrored, *shards])
        if located := op_sources.with_origin(error, trace.ops):
            raise located from None
        raise
    mirroring.equalize(trace.foreign)
    return tracing.pack_results(trace.function, results)
