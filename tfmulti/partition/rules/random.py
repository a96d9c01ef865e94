"""Which ops are random, and how each device makes the draws for its own examples."""

import dataclasses
import hashlib

import tensorflow as tf

from tfmulti.compat.graph.functions import AttrValue
from tfmulti.partition.layouts import Site, Split, Value
from tfmulti.partition.nodes import Builder, Mesh, Node, Tensor
from tfmulti.partition.rules.base import Axes, Local, OpPlan, Rule, rule, trailing
from tfmulti.partition.shapes import sizes
from tfmulti.partition.traced import Op

COUNTED = "StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessRandomUniformIntV2"
STATEFUL = "RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal"
WITH_PARAMETERS = "RandomGamma RandomPoissonV2"
STREAMS = frozenset({*STATEFUL.split(), *WITH_PARAMETERS.split(), "Multinomial"})
# These cannot start in the middle of their numbers, so they are drawn whole and then sliced.
SLICED = """
    StatelessRandomBinomial StatelessRandomGammaV2 StatelessRandomGammaV3 StatelessRandomNormal
    StatelessRandomPoisson StatelessRandomUniform StatelessRandomUniformFullIntV2
    StatelessRandomUniformInt StatelessTruncatedNormal StatelessTruncatedNormalV2
"""
# The draws that take a seed, or a key made from one, as an input.
STATELESS = frozenset({*COUNTED.split(), *SLICED.split(), "StatelessMultinomial"})
# The draws whose first input is the shape of their result, or the start of that shape.
SHAPED = (STREAMS | STATELESS) - {"Multinomial", "StatelessMultinomial"}
_PHILOX = ([1], [3])  # the numbers of that algorithm and of "auto_select", which chooses it
_GENERATORS = ("seed_generator_state", "StateVar")


def is_generator(variable: tf.Variable) -> bool:
    """Whether this variable holds the seed of a Keras layer or of a `tf.random.Generator`."""
    return variable.dtype == tf.int64 and any(name in variable.name for name in _GENERATORS)


def seed_of(site: Site) -> Value:
    """The input of a stateless draw that decides its numbers."""
    return site.inputs[1 if site.op.type in SHAPED else 2]


def afresh(site: Site) -> Rule:
    """A stateless draw on slices, where any numbers of the right distribution will do."""
    if site.op.type not in SHAPED:
        return Axes(site, {0: "b"}, ["b"], given={0: [site.shape(0)[0], *site.entries(1)]})
    axes = trailing(len(site.entries(0)))
    parameters = {
        index: trailing(site.rank(index))
        for index, value in enumerate(site.inputs)
        if index > 1 and value.dtype != tf.uint64  # which is the counter
    }
    return Axes(site, parameters, [axes], {0: axes}, broadcasts=True, given={0: site.entries(0)})


@dataclasses.dataclass
class _InOrder(Axes):
    """For a draw whose slice must be one stretch of its elements."""

    def plan(self, operand: int, split: Split) -> OpPlan | None:
        shape = self.site.entries(0)
        is_one_stretch = None not in shape and shape[: split.axis + 1] == [split.period]
        return super().plan(operand, split) if is_one_stretch else None


@rule(COUNTED)
def counted(site: Site) -> Rule:
    if site.entries(3) not in _PHILOX or site.shape(2) != (2,):
        return sliced(site)
    axes = list(range(len(site.entries(0))))
    return _InOrder(site, {}, [axes], {0: axes}, emit=_skip_ahead)


def _skip_ahead(local: Local) -> list[Tensor]:
    """Philox can start at any count, so each device draws just what one device would give it."""
    builder, shapes, division = local.builder, local.shapes, local.plan.split.division
    at_once = 2 if local.site.op.dtypes[0].size == 8 else 4  # numbers for each count
    total = sizes.product(size for size in local.site.entries(0) if size is not None)
    before = shapes.share(total, division, tf.int64, before=True)
    counts = shapes.op("FloorDiv", before, builder.constant(at_once, tf.int64))
    local.inputs[2] = _advanced(builder, local.inputs[2], counts)
    if sizes.quotient(total, sizes.product([division.size, at_once])):
        return local.run()
    spare = shapes.op("Sub", before, shapes.op("Mul", counts, builder.constant(at_once, tf.int64)))
    own, shape = shapes.share(total, division, tf.int64), local.inputs[0]
    most = builder.constant(at_once - 1, tf.int64)  # so that equal slices draw equally many
    local.inputs[0] = builder.cast(shapes.pack((shapes.op("AddV2", own, most),)), shape.dtype)
    local.inputs[0].node.on_host = not local.inputs[0].node.values
    [drawn] = local.run()
    kept = builder.op("Slice", drawn, shapes.pack((spare,)), shapes.pack((own,)))
    return [builder.op("Reshape", kept, shape)]


