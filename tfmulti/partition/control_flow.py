"""Partition the bodies of branches and loops, and join what comes out of them."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfmulti.partition import partial_sums
from tfmulti.partition.layouts import (
    PARTIAL,
    PRIVATE,
    REPLICATED,
    Layout,
    Site,
    Split,
    UnsplittableError,
    Value,
    is_sharded,
)
from tfmulti.partition.nodes import Block, Tensor, writes
from tfmulti.partition.rules import lists
from tfmulti.partition.rules.partitioning import Partitioning
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.sizes import Shape, Size
from tfmulti.partition.sharding import variables


@dataclasses.dataclass(frozen=True)
class _Kind:
    """What holds for a value in every branch, or in every pass of a loop."""

    shape: Shape | None
    layout: Layout
    known: tuple[tuple[int, ...], tuple[Size | None, ...]] | None  # a shape and its entries
    empty: bool = False
    whole_batch: bool = False
    shared: bool = False

    @classmethod
    def of(cls, value: Value, began: int) -> "_Kind":
        """Without the sizes that came to be after `began`, which mean nothing outside the body."""

        def outer(size: Size | None) -> Size | None:
            return None if size is None or sizes.serial_of(size) > began else size

        shape = value.shape and tuple(sizes.UNKNOWN if outer(s) is None else s for s in value.shape)
        known = value.known
        entries = None if known is None else (known.shape, tuple(map(outer, known.flat)))
        layout = value.layout
        if value.dtype == tf.resource and isinstance(layout, Split):
            raise UnsplittableError("a branch or loop chooses between sharded variables")
        if isinstance(layout, Split) and not value.empty and not layout.fits(shape):
            layout = REPLICATED
        return cls(shape, layout, entries, value.empty, value.whole_batch, value.shared)

    def join(self, other: "_Kind") -> "_Kind":
        if self.empty or other.empty:
            empty, rest = (self, other) if self.empty else (other, self)
            if empty.shape and rest.shape and empty.shape[0] != rest.shape[0]:  # a list's length
                return dataclasses.replace(rest, shape=(sizes.UNKNOWN, *rest.shape[1:]))
            return rest
        if self.shared != other.shared:
            raise UnsplittableError("a branch or loop chooses between unlike variables")
        shape = None
        if (
            self.shape is not None
            and other.shape is not None
            and len(self.shape) == len(other.shape)
        ):
            pairs = zip(self.shape, other.shape, strict=True)
            shape = tuple(a if a == b else sizes.UNKNOWN for a, b in pairs)
        layouts = (self.layout, other.layout)
        splits: list[Layout] = [
            layout for layout in layouts if isinstance(layout, Split) and layout.fits(shape)
        ]
        splits.sort(key=is_sharded)
        unsplit = [layout for layout in layouts if layout in (PARTIAL, PRIVATE)]
        return _Kind(
            shape,
            next(iter(splits + unsplit), REPLICATED),
            self.known if self.known == other.known else None,
            whole_batch=self.whole_batch or other.whole_batch,
            shared=self.shared,
        )

    def value(self, propagation: Partitioning, tensor: Tensor) -> Value:
        made = propagation.value(tensor, self.shape, layout=self.layout, shared=self.shared)
        made.whole_batch = self.whole_batch and not isinstance(self.layout, Split)
        if self.known:
            made.known = np.array(self.known[1], object).reshape(self.known[0])
        return made


def partition(propagation: Partitioning, site: Site) -> list[Value]:
    """The outputs of an If, a Case or a While."""
    return (_loop if site.op.is_loop else _branches)(propagation, site)


def _branches(propagation: Partitioning, site: Site) -> list[Value]:
    op, convert, began = site.op, propagation.convert, sizes.now()
    chooser = convert(site.inputs[0], REPLICATED, op).tensor
    blocks = [Block(site.block.depth + 1, repeats=site.block.repeats) for _ in op.bodies]
    arms = [propagation.run(f, site.inputs[1:], b) for f, b in zip(op.bodies, blocks, strict=True)]
    outputs: list[Value | _Kind] = []
    for first, *others in zip(*arms, strict=True):
        if first in site.inputs and all(other is first for other in others):
            outputs.append(first)
            continue
        kind = _Kind.of(first, began)
        for other in others:
            kind = kind.join(_Kind.of(other, began))
        unwritten = (value for value in (first, *others) if value.empty)
        if kind.empty or not all(lists.may_hold(value, kind.shape) for value in unwritten):
            kind = _Kind(None, REPLICATED, None)
        outputs.append(kind)
        for block, value in zip(blocks, (first, *others), strict=True):
            block.results.append(convert(value, kind.layout, op).tensor)
    dtypes = [tensor.dtype for tensor in blocks[0].results]
    op_type = op.type.removeprefix("Stateless")
    node = site.block.add(op_type, [chooser], dtypes, bodies=blocks, **_fields(propagation, site))
    made = iter(node.outputs)
    return [
        output.value(propagation, next(made)) if isinstance(output, _Kind) else output
        for output in outputs
    ]


def _loop(propagation: Partitioning, site: Site) -> list[Value]:
    """Partition the body until each value that it carries leaves a pass as it entered it."""
    op, convert, began = site.op, propagation.convert, sizes.now()
    test, body = op.bodies
    variables.before_loop(propagation, site)
    moving = [i for i, result in enumerate(body.results) if result != body.arguments[i]]
    summed = {i for i in moving if partial_sums.only_accumulates(test, body, i)}

    def carried(index: int, value: Value) -> _Kind:
        kind = _Kind.of(value, began)
        if kind.layout is PARTIAL and index not in summed:
            return dataclasses.replace(kind, layout=REPLICATED)
        return kind

    kinds = {i: _entering(carried(i, site.inputs[i]), site.inputs[i]) for i in moving}

    def arguments(block: Block) -> list[Value]:
        values = list(site.inputs)
        for i, kind in kinds.items():
            tensor = block.argument(values[i].dtype)
            values[i] = values[i] if kind.empty else kind.value(propagation, tensor)
        return values

    while True:
        block = Block(site.block.depth + 1, repeats=True)
        results = propagation.run(body, arguments(block), block)
        joined = {i: _next(kind, carried(i, results[i])) for i, kind in kinds.items()}
        # Lists are filled last, since one that has got a whole element stays whole.
        early = {i: kind if kind.empty else joined[i] for i, kind in kinds.items()}
        if joined == kinds:
            break
        kinds = joined if early == kinds else early

    block.results = [convert(results[i], kind.layout, op).tensor for i, kind in kinds.items()]
    check = Block(block.depth)
    [goes_on] = propagation.run(test, arguments(check), check)
    check.results = [convert(goes_on, REPLICATED, op).tensor]
    inputs = [convert(site.inputs[i], kind.layout, op).tensor for i, kind in kinds.items()]
    fields = _fields(propagation, site)
    if _needs_all_devices(check):
        # TensorFlow runs only what the first device's answer needs of a loop's test. So the test
        # moves before the loop and to the end of the body, and the loop carries its answer.
        earlier = len(site.block.effects)
        [first] = propagation.run(test, site.inputs, site.block, site.after)
        [again] = propagation.run(test, results, block, list(block.effects))
        inputs.append(convert(first, REPLICATED, op).tensor)
        block.results.append(convert(again, REPLICATED, op).tensor)
        block.argument(first.dtype)
        fields["after"] = [*site.after, *site.block.effects[earlier:]]
        check = Block(block.depth)
        check.results = [check.argument(tensor.dtype) for tensor in inputs][-1:]
    dtypes = [tensor.dtype for tensor in inputs]
    node = site.block.add("While", inputs, dtypes, bodies=[check, block], **fields)
    node.repeats = _passes(site.inputs)
    outputs = list(site.inputs)
    for (i, kind), tensor in zip(kinds.items(), node.outputs, strict=False):
        outputs[i] = outputs[i] if kind.empty else kind.value(propagation, tensor)
    return outputs


def _needs_all_devices(test: Block) -> bool:
    return any(node.transfer or node.once or writes(node) for node in test.walk())


def _entering(kind: _Kind, value: Value) -> _Kind:
    return kind if value.dtype == tf.variant else dataclasses.replace(kind, known=None)


def _next(before: _Kind, after: _Kind) -> _Kind:
    return before if before.empty and after.empty else before.join(after)


def _passes(inputs: Sequence[Value]) -> int:
    """A loop runs about as often as its lists are long."""
    lengths = (v.shape[0] for v in inputs if v.dtype == tf.variant and v.shape)
    return max((sizes.estimate(n) for n in lengths if n != sizes.UNKNOWN), default=1)


def _fields(propagation: Partitioning, site: Site) -> dict[str, object]:
    attrs = {k: v for k, v in site.op.attrs.items() if k == "parallel_iterations"}
    return {**propagation.fields(site), "attrs": attrs, "placed": True}
