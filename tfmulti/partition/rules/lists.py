"""Tensor lists, in which loops keep each pass's tensors, and the optionals of branches.

A list has the shape and layout of its stacked elements. An empty one takes any layout.
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tfmulti.partition.layouts import REPLICATED, Layout, NoRuleError, Site, Split, Value
from tfmulti.partition.nodes import Tensor
from tfmulti.partition.rules.base import Local, OpPlan, PartlyKnown, Rule, rule
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.sizes import Shape, Size

# The ops that make an empty one, and the input that holds the shape of its elements.
EMPTY = {"EmptyTensorList": 0, "TensorListReserve": 0, "OptionalNone": None}


@dataclasses.dataclass
class _Elements:
    """For an op whose operands all hold elements of one shape."""

    site: Site
    # For each input and output that holds elements: 1 if they are stacked or listed, else 0.
    inputs: dict[int, int]
    outputs: Sequence[int | None]
    length: Size | None = None  # of the outputs that are stacked or listed
    spelled: int | None = None  # the input that spells out the elements' shape

    def shapes(self) -> list[PartlyKnown]:
        element = self._element()
        return [
            () if offset is None else None if element is None else [self.length] * offset + element
            for offset in self.outputs
        ]

    def plan(self, operand: int, split: Split) -> OpPlan | None:
        count, element = len(self.site.inputs), self._element()
        offset = self.inputs.get(operand) if operand < count else self.outputs[operand - count]
        if offset is None or element is None or split.axis < offset:
            return None
        axis = split.axis - offset
        size = element[axis]
        if size is None or not sizes.quotient(size, split.period):
            return None

        def layout(offset: int | None) -> Layout:
            return REPLICATED if offset is None else split.on(axis + offset)

        inputs = [layout(self.inputs.get(index)) for index in range(count)]
        for value, wanted in zip(self.site.inputs, inputs, strict=True):
            differs = value.dtype == tf.variant and not value.empty and value.layout != wanted
            if differs and operand < count and value.origin is None:  # it cannot be made again
                return None
        plan = OpPlan(split, inputs, list(map(layout, self.outputs)))
        if self.spelled is not None and self.site.inputs[self.spelled].shape == (len(element),):
            plan.entries[self.spelled] = (axis, size)
        return plan

    def emit(self, local: Local) -> list[Tensor]:
        if self.site.op.type == "OptionalGetValue":
            return local.run(output_shapes=[None])
        return local.run()

    def _element(self) -> list[Size | None] | None:
        filled = [index for index in self.inputs if not self.site.inputs[index].empty]
        shapes: list[Shape] = [self.site.shape(index)[self.inputs[index] :] for index in filled]
        if not shapes and self.spelled is not None and self.site.rank(self.spelled) == 1:
            return [None if size == -1 else size for size in self.site.entries(self.spelled)]
        if len({len(shape) for shape in shapes}) != 1:
            return None
        return [found[0] if len(set(found)) == 1 else None for found in zip(*shapes, strict=True)]


def reserved(site: Site) -> Shape | None:
    """The shape of what one of the `EMPTY` ops makes: only a list's length, and none otherwise."""
    if EMPTY[site.op.type] is None:
        return None
    known = site.inputs[1].known if site.op.type == "TensorListReserve" else None
    return (sizes.UNKNOWN if known is None or known.item() is None else known.item(),)


def declared(site: Site) -> list[Size | None] | None:
    """The shape of elements that such an op was told of, with -1 for any size."""
    index = EMPTY[site.op.type]
    if index is None or site.inputs[index].shape == ():
        return None
    try:
        return site.entries(index)
    except NoRuleError:
        return [None]


def may_hold(empty: Value, shape: Shape | None) -> bool:
    """Whether an empty list's unwritten elements are like those of a list of this shape."""
    wanted = declared(empty.origin) if empty.origin else [None]
    if wanted is None or shape is None:
        return True
    pairs = zip(wanted, shape[1:], strict=False)
    return len(wanted) == len(shape) - 1 and all(size in (-1, has) for size, has in pairs)


def _length(site: Site) -> Size | None:
    shape = site.inputs[0].shape
    return shape[0] if shape else None


def _not_nested(site: Site, spelled: int) -> int | None:
    return None if site.op.attr("element_dtype") == tf.variant else spelled


def elementwise(site: Site) -> Rule:
    """The copy, the zeros or the sum of lists or optionals, whose axes all stay where they are."""
    return _Elements(site, dict.fromkeys(range(len(site.inputs)), 0), [0])


@rule("TensorListFromTensor TensorListStack")
def stacking(site: Site) -> Rule:
    return _Elements(site, {0: 1}, [1], _length(site), 1)


@rule("TensorListSetItem")
def set_item(site: Site) -> Rule:
    grows = site.op.attr("resize_if_index_out_of_bounds")
    return _Elements(site, {0: 1, 2: 0}, [1], None if grows else _length(site))


@rule("TensorListGetItem")
def get_item(site: Site) -> Rule:
    return _Elements(site, {0: 1}, [0], spelled=_not_nested(site, 2))


@rule("TensorListPushBack")
def push(site: Site) -> Rule:
    return _Elements(site, {0: 1, 1: 0}, [1])


@rule("TensorListPopBack")
def pop(site: Site) -> Rule:
    return _Elements(site, {0: 1}, [1, 0], spelled=_not_nested(site, 1))


@rule("TensorListGather")
def gather(site: Site) -> Rule:
    return _Elements(site, {0: 1}, [1], site.shape(1)[0], 2)


@rule("TensorListResize")
def resize(site: Site) -> Rule:
    return _Elements(site, {0: 1}, [1], site.entries(1)[0])


@rule("TensorListScatterIntoExistingList")
def scatter(site: Site) -> Rule:
    return _Elements(site, {0: 1, 1: 1}, [1])


@rule("TensorListLength")
def length(site: Site) -> Rule:
    return _Elements(site, {0: 1}, [None])


@rule("OptionalHasValue")
def has_value(site: Site) -> Rule:
    return _Elements(site, {0: 0}, [None])


@rule("OptionalFromValue OptionalGetValue")
def optional(site: Site) -> Rule:
    if len(site.inputs) != 1 or len(site.op.dtypes) != 1:
        raise NoRuleError
    return _Elements(site, {0: 0}, [0])
