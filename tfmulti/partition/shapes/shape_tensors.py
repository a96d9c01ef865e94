"""Sizes as tensors. They are computed from the batch's shape, so none is read from a GPU."""

import functools
from collections.abc import Hashable, Sequence

import numpy as np
import tensorflow as tf

from tfmulti.aliases import Array
from tfmulti.partition.layouts import Division
from tfmulti.partition.nodes import Builder, Tensor
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.sizes import Size, Symbol


class ShapeTensors:
    """Makes the ops that compute sizes, and each of them once."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._sources: dict[Symbol, tuple[Tensor, int | None]] = {}

    def measure(self, tensor: Tensor, axis: int | None, **bounds: int) -> sizes.Product:
        """A new size: the length of an axis of `tensor`, or with None the value of a scalar."""
        size = sizes.fresh(**bounds)
        self._sources[size.symbols[0]] = (tensor, axis)
        return size

    def depends_on_data(self, size: Size) -> bool:
        """Whether only the run knows `size`, and not the call."""
        return any(
            any(map(self.depends_on_data, symbol.operands))
            if symbol.op
            else symbol not in self._sources or self._sources[symbol][1] is not None
            for symbol in sizes.factors(size)[1]
        )

    def division(self, size: Size, counts: Tensor, *, may_be_empty: bool = False) -> Division:
        """The batch of `size` examples, of which device i has `counts[i]`."""
        builder = self._builder
        if counts.node.values:
            starts = builder.constant(np.cumsum([0, *counts.node.values[0]]))
        else:
            starts = builder.op("Cumsum", counts, builder.constant(0), exclusive=True)
            starts.node.on_host, starts.node.once = True, counts.node.once
        number, axis = builder.by_device(int), builder.constant(0)
        count, start = (
            builder.op("GatherV2", operand, number, axis) for operand in (counts, starts)
        )
        for tensor in (count, start):
            tensor.node.on_host = not tensor.node.values
        return Division(size, self.scalar(size), counts, count, start, may_be_empty=may_be_empty)

    def scalar(self, size: Size, dtype: tf.DType = tf.int32) -> Tensor:
        coefficient, symbols = sizes.factors(size)
        tensors = [self._symbol(symbol, dtype) for symbol in symbols]
        if coefficient != 1 or not tensors:
            tensors.append(self._builder.constant(coefficient, dtype))
        return functools.reduce(lambda a, b: self.op("Mul", a, b), tensors)

    def array(self, known: Array, dtype: tf.DType) -> Tensor | None:
        """The tensor that has these entries, unless one is unknown."""
        if all(isinstance(entry, int) for entry in known.flat):
            return self._builder.constant(known, dtype)
        if known.ndim > 1 or any(entry is None for entry in known.flat):
            return None
        scalars = tuple(self.scalar(entry, dtype) for entry in known.flat)
        return self.pack(scalars) if known.ndim else scalars[0]

    def share(
        self, size: Size, division: Division, dtype: tf.DType = tf.int32, *, before: bool = False
    ) -> Tensor:
        """Each device's part of a size that follows the batch, or the parts `before` its own."""
        each = sizes.quotient(size, division.size)
        assert each is not None
        examples = division.start if before else division.count
        if dtype != examples.dtype:
            examples = self.op("Cast", examples, DstT=dtype)
        return examples if each == 1 else self.op("Mul", examples, self.scalar(each, dtype))

    def replace(
        self, vector: Tensor, entries: Sequence[Size | None], position: int, entry: Tensor
    ) -> Tensor:
        """`vector`, of which `entries` is what is known, with another entry at `position`."""
        others = [*entries[:position], *entries[position + 1 :]]
        if known := [self.scalar(other, vector.dtype) for other in others if other is not None]:
            known.insert(position, entry)
        if not others or len(known) == len(entries):
            return self.pack(tuple(known or [entry]))
        chosen = self._builder.constant(np.arange(len(entries)) == position, tf.bool)
        return self._builder.op("SelectV2", chosen, entry, vector)

    def pack(self, scalars: tuple[Tensor, ...]) -> Tensor:
        if not all(scalar.node.values for scalar in scalars):
            return self.op("Pack", scalars)
        devices = range(len(self._builder.mesh.devices))
        rows = [[s.node.values[device % len(s.node.values)] for s in scalars] for device in devices]
        return self._builder.for_each_device(rows, scalars[0].dtype)

    def op(self, op_type: str, *inputs: Tensor | tuple[Tensor, ...], **attrs: Hashable) -> Tensor:
        """`Builder.op` for arithmetic on sizes. A GPU's int32 kernels work on the host anyway."""

        def make() -> Tensor:
            made = self._builder.op(op_type, *inputs, **attrs)
            made.node.on_host = made.dtype == tf.int64 and not made.node.values
            return made

        return self._builder.remembered((op_type, *inputs, *attrs.items()), make)

    def _symbol(self, symbol: Symbol, dtype: tf.DType) -> Tensor:
        if symbol.op:
            operands = [self.scalar(operand, dtype) for operand in symbol.operands]
            op_type = "AddV2" if symbol.op == "AddN" else symbol.op
            return functools.reduce(lambda a, b: self.op(op_type, a, b), operands)
        size, axis = self._sources[symbol]
        if axis is not None:
            ends = (self._builder.constant([number]) for number in (axis, axis + 1, 1))
            size = self.op("StridedSlice", self.op("Shape", size), *ends, shrink_axis_mask=1)
        return size if dtype == size.dtype else self.op("Cast", size, DstT=dtype)
