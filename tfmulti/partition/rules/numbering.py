"""Split a gather in which each example picks from its own entries, by `tf.range(batch_size)`.

That is how `tf.vectorized_map` and `tf.gather_nd` with `batch_dims` work, and how
`tf.image.crop_and_resize` is told of each box's image. A device numbers its own examples from 0.
"""

import numpy as np
import tensorflow as tf

from tfmulti.partition.layouts import REPLICATED, NoRuleError, Site, Split, Value, is_sharded
from tfmulti.partition.nodes import Tensor
from tfmulti.partition.rules.base import PartlyKnown
from tfmulti.partition.rules.partitioning import Partitioning
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.sizes import Shape, Size

# These keep the entries, and their order in memory.
_RESHAPES = ("Cast", "ExpandDims", "Identity", "Reshape", "Squeeze")


def scalar(value: Value) -> Size | None:
    """The value of a scalar, if it is known."""
    return None if value.known is None or value.known.ndim else value.known.item()


def batch_of(value: Value) -> Split | None:
    """The layout, if it is split along a first axis that has one entry for each example."""
    split = value.layout
    if not isinstance(split, Split) or is_sharded(split) or split.division.may_be_empty:
        return None
    is_batch = split == Split(0, split.division) and (value.shape or ())[:1] == (split.period,)
    return split if is_batch else None


def own_entries(step: Partitioning, site: Site) -> Value | None:
    """The output of such a gather, or None for any other op."""
    gather = _GATHERS.get(site.op.type)
    if gather is None or (batch := batch_of(site.inputs[0])) is None:
        return None
    try:
        split, tensors, shape = gather(step, site, batch)
    except NoRuleError:
        return None
    [output] = step.add(site, [site.inputs[0].tensor, *tensors])
    return step.value(output, shape, layout=split, origin=site)


_Local = tuple[Split, list[Tensor], PartlyKnown]  # the layout, the other inputs, and the shape


def _gather(step: Partitioning, site: Site, batch: Split) -> _Local:
    if site.ints(2) != [0] or site.op.attr("batch_dims"):
        raise NoRuleError
    split, numbers = _own_numbers(step, site.inputs[1], batch)
    return split, [numbers, site.inputs[2].tensor], [*site.shape(1), *site.shape(0)[1:]]


def _gather_nd(step: Partitioning, site: Site, batch: Split) -> _Local:
    *leading, depth = site.shape(1) or [None]
    if not isinstance(depth, int):
        raise NoRuleError
    shape = [*leading, *site.shape(0)[depth:]]
    if depth == 1:
        split, numbers = _own_numbers(step, site.inputs[1], batch)
        return split, [numbers], shape
    joins = _maker(site.inputs[1])
    is_stack = joins.op.type == "Pack" and joins.op.attr("axis") in (-1, len(leading))
    is_concat = joins.op.type == "ConcatV2" and joins.axes(-1, site.rank(1)) == [len(leading)]
    if not (is_stack or (is_concat and joins.shape(0)[-1] == 1)):
        raise NoRuleError
    first, *others = joins.inputs if is_stack else joins.inputs[:-1]
    split, numbers = _own_numbers(step, first, batch)
    if not all(other.shape and other.shape[split.axis] == leading[split.axis] for other in others):
        raise NoRuleError
    columns = [numbers, *(step.convert(other, split, site.op).tensor for other in others)]
    axis = [] if is_stack else [joins.inputs[-1].tensor]
    joined = site.block.add(joins.op.type, columns + axis, joins.op.dtypes, attrs=joins.op.attrs)
    return split, joined.outputs, shape


def _crop(step: Partitioning, site: Site, batch: Split) -> _Local:
    _, boxes, images, size = site.inputs
    if site.shape(1)[:1] != site.shape(2):
        raise NoRuleError
    split, numbers = _own_numbers(step, images, batch)
    boxes, size = step.convert(boxes, split, site.op), step.convert(size, REPLICATED, site.op)
    shape = [*site.shape(2), *site.entries(3), site.shape(0)[-1]]
    return split, [boxes.tensor, numbers, size.tensor], shape


_GATHERS = {"CropAndResize": _crop, "GatherNd": _gather_nd, "GatherV2": _gather}


