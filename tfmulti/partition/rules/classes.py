"""Softmax, cross-entropy and argmax over classes that are sharded, as a vocabulary's logits are.

The devices exchange two numbers for each row, and never the rows.
"""

import dataclasses

import numpy as np
import tensorflow as tf

from tfmulti.partition.layouts import PARTIAL, REPLICATED, Layout, Site, Split, is_sharded
from tfmulti.partition.lowering import collectives
from tfmulti.partition.nodes import Tensor
from tfmulti.partition.rules.base import Local, OpPlan, PartlyKnown, Rule

DENSE, SPARSE = "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"
SOFTMAXES = ("Softmax", "LogSoftmax", DENSE, SPARSE)


@dataclasses.dataclass
class OverClasses:
    """Adds one way to the `usual` rule of such an op: with its first input split along `axis`."""

    site: Site
    usual: Rule
    axis: int

    def shapes(self) -> list[PartlyKnown]:
        return self.usual.shapes()

    def plan(self, operand: int, split: Split) -> OpPlan | None:
        site, op_type = self.site, self.site.op.type
        if operand or not self._is_of_classes(split):
            return self.usual.plan(operand, split)
        if site.shape(0)[self.axis] != split.period or not site.inputs[0].dtype.is_floating:
            return None
        if op_type == DENSE and site.shape(0) != site.shape(1):
            return None
        others: Layout = split if op_type == DENSE else REPLICATED
        inputs = [split, *(others for _ in site.inputs[1:])]
        if op_type in SOFTMAXES:
            return OpPlan(
                split, inputs, [PARTIAL, split] if op_type in (DENSE, SPARSE) else [split]
            )
        return OpPlan(split, inputs, [REPLICATED])

    def emit(self, local: Local) -> list[Tensor]:
        layout = local.plan.inputs[0]
        if not (isinstance(layout, Split) and self._is_of_classes(layout)):
            return self.usual.emit(local)
        made = _softmax(local) if self.site.op.type in SOFTMAXES else [_position(local, self.axis)]
        return list(map(local.builder.cast, made, self.site.op.dtypes))

    def _is_of_classes(self, split: Split) -> bool:
        return is_sharded(split) and split.axis == self.axis


def _softmax(local: Local) -> list[Tensor]:
    builder, op_type = local.builder, local.site.op.type
    op, last = builder.op, builder.constant(-1)
    logs = _log_softmax(local)
    if op_type == "LogSoftmax":
        return [logs]
    if op_type == "Softmax":
        return [op("Exp", logs)]
    zero = builder.constant(0, logs.dtype)
    if op_type == DENSE:
        labels = builder.cast(local.inputs[1], logs.dtype)
        terms = op("Mul", labels, logs)
    else:
        split, wanted = local.plan.split, builder.cast(local.inputs[1], tf.int64)
        start = local.shapes.share(split.period, split.division, tf.int64, before=True)
        count = local.shapes.share(split.period, split.division)
        on, off = (builder.constant(choice, tf.bool) for choice in (True, False))
        is_label = op("OneHot", op("Sub", wanted, start), count, on, off)
        # A label that is no class gives NaN, as TensorFlow's GPU kernel does.
        is_class = op(
            "LogicalAnd",
            op("GreaterEqual", wanted, builder.constant(0, tf.int64)),
            op("Less", wanted, local.shapes.scalar(split.period, tf.int64)),
        )
        spoiled = op("SelectV2", is_class, zero, builder.constant(np.nan, logs.dtype))
        spoiled = op("ExpandDims", spoiled, last)
        terms = op("AddV2", op("SelectV2", is_label, logs, zero), spoiled)
        labels = op("AddV2", builder.cast(is_label, logs.dtype), spoiled)
    return [op("Neg", op("Sum", terms, last)), op("Sub", op("Exp", logs), labels)]


def _log_softmax(local: Local) -> Tensor:
    """Each device sums its exponentials below its own maximum, so one exchange is enough."""
    builder, site = local.builder, local.site
    op, last, first = builder.op, builder.constant(-1), builder.constant(0)
    logits = collectives.carried(builder, local.inputs[0])
    lowest = builder.constant(logits.dtype.min, logits.dtype)  # for a shard that is all masked
    peak = op("Maximum", op("Max", logits, last, keep_dims=True), lowest)
    total = op("Sum", op("Exp", op("Sub", logits, peak)), last, keep_dims=True)
    shape = (2, *site.shape(0)[:-1], 1)
    table = collectives.stack(builder, op("Pack", [peak, total]), shape, site.op)
    peaks, totals = op("Unpack", table, num=2, axis=1).node.outputs
    peak = op("Max", peaks, first)
    total = op("Sum", op("Mul", totals, op("Exp", op("Sub", peaks, peak))), first)
    return op("Sub", op("Sub", logits, peak), op("Log", total))


def _position(local: Local, axis: int) -> Tensor:
    """The place that the device with the best value has found."""
    builder, site, split = local.builder, local.site, local.plan.split
    op, first = builder.op, builder.constant(0)
    values, along = collectives.carried(builder, local.inputs[0]), builder.constant(axis)
    start = local.shapes.share(split.period, split.division, tf.int64, before=True)
    own = op("AddV2", op(site.op.type, values, along), start)
    best = op(site.op.type.removeprefix("Arg"), values, along)
    shape = tuple(size for index, size in enumerate(site.shape(0)) if index != axis)
    places, bests = (collectives.stack(builder, operand, shape, site.op) for operand in (own, best))
    on, off = (builder.constant(number, tf.int64) for number in (1, 0))
    count = builder.constant(builder.mesh.count)
    chosen = op("OneHot", op(site.op.type, bests, first), count, on, off, axis=0)
    return op("Sum", op("Mul", places, chosen), first)
