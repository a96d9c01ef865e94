"""Ops that rearrange, join, repeat or pad axes."""

import dataclasses
from collections.abc import Hashable

from tfmulti.partition.layouts import REPLICATED, Layout, NoRuleError, Site, Split
from tfmulti.partition.nodes import Tensor
from tfmulti.partition.rules.base import Axes, Local, OpPlan, PartlyKnown, Rule, rule, trailing
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.sizes import Shape, Size


@dataclasses.dataclass
class _Reshape:
    """The elements are some runs through the batch, each with some elements for each example.

    A reshape keeps those two numbers, and the result can be split where one axis spans the batch.
    """

    site: Site
    result: list[Size | None]

    def shapes(self) -> list[PartlyKnown]:
        return [self.result]

    def plan(self, operand: int, split: Split) -> OpPlan | None:
        if operand == 1:
            return None
        shape, other = self.site.shape(0), self.result
        found = _carry(split, other, shape) if operand else _carry(split, shape, other)
        if found is None:
            return None
        before, after = (found, split) if operand else (split, found)
        size = self.site.entries(1)[after.axis]
        entries = {} if size in (-1, None) else {1: (after.axis, size)}
        inputs: list[Layout] = [before, REPLICATED]
        return OpPlan(before, inputs, [after], entries)

    def emit(self, local: Local) -> list[Tensor]:
        return local.run()


def _carry(split: Split, shape: PartlyKnown, other: PartlyKnown) -> Split | None:
    """The split of `other` that holds the same elements as `split` of `shape`."""
    assert shape is not None and other is not None
    leading = [size for size in shape[: split.axis + 1] if size is not None]
    if len(leading) <= split.axis:
        return None
    runs = sizes.quotient(sizes.product(leading), split.period)
    for axis, size in enumerate(other):
        if size is None or runs is None:
            break
        inner = sizes.quotient(size, sizes.product([runs, split.division.size]))
        if inner:
            return Split(axis, split.division, inner)
        runs = sizes.quotient(runs, size)
    return None


@rule("Reshape")
def reshape(site: Site) -> Rule:
    # A computed entry that may be -1 is not the size of its axis.
    result = [
        None if isinstance(size, sizes.Product) and sizes.lower_bound(size) < 0 else size
        for size in site.entries(1)
    ]
    if -1 in result:
        rest, shape = (
            [size for size in result if size is not None and size != -1],
            site.inputs[0].shape,
        )
        inferred = None
        if shape is not None and len(rest) == len(result) - 1:
            elements, others = sizes.product(shape), sizes.product(rest)
            inferred = sizes.quotient(elements, others) or sizes.floor_quotient(elements, others)
        result[result.index(-1)] = inferred
    return _Reshape(site, result)


@rule("ExpandDims")
def expand_dims(site: Site) -> Rule:
    axes = list(range(site.rank(0)))
    [new] = site.axes(1, len(axes) + 1)
    return Axes(site, {0: axes}, [[*axes[:new], "new", *axes[new:]]], broadcasts=True)


@rule("Squeeze")
def squeeze(site: Site) -> Rule:
    shape = site.shape(0)
    gone = [axis % len(shape) for axis in site.op.attr("squeeze_dims") if shape]
    if not gone:  # then a slice of one example would lose its batch axis
        if any(size != 1 and sizes.lower_bound(size) < 2 for size in shape):
            raise NoRuleError
        gone = [axis for axis, size in enumerate(shape) if size == 1]

    def emit(local: Local) -> list[Tensor]:
        return local.run(squeeze_dims=gone) if gone else local.inputs

    axes = list(range(len(shape)))
    return Axes(site, {0: axes}, [[axis for axis in axes if axis not in gone]], emit=emit)


@rule("Transpose ConjugateTranspose")
def transpose(site: Site) -> Rule:
    return Axes(site, {0: list(range(site.rank(0)))}, [site.axes(1, site.rank(0))])


@rule("Pack")
def pack(site: Site) -> Rule:
    axes = list(range(site.rank(0)))
    new = site.op.attr("axis") % (len(axes) + 1)
    found = Axes(
        site, dict.fromkeys(range(len(site.inputs)), axes), [[*axes[:new], None, *axes[new:]]]
    )
    return _with_size(found, new, [len(site.inputs)])


@rule("Unpack")
def unpack(site: Site) -> Rule:
    axes = list(range(site.rank(0)))
    gone = axes[site.op.attr("axis")]
    return Axes(site, {0: axes}, [[axis for axis in axes if axis != gone]] * len(site.op.dtypes))


