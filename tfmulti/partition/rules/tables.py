"""Sparse updates of a table, and the rows that a device has of one that is sharded by rows."""

import dataclasses
from collections.abc import Hashable

import tensorflow as tf

from tfmulti.partition.layouts import REPLICATED, NoRuleError, Site, Split, is_sharded
from tfmulti.partition.nodes import Builder, Tensor
from tfmulti.partition.rules.base import Axes, Local, OpPlan, Rule, rule
from tfmulti.partition.shapes.shape_tensors import ShapeTensors


def own_rows(
    builder: Builder, shapes: ShapeTensors, rows: Tensor, split: Split
) -> tuple[Tensor, Tensor]:
    """Each row's place in this device's shard, and whether it really lies there.

    A row outside the table counts as the first or last device's, where the op finds it wrong.
    """
    op, division, last = builder.op, split.division, builder.mesh.count - 1
    start, count = (builder.cast(number, tf.int64) for number in (division.start, division.count))
    place = op("Sub", builder.cast(rows, tf.int64), start)
    is_first = builder.by_device(lambda number: number == 0, tf.bool)
    is_last = builder.by_device(lambda number: number == last, tf.bool)
    from_start = op("LogicalOr", is_first, op("GreaterEqual", place, builder.constant(0, tf.int64)))
    is_own = op("LogicalAnd", from_start, op("LogicalOr", is_last, op("Less", place, count)))
    # The others' rows are spread over the shard, or all their zeros would be added to one row.
    return builder.cast(
        op("SelectV2", is_own, place, op("FloorMod", place, count)), rows.dtype
    ), is_own


def masked(builder: Builder, values: Tensor, is_own: Tensor, row_rank: int) -> Tensor:
    """`values`, with zeros in the rows of other devices."""
    for _ in range(row_rank):
        is_own = builder.op("ExpandDims", is_own, builder.constant(-1))
    return builder.op("SelectV2", is_own, values, builder.constant(0, values.dtype))


@dataclasses.dataclass
class AddedToRows(Axes):
    """For an op that adds rows to a table, which may then also be sharded by rows."""

    places: tuple[int, int] = (0, 0)  # of the rows' numbers and their values, among the inputs
    table: int | None = None  # the input that they are added to, or else zeros
    length: int | None = None  # the input that says how many rows the zeros have

    def __post_init__(self) -> None:
        self.emit = self._emit

    def plan(self, operand: int, split: Split) -> OpPlan | None:
        [shape], count = self.shapes(), len(self.site.inputs)
        if split.axis or operand not in (self.table, count):
            return super().plan(operand, split)
        if not (is_sharded(split) and shape and split.inner == 1 and shape[0] == split.period):
            return None
        plan = OpPlan(split, [REPLICATED] * count, [split])
        if self.table is not None:
            plan.inputs[self.table] = split
        return plan

    def _emit(self, local: Local) -> list[Tensor]:
        builder, split, (rows, values) = local.builder, local.plan.outputs[0], self.places
        if not isinstance(split, Split) or split.axis:
            return local.run()
        own, is_own = own_rows(builder, local.shapes, local.inputs[rows], split)
        row_rank = len(self.shapes()[0] or ()) - 1
        if self.site.op.type != "UnsortedSegmentSum":  # each number is an index of one entry
            is_own = builder.op("Squeeze", is_own, squeeze_dims=[-1])
        local.inputs[rows] = own
        local.inputs[values] = masked(builder, local.inputs[values], is_own, row_rank)
        if self.length is not None:
            count = builder.cast(split.division.count, local.inputs[self.length].dtype)
            local.inputs[self.length] = count
        return local.run()


@rule("TensorScatterAdd TensorScatterSub TensorScatterUpdate")
def scatter_into(site: Site) -> Rule:
    depth = site.shape(1)[-1] if site.rank(1) > 1 else None
    if not isinstance(depth, int):
        raise NoRuleError
    after: list[Hashable] = list(range(site.rank(0) - depth))
    table, updates = [*[None] * depth, *after], [*[None] * (site.rank(1) - 1), *after]
    axes = (site, {0: table, 2: updates}, [table])
    if depth > 1 or site.op.type == "TensorScatterUpdate":
        return Axes(*axes, given={0: site.shape(0)})
    return AddedToRows(*axes, given={0: site.shape(0)}, places=(1, 2), table=0)
