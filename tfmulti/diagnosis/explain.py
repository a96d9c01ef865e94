"""`tfmulti.explain`: how a step is partitioned, and what has to run on the whole batch."""

import collections
import dataclasses
import math
from collections.abc import Mapping

import keras
import tensorflow as tf
from rich.filesize import decimal

from tfmulti.aliases import Data
from tfmulti.config.values import whole_number
from tfmulti.data.maps.offload import Memory
from tfmulti.devices import group as groups
from tfmulti.devices import mirroring
from tfmulti.devices.group import Group
from tfmulti.errors import Error
from tfmulti.input import batches, offloading, samples
from tfmulti.log import counted
from tfmulti.partition.summary import Summary
from tfmulti.tables import Table, Tabular
from tfmulti.training import op_sources, trainer
from tfmulti.training.program import Program
from tfmulti.training.step import Step


@dataclasses.dataclass(frozen=True)
class Gather:
    """Where a step needs a tensor of the whole batch on every device."""

    op: str
    layer: str  # empty outside any layer or loss
    line: str  # such as "train.py:12"
    bytes: int


@dataclasses.dataclass(frozen=True)
class Explanation(Tabular):
    """What one step on one batch communicates. Sizes that depend on the data are estimates."""

    devices: int
    examples: int
    collectives: int
    all_reduce_bytes: int
    sparse_gradient_bytes: int
    gathers: tuple[Gather, ...]  # the largest first
    split_share: float  # of the work on examples, from 0 to 1
    reduce_scatter_bytes: int = 0  # of gradients, where variables are sharded
    shard_gather_bytes: int = 0  # of sharded weights and their updates
    fallback: str = ""  # why less is split than could be, if so
    inside_xla: bool = False  # each GPU runs one XLA program, with the collectives in it
    why_outside_xla: str = ""
    axis_bytes: Mapping[str, int] = dataclasses.field(default_factory=dict)  # by a mesh's axis

    def table(self) -> Table:
        size, collectives = decimal(self.all_reduce_bytes), counted(self.collectives, "collective")
        notes = [f"All-reduced: {size} in {collectives}."]
        notes = notes if self.all_reduce_bytes else ["Nothing is all-reduced."]
        if self.reduce_scatter_bytes or self.shard_gather_bytes:
            notes = [
                f"In {collectives}: {size} all-reduced, "
                f"{decimal(self.reduce_scatter_bytes)} reduce-scattered to shards, and "
                f"{decimal(self.shard_gather_bytes)} all-gathered from shards."
            ]
        if self.sparse_gradient_bytes:
            notes.append(f"Sparse gradients, all-gathered: {decimal(self.sparse_gradient_bytes)}.")
        has_mesh = bool(self.axis_bytes.keys() - {"batch"})
        for name, sent in self.axis_bytes.items() if has_mesh else ():
            notes.append(f"Along the mesh's axis {name!r}: {decimal(sent)}.")
        if not (self.gathers or has_mesh):
            notes.append("No activation is gathered.")
        if self.inside_xla:
            notes.append("The collectives run inside XLA, in one program for each GPU.")
        elif self.collectives and self.why_outside_xla:
            notes.append(f"The collectives run outside XLA, because {self.why_outside_xla}.")
        if self.fallback:
            notes.append(f"A plainer plan is used, because {self.fallback}.")
        if self.examples < self.devices and not has_mesh:
            notes = ["The batch has fewer examples than there are devices, so it is not split."]
        return Table(
            ("Gathered for", "Layer", "Line", "Size"),
            [
                (gather.op, gather.layer, gather.line, decimal(gather.bytes))
                for gather in self.gathers
            ],
            right=("Size",),
            title=f"On {self.devices} devices, {math.floor(100 * self.split_share)}% of the work "
            f"on a batch of {self.examples} is split.",
            notes=notes,
        )


def explain(model: keras.Model | Step, data: Data, *, batch_size: int = 32) -> Explanation:
    """Say how a step is divided among the scope's devices. Nothing is trained.

    Args:
        model: A model of a scope, or a `tfmulti.step`. For a model that is not compiled, this
            explains `predict`.
        data: Arrays `x`, `(x, y)` or `(x, y, weights)`, or any iterable of batches. For
            a step that takes arrays of different lengths, the arguments of one call.
        batch_size: The size of the batch that is cut from arrays.

    Example:
        >>> import keras, numpy as np, tfmulti
        >>> x, y = np.ones((8, 4)), np.ones((8, 1))
        >>> with tfmulti.scope():
        ...     model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        ...     model.compile("sgd", "mse")
        >>> explanation = tfmulti.explain(model, (x, y), batch_size=8)
        >>> explanation.gathers  # no layer needs the whole batch on one device
        ()
    """
    if not isinstance(model, keras.Model | Step):
        raise Error(
            f"explain takes a Keras model or a tfmulti.step, not a {type(model).__name__}. "
            "Type: tfmulti.explain(model, data)"
        )
    batch_size = whole_number("batch_size", batch_size)
    group = model.group() if isinstance(model, Step) else groups.owner(model)
    if group is None or group.replicas == 1:
        raise Error(
            "On one device there is nothing to explain. Build the model inside a scope of several "
            "devices, such as tfmulti.scope(virtual_devices=2)."
        )
    transform = None
    if isinstance(data, tf.data.Dataset):
        data, transform = offloading.split(group, data, Memory())
    is_call = isinstance(model, Step) and len(samples.lengths(data)) > 1
    # Arrays of several lengths are the arguments of one call, of which some are not the batch.
    element = tuple(data) if is_call else samples.first(data, batch_size)
    with groups.running(group):
        batch = dataclasses.replace(batches.of(element, transform), zipped=not is_call)
        summary = _program(model, group).summary(batch.for_worker(group))
    return _explanation(summary, group.replicas, batch.total)


def _program(model: keras.Model | Step, group: Group) -> Program:
    if isinstance(model, Step):
        return model.program(group)
    mirroring.move_model(group, model)
    trains = model.compiled and model.optimizer is not None
    return trainer.Mirrored(group, model, "train" if trains else "predict").program


def _explanation(summary: Summary, devices: int, examples: int) -> Explanation:
    sizes: collections.Counter[tuple[str, str, str]] = collections.Counter()
    for gather in summary.gathers:
        op_type = gather.op.type if gather.op else ""
        sizes[op_type, op_sources.layer_of(gather.op), op_sources.line_of(gather.op)] += gather.size
    gathers = tuple(Gather(*place, size) for place, size in sizes.most_common())
    share = 1.0 if math.isnan(summary.split_share) else summary.split_share
    share = share if examples >= summary.batch_parts else 0.0
    sums = (summary.collectives, summary.reduced, summary.sparse)
    shards = (summary.scattered, summary.shards)
    way = (summary.inside_xla, summary.why_outside)
    found = Explanation(devices, examples, *sums, gathers, share, *shards, summary.fallback, *way)
    return dataclasses.replace(found, axis_bytes=dict(summary.by_axis))
