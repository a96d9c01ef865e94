"""Random draws, which each device makes for its own examples."""

import dataclasses
import hashlib

import tensorflow as tf

from tfmulti.compat.graph.functions import AttrValue
from tfmulti.partition.layouts import Site, Split
from tfmulti.partition.nodes import Tensor
from tfmulti.partition.rules.base import Axes, Local, Plan, Rule, rule
from tfmulti.partition.shapes import sizes

COUNTED = "StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessRandomUniformIntV2"
STATEFUL = "RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal"
STREAMS = frozenset({*STATEFUL.split(), "Multinomial"})
# These cannot start in the middle of their numbers, so they are drawn whole and then sliced.
SLICED = """
    StatelessRandomNormal StatelessRandomUniform StatelessRandomUniformFullIntV2
    StatelessRandomUniformInt StatelessTruncatedNormal StatelessTruncatedNormalV2
"""


@dataclasses.dataclass
class _InOrder(Axes):
    """For a draw whose slice must be one stretch of its elements."""

    def plan(self, operand: int, split: Split) -> Plan | None:
        shape = self.site.entries(0)
        is_one_stretch = None not in shape and shape[: split.axis + 1] == [split.period]
        return super().plan(operand, split) if is_one_stretch else None


@rule(COUNTED)
def counted(site: Site) -> Rule:
    axes = list(range(len(site.entries(0))))
    return _InOrder(site, {}, [axes], {0: axes}, emit=_skip_ahead)


def _skip_ahead(local: Local) -> list[Tensor]:
    """Philox can start at any count, so each device draws just what one device would give it."""
    builder, shapes, division = local.builder, local.shapes, local.plan.split.division
    at_once = 2 if local.site.op.dtypes[0].size == 8 else 4  # numbers for each count
    total = sizes.product(size for size in local.site.entries(0) if size is not None)
    before = shapes.share(total, division, tf.int64, before=True)
    counts = shapes.op("FloorDiv", before, builder.constant(at_once, tf.int64))
    counter = builder.op("Bitcast", local.inputs[2], type=tf.int64)
    skipped = shapes.pack((counts, builder.constant(0, tf.int64)))
    local.inputs[2] = builder.op("Bitcast", builder.op("AddV2", counter, skipped), type=tf.uint64)
    if sizes.quotient(total, sizes.product([division.size, at_once])):
        return local.run()
    spare = shapes.op("Sub", before, shapes.op("Mul", counts, builder.constant(at_once, tf.int64)))
    own, shape = shapes.share(total, division, tf.int64), local.inputs[0]
    local.inputs[0] = builder.cast(shapes.pack((shapes.op("AddV2", own, spare),)), shape.dtype)
    [drawn] = local.run()
    kept = builder.op("Slice", drawn, shapes.pack((spare,)), shapes.pack((own,)))
    return [builder.op("Reshape", kept, shape)]


@rule(STATEFUL)
def stateful(site: Site) -> Rule:
    axes = list(range(len(site.entries(0))))
    return Axes(site, {}, [axes], {0: axes}, emit=_reseeded)


@rule("Multinomial")
def choice(site: Site) -> Rule:
    shape = [site.shape(0)[0], *site.entries(1)]
    return Axes(site, {0: "b"}, ["b"], given={0: shape}, emit=_reseeded)


def _reseeded(local: Local) -> list[Tensor]:
    """Give each device its own stream. With both seeds at 0, each kernel takes the system's."""
    [drawn], op = local.run(), local.site.op
    if op.attr("seed") or op.attr("seed2"):
        digests = (
            hashlib.sha256(repr((op.attr("seed2"), number)).encode()).digest()
            for number in local.builder.mesh.numbers
        )
        drawn.node.varying = {"seed2": [AttrValue(i=int.from_bytes(d[:7], "big")) for d in digests]}
    return [drawn]


@rule(SLICED)
def sliced(site: Site) -> Rule:
    return Axes(site, {}, [None], given={0: site.entries(0)})
