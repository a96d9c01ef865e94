"""Multiply sharded weights where they lie, and send activations instead.

Along a mesh's model axis that is tensor parallelism. A kernel that is split by columns gives a
split result, and one that is split by rows takes that and gives a partial sum.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

import tensorflow as tf

from tfmulti.partition import work
from tfmulti.partition.effects import Effect
from tfmulti.partition.layouts import PARTIAL, REPLICATED, Layout, Site, Split, Value, is_sharded
from tfmulti.partition.nodes import Mesh
from tfmulti.partition.rules.base import OpPlan, PartlyKnown
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.sizes import Shape
from tfmulti.partition.traced import Function, Op, Output

_RELUCTANCE = 1 << 20  # a weight counts as so many times its size
_GROWTH = 2  # of a weight that is prepared for its product, as when int4 is unpacked


def cheapest(
    site: Site, plans: Iterable[OpPlan], shapes: Sequence[PartlyKnown], mirrored: Collection[int]
) -> OpPlan | None:
    """The plan that sends least, or None if the op should run whole.

    `mirrored` has the numbers of elements of the variables that are not sharded.
    """

    def sent(plan: OpPlan) -> int:
        pairs = zip(shapes, plan.outputs, strict=True)
        sums = sum(_elements(shape) for shape, layout in pairs if layout is PARTIAL)
        return sums + sum(map(_sent, site.inputs, plan.inputs))

    best = min(plans, key=sent, default=None)
    if best and work.is_heavy(site.op.type) and _elements(shapes[0]) in mirrored:
        # It is the gradient of such a variable, so it would be gathered next.
        gathered = sum(_sent(value, REPLICATED) for value in site.inputs)
        return best if sent(best) + _elements(shapes[0]) <= gathered else None
    return best


def is_weight(site: Site, output: Value) -> bool:
    """Whether an op only prepares a sharded weight, as a cast or a transpose does."""
    most = max((sizes.elements(v.shape) for v in site.inputs if v.is_weight), default=0)
    is_light = not work.is_heavy(site.op.type) and is_sharded(output.layout)
    return is_light and sizes.elements(output.shape) <= _GROWTH * most


def may_be_gradient(
    value: Value, wanted: Split, sharded: Collection[Shape | None], mesh: Mesh
) -> bool:
    """Whether a value is as large as a `sharded` variable, and would be gathered to be split so.

    The backward pass splits a gradient as its activations happen to be, which is not always how
    the weight is.
    """
    if not (mesh.in_place and is_sharded(wanted) and is_sharded(value.layout) and value.origin):
        return False
    op = value.origin.op
    is_plain = len(op.dtypes) == 1 and op.dtypes[0].is_floating and not op.is_stateful
    is_large = sizes.elements(value.shape) in map(sizes.elements, sharded)
    return is_plain and is_large and not value.is_weight and REPLICATED not in value.converted


def sums_products(site: Site) -> bool:
    """Whether it adds up the gradients of a weight that a product has broadcast over the batch."""
    terms = site.inputs[0]
    is_product = terms.origin is not None and work.is_heavy(terms.origin.op.type)
    return site.op.type == "Sum" and is_product and is_sharded(terms.layout)


def moves_no_weight(site: Site, plan: OpPlan) -> bool:
    pairs = zip(site.inputs, plan.inputs, strict=True)
    return not any(value.is_weight and _sent(value, layout) for value, layout in pairs)


def pays(step: Function, sharded: Mapping[Output, int], room: int) -> bool:
    """Whether a step generates: it trains no sharded variable, and a loop reads some.

    Those would be whole for as long as the loop runs. An RNN's, whose loop has tensor lists, may be
    while they fit in `room`. `sharded` has the bytes of each such variable.
    """
    users = [op for op in step.ops if sharded.keys() & op.inputs]
    inside = (inner for op in users for inner in op.nested)
    if any(op.effect is Effect.WRITE for op in users) or any(map(_trains, inside)):
        return False
    return any(
        tf.variant not in op.dtypes or sum(sharded.get(operand, 0) for operand in op.inputs) > room
        for op in users
        if op.is_loop
    )


def _trains(op: Op) -> bool:
    return op.effect is Effect.WRITE and any(operand.dtype.is_floating for operand in op.inputs)


def _sent(value: Value, layout: Layout) -> int:
    is_there = layout == value.layout or bool(value.converted.keys() & {layout, REPLICATED})
    if is_there or not isinstance(value.layout, Split):
        return 0
    return sizes.elements(value.shape) * (_RELUCTANCE if value.is_weight else 1)


def _elements(shape: PartlyKnown) -> int:
    return sizes.elements(tuple(size or 1 for size in shape or ()))
