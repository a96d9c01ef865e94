"""Give a value another layout."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from tfmulti.partition.layouts import PARTIAL, PRIVATE, REPLICATED, Layout, Split, Value, is_sharded
from tfmulti.partition.lowering import collectives
from tfmulti.partition.nodes import ARGUMENT, IMPOSSIBLE, Builder, Tensor, Transfer
from tfmulti.partition.rules import lists
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.shape_tensors import ShapeTensors
from tfmulti.partition.sharding import transfers
from tfmulti.partition.traced import Op

_DEPTH = 80  # of the ops that are made again, split, for one value; Python's stack sets the limit


class Converter:
    """Each conversion is made once, in the block where the value was made."""

    def __init__(
        self, builder: Builder, shapes: ShapeTensors, redo: Callable[[Value, Split], None]
    ) -> None:
        """`redo` runs the op that made a value again on slices, if it can."""
        self._builder, self._shapes, self._redo = builder, shapes, redo
        self._depth = 0

    def __call__(
        self, value: Value, layout: Layout, user: Op | None = None, kind: str = "all-gather"
    ) -> Value:
        if layout == value.layout:
            return value
        if isinstance(layout, Split) and layout not in value.converted and self._depth < _DEPTH:
            self._depth += 1
            self._redo(value, layout)
            self._depth -= 1
        if layout not in value.converted:
            tensor = self._tensor(value, layout, user, kind)
            made = dataclasses.replace(value, tensor=tensor, layout=layout)
            made.origin = value.origin if value.empty else None
            by_example = isinstance(value.layout, Split) and not is_sharded(value.layout)
            made.whole_batch = layout is REPLICATED and (
                (by_example and kind == "all-gather") or value.whole_batch
            )
            made.converted = value.converted
            value.converted.update({value.layout: value, layout: made})
        return value.converted[layout]

    def _tensor(self, value: Value, layout: Layout, user: Op | None, kind: str) -> Tensor:
        if value.empty:
            return self._empty(value, layout)
        if value.dtype == tf.variant or PRIVATE in (layout, value.layout):
            return Tensor(value.tensor.node.block.add(IMPOSSIBLE, [], [value.dtype]))
        is_unsummed = value.layout is PARTIAL and REPLICATED not in value.converted
        if is_unsummed and (cut := transfers.cut_of(self._builder.mesh, value, layout)):
            return transfers.reduce_scatter(self._builder, value, cut, user)
        if layout is not REPLICATED:
            whole = self(
                value, REPLICATED, user, "shards" if kind == "shards" else "all-gather"
            ).tensor
            if isinstance(layout, Split):
                return self._slice(whole, value, layout)
            return self._builder.on_first_device(whole)
        if value.layout is PARTIAL:
            maker = value.origin.op if value.origin else user
            transfer = Transfer("all-reduce", value.shape, value.dtype, maker)
            return collectives.all_reduce(self._builder, value.tensor, transfer)
        if is_sharded(value.layout) and kind != "result":
            if cut := transfers.cut_of(self._builder.mesh, value, value.layout):
                return transfers.all_gather(value, cut, user)
            kind = "shards"
        return self._gather(value, Transfer(kind, value.shape, value.dtype, user))

    def _empty(self, value: Value, layout: Layout) -> Tensor:
        """The same empty list, for elements that are split."""
        assert value.origin
        site, tensor = value.origin, value.origin.whole[0].tensor
        index = lists.EMPTY[site.op.type]
        if index is None or not isinstance(layout, Split):
            return tensor
        inputs, declared, axis = list(tensor.node.inputs), lists.declared(site), layout.axis - 1
        size = declared[axis] if declared and axis < len(declared) else None
        if declared and size and sizes.quotient(size, layout.period):
            own = self._shapes.share(size, layout.division, inputs[index].dtype)
            inputs[index] = self._shapes.replace(inputs[index], site.entries(index), axis, own)
        else:
            inputs[index] = self._builder.constant(-1, inputs[index].dtype)
        return Tensor(site.block.add(site.op.type, inputs, [tf.variant], attrs=site.op.attrs))

    def _slice(self, whole: Tensor, value: Value, split: Split) -> Tensor:
        assert value.shape is not None
        builder, shapes = self._builder, self._shapes
        # The next axis's rules could not tell the shape of a `Slice` with a start of its own.
        if value.shape[split.axis] != split.period or builder.mesh.is_outer:
            axis = builder.constant(split.axis)
            return builder.op("GatherV2", whole, self._places(value, split), axis)

        def vector(entry: Tensor, others: int) -> Tensor:
            axes = range(len(value.shape or ()))
            return shapes.pack(
                tuple(entry if i == split.axis else builder.constant(others) for i in axes)
            )

        start = shapes.share(split.period, split.division, before=True)
        count = shapes.share(split.period, split.division)
        part = builder.op("Slice", whole, vector(start, 0), vector(count, -1))
        part.node.on_host = whole.node.once and whole.node.type == ARGUMENT
        return part

    def _gather(self, value: Value, transfer: Transfer) -> Tensor:
        builder, split = self._builder, value.layout
        assert isinstance(split, Split) and value.shape is not None
        joined = collectives.all_gather(builder, self._shapes, value.tensor, split, transfer)
        size = value.shape[split.axis]
        if size == split.period:
            return joined
        transfer = Transfer("all-reduce", (size,), tf.int32, transfer.op)
        own = self._places(value, split)
        places = collectives.all_gather(builder, self._shapes, own, split.on(0), transfer)
        order = builder.op("InvertPermutation", places)
        return builder.op("GatherV2", joined, order, builder.constant(split.axis))

    def _places(self, value: Value, split: Split) -> Tensor:
        """Where a device's entries lie on an axis that runs through the batch several times."""
        assert value.shape is not None
        op, constant, shapes = self._builder.op, self._builder.constant, self._shapes
        size = value.shape[split.axis]
        runs = op("Range", constant(0), shapes.scalar(size), shapes.scalar(split.period))
        own = op("Range", constant(0), shapes.share(split.period, split.division), constant(1))
        own = op("AddV2", own, shapes.share(split.period, split.division, before=True))
        return op("Reshape", op("AddV2", op("ExpandDims", runs, constant(1)), own), constant([-1]))