@rule("ConcatV2")
def concat(site: Site) -> Rule:
    axes, parts = list(range(site.rank(0))), range(len(site.inputs) - 1)
    [joined] = site.axes(-1, len(axes))
    found = Axes(site, dict.fromkeys(parts, axes), [axes], periodic=joined)
    return _with_size(found, joined, [sizes.total(site.shape(i)[joined] for i in parts)])


@rule("Split")
def split(site: Site) -> Rule:
    axes, count = list(range(site.rank(1))), len(site.op.dtypes)
    [cut] = site.axes(0, len(axes))
    found = Axes(site, {1: axes}, [axes] * count, periodic=cut)
    return _with_size(found, cut, [sizes.floor_quotient(site.shape(1)[cut], count)] * count)


@rule("SplitV")
def split_unevenly(site: Site) -> Rule:
    axes = list(range(site.rank(0)))
    [cut] = site.axes(2, len(axes))
    lengths = site.entries(1)
    given = [size for size in lengths if size is not None and size != -1]
    if -1 in lengths:
        rest = sizes.difference(site.shape(0)[cut], sizes.total(given))
        lengths[lengths.index(-1)] = rest if len(given) == len(lengths) - 1 else None

    def emit(local: Local) -> list[Tensor]:
        layout, dtype = local.plan.inputs[0], local.inputs[1].dtype
        if isinstance(layout, Split) and layout.axis == cut:
            shares = (local.shapes.share(size or 0, layout.division, dtype) for size in lengths)
            local.inputs[1] = local.shapes.pack(tuple(shares))
        return local.run()

    return _with_size(
        Axes(site, {0: axes}, [axes] * len(lengths), periodic=cut, emit=emit), cut, lengths
    )


def _with_size(found: Axes, axis: int, lengths: list[Size | None]) -> Axes:
    """Give each output its own length along `axis`."""
    shapes = [list(shape or ()) for shape in found.shapes()]
    for shape, length in zip(shapes, lengths, strict=True):
        shape[axis] = length
    found.given = dict(enumerate(shapes))
    return found


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def pad(site: Site) -> Rule:
    shape, margins = site.shape(0), site.entries(1)
    sign = -1 if site.op.type == "MirrorPadGrad" else 1

    def padded(axis: int) -> Size | None:
        both = [size for size in margins[2 * axis : 2 * axis + 2] if size is not None]
        added = sizes.product([sign, sizes.total(both)])
        return sizes.total([shape[axis], added]) if len(both) == 2 else None

    axes = list(range(len(shape)))
    changed = [axis for axis in axes if margins[2 * axis : 2 * axis + 2] != [0, 0]]
    return Axes(site, {0: axes}, [axes], whole=changed, given={0: list(map(padded, axes))})


@rule("Tile")
def tile(site: Site) -> Rule:
    shape, times = site.shape(0), site.entries(1)
    pairs = zip(shape, times, strict=False)
    result = [None if n is None else sizes.product([size, n]) for size, n in pairs]
    axes = list(range(len(shape)))
    # Repeating one entry is a broadcast, so there the count follows the batch.
    kept: list[Hashable] = [None if shape[axis] == 1 else axis for axis in axes]
    spread: list[Hashable] = [axis if shape[axis] == 1 else None for axis in axes]
    return Axes(site, {0: kept}, [axes], {1: spread}, given={0: result})


@rule("BroadcastTo")
def broadcast(site: Site) -> Rule:
    axes = trailing(len(site.entries(1)))
    inputs = {0: trailing(site.rank(0))}
    return Axes(site, inputs, [axes], {1: axes}, broadcasts=True, given={0: site.entries(1)})


@rule("Fill")
def fill(site: Site) -> Rule:
    axes = list(range(len(site.entries(0))))
    return Axes(site, {}, [axes], {0: axes})


@rule("OneHot")
def one_hot(site: Site) -> Rule:
    axes = list(range(site.rank(0)))
    new = site.op.attr("axis") % (len(axes) + 1)
    found = Axes(site, {0: axes}, [[*axes[:new], None, *axes[new:]]])
    return _with_size(found, new, site.entries(1))


@rule("Range")
def numbers(site: Site) -> Rule:
    """It is cheap to make whole, so this only gives its length."""
    [start], [stop] = site.entries(0), site.entries(1)
    if start is None or stop is None or site.ints(2) != [1]:
        raise NoRuleError
    length: Shape = (sizes.difference(stop, start),)
    return Axes(site, {}, [None], given={0: length})