def _own_numbers(step: Partitioning, value: Value, batch: Split) -> tuple[Split, Tensor]:
    """For a tensor of the examples' numbers: its layout, and each slice as counted from 0."""
    shape, builder, shapes = value.shape or (), step.builder, step.shapes
    axis, inner = _axis(shape, _stride(value, batch.period), batch.period)
    count, constant = batch.division.count, builder.constant
    zero, one = constant(0, value.dtype), constant(1, value.dtype)
    numbers = builder.op("Range", zero, builder.cast(count, value.dtype), one)
    each = [shapes.scalar(size) for size in shape]
    spread = (*each[:axis], count, shapes.scalar(inner), *each[axis + 1 :])
    upright = constant([-1 if i == axis else 1 for i in range(len(spread))])
    numbers = builder.op(
        "BroadcastTo", builder.op("Reshape", numbers, upright), shapes.pack(spread)
    )
    each[axis] = shapes.share(shape[axis], batch.division)
    own = builder.op("Reshape", numbers, shapes.pack(tuple(each)))
    return Split(axis, batch.division, inner), own


def _maker(value: Value) -> Site:
    site = value.origin or value.converted.get(REPLICATED, value).origin
    if site is None:
        raise NoRuleError
    return site


def _axis(shape: Shape, stride: Size, examples: Size) -> tuple[int, Size]:
    """The axis that runs through the batch once, and how many of its entries an example has."""
    for axis, size in enumerate(shape):
        inner = sizes.quotient(stride, sizes.product(shape[axis + 1 :]))
        if inner and size == sizes.product([examples, inner]):
            return axis, inner
    raise NoRuleError


def _stride(value: Value, examples: Size) -> Size:
    """The `stride` for which entry `i` of the flattened tensor is `i // stride % examples`."""
    if value.shape is None or value.dtype not in (tf.int32, tf.int64):
        raise NoRuleError
    entries = [] if value.known is None else list(value.known.flat)
    if isinstance(examples, int) and 1 in entries:
        stride = entries.index(1)
        if stride and entries == list(np.arange(len(entries)) // stride % examples):
            return stride
    site = _maker(value)
    kind, first = site.op.type, site.inputs[0] if site.inputs else value
    if kind == "Range" and list(map(scalar, site.inputs)) == [0, examples, 1]:
        return 1
    if kind in _RESHAPES or (kind == "Pack" and len(site.inputs) == 1):
        return _stride(first, examples)
    if kind == "StridedSlice" and _keeps_all(site, value.shape):
        return _stride(first, examples)
    if kind == "SelectV2" and _spares_one(site, examples) and site.shape(1) == value.shape:
        return _stride(site.inputs[1], examples)
    if kind not in ("BroadcastTo", "Tile", "Transpose") and not _is_times_one(site):
        raise NoRuleError
    before, inner = _axis(site.shape(0), _stride(first, examples), examples)
    if kind == "Transpose":
        axis = site.axes(1, site.rank(0)).index(before)
    else:
        axis = before + len(value.shape) - site.rank(0)
    if value.shape[axis] != site.shape(0)[before]:
        raise NoRuleError
    return sizes.product([inner, *value.shape[axis + 1 :]])


def _keeps_all(site: Site, shape: Shape) -> bool:
    """Whether a slice only adds or drops axes, as `[:, None]` does."""
    return set(site.ints(3)) == {1} and sizes.product(shape) == sizes.product(site.shape(0))


def _spares_one(site: Site, examples: Size) -> bool:
    """Whether this is `where(batch_size > 1, numbers, 0)`, which equals the numbers."""
    test = _maker(site.inputs[0])
    is_test = test.op.type == "Greater" and list(map(scalar, test.inputs)) == [examples, 1]
    return is_test and scalar(site.inputs[2]) == 0


def _is_times_one(site: Site) -> bool:
    """As in `tf.meshgrid`."""
    if site.op.type != "Mul":
        return False
    if (known := site.inputs[1].known) is not None:
        return all(entry == 1 for entry in known.flat)
    ones = _maker(site.inputs[1])
    return ones.op.type == "Fill" and scalar(ones.inputs[1]) == 1