def _advanced(builder: Builder, counter: Tensor, counts: Tensor) -> Tensor:
    """Add to a counter of 128 bits. As int64, its low half wraps where it stops being negative."""
    zero = builder.constant(0, tf.int64)

    def op(op_type: str, *inputs: Tensor | list[Tensor], **attrs: object) -> Tensor:
        made = builder.op(op_type, *inputs, **attrs)
        made.node.on_host = counter.node.on_host
        return made

    low, high = op("Unpack", op("Bitcast", counter, type=tf.int64), num=2).node.outputs
    moved = op("AddV2", low, counts)
    wraps = op("LogicalAnd", op("Less", low, zero), op("GreaterEqual", moved, zero))
    halves = op("Pack", [moved, op("AddV2", high, op("Cast", wraps, DstT=tf.int64))])
    return op("Bitcast", halves, type=tf.uint64)


@rule(STATEFUL)
def stateful(site: Site) -> Rule:
    axes = list(range(len(site.entries(0))))
    return Axes(site, {}, [axes], {0: axes}, emit=_reseeded)


@rule(WITH_PARAMETERS)
def with_parameters(site: Site) -> Rule:
    """The result has the axes of the parameter after those that are asked for."""
    axes = list(range(len(site.entries(0))))
    own = trailing(site.rank(1))
    return Axes(site, {1: own}, [[*axes, *own]], {0: axes}, emit=_reseeded)


@rule("Multinomial")
def choice(site: Site) -> Rule:
    shape = [site.shape(0)[0], *site.entries(1)]
    return Axes(site, {0: "b"}, ["b"], given={0: shape}, emit=_reseeded)


@rule("StatelessMultinomial")
def seeded_choice(site: Site) -> Rule:
    shape = [site.shape(0)[0], *site.entries(1)]
    return _OneRun(site, {0: "b"}, ["b"], given={0: shape}, emit=_among_zeros)


class _OneRun(Axes):
    """For an op whose first axis must run through the batch once."""

    def plan(self, operand: int, split: Split) -> OpPlan | None:
        return super().plan(operand, split) if self.site.shape(0)[0] == split.period else None


def _among_zeros(local: Local) -> list[Tensor]:
    """A row's numbers follow from its place alone, so zeros can stand for the other devices'."""
    builder, shapes, split = local.builder, local.shapes, local.plan.split
    before = shapes.share(split.period, split.division, before=True)
    own, zero = shapes.share(split.period, split.division), builder.constant(0)
    after = shapes.op("Sub", shapes.scalar(split.period), shapes.op("AddV2", before, own))
    margins = shapes.pack((shapes.pack((before, after)), shapes.pack((zero, zero))))
    local.inputs[0] = builder.op("Pad", local.inputs[0], margins)
    [drawn] = local.run()
    rows = shapes.pack((before, zero)), shapes.pack((own, builder.constant(-1)))
    return [builder.op("Slice", drawn, *rows)]


def _reseeded(local: Local) -> list[Tensor]:
    [drawn] = local.run()
    reseed(drawn.node, local.site.op, local.builder.mesh)
    return [drawn]


def reseed(node: Node, op: Op, mesh: Mesh) -> None:
    """Give each device its own stream. With both seeds at 0, each kernel takes the system's."""
    if op.attr("seed") or op.attr("seed2"):
        digests = (
            hashlib.sha256(repr((op.attr("seed2"), number)).encode()).digest()
            for number in mesh.numbers
        )
        node.varying = {"seed2": [AttrValue(i=int.from_bytes(d[:7], "big")) for d in digests]}


@rule(SLICED)
def sliced(site: Site) -> Rule:
    return Axes(site, {}, [None], given={0: site.entries(0)})
