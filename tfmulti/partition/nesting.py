"""Partition a step along several axes of a mesh, one after another.

What a device runs after the first is itself a function for one device, with the whole batch and
smaller weights. So it is read back as one. Few of its ops are new: the sums over the earlier axis,
the constants that differ along it, and each device's whole copy of a sharded variable.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfmulti.compat.graph.functions import AttrValue
from tfmulti.partition import traced
from tfmulti.partition.conversions import Converter
from tfmulti.partition.layouts import PARTIAL, REPLICATED, Site, Split, Value
from tfmulti.partition.lowering import collectives, identical
from tfmulti.partition.nodes import ALL_REDUCE, FROM_CHIEF, Block, Builder, Node, Tensor, captures
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.sizes import Shape
from tfmulti.partition.traced import Function, Op, Output, StaticShape

_DIFFERING = "DeviceConstant"
_SCRATCH = "VarHandleOp"


@dataclasses.dataclass(eq=False, repr=False)
class Inherited(Op):
    """One of those new ops."""

    node: Node | None = None


def read_back(step: Block, original: Function, devices: int) -> Function:
    """The function of one of the `devices` for which `original` has been partitioned."""
    sources = {op.name: op.source for op in original.walk()}
    return _NodeReader(sources, devices).function(step, [])


def output(builder: Builder, convert: Converter, site: Site) -> Value:
    """Add an inherited op. A sum over another axis treats each element by itself."""
    assert isinstance(site.op, Inherited) and site.op.node
    node = site.op.node
    if node.values:
        return Value(builder.for_each_device(node.values, node.dtypes[0]), node.values[0].shape)
    if node.type == _SCRATCH:
        handle = site.block.add(node.type, [], node.dtypes, attrs=node.attrs)
        return Value(Tensor(handle), node.wholes[0][0], holds=site.op.attr("dtype"))
    [value] = site.inputs
    assert node.transfer
    if value.layout is PARTIAL or node.type == FROM_CHIEF:
        value = convert(value, REPLICATED, site.op)
    shape, is_split = _own_shape(value, builder.mesh.count), isinstance(value.layout, Split)
    transfer = dataclasses.replace(node.transfer, shape=shape, of_slices=is_split)
    if node.type == FROM_CHIEF:
        made = collectives.from_chief(builder, value.tensor, transfer)
    else:
        with builder.along(node.axis):
            made = collectives.all_reduce(builder, value.tensor, transfer)
    return Value(made, value.shape, value.layout, whole_batch=value.whole_batch)


def _own_shape(value: Value, devices: int) -> Shape | None:
    """That of a device's part, with a new symbol where the parts differ."""
    split = value.layout
    if not isinstance(split, Split) or value.shape is None:
        return value.shape
    size, counts = value.shape[split.axis], split.division.counts.node.values
    own = sizes.quotient(size, devices) if counts and np.ptp(counts[0]) == 0 else None
    own = own or sizes.fresh(typical=-(-sizes.estimate(size) // devices))
    return (*value.shape[: split.axis], own, *value.shape[split.axis + 1 :])


@dataclasses.dataclass
class _NodeReader:
    sources: Mapping[str, tf.Operation | None]
    devices: int

    def function(self, block: Block, taken: Sequence[Tensor]) -> Function:
        """What the block has `taken` from outside become its last arguments."""
        given = [*map(Tensor, block.arguments), *taken]
        arguments = [Output(Op("Argument", "", [], [tensor.dtype]), 0) for tensor in given]
        known = dict(zip(given, arguments, strict=True))
        ops: dict[Node, Op] = {}

        def inside(tensor: Tensor) -> Output:
            if tensor not in known:
                ops[tensor.node] = _constant(tensor.node)
                known[tensor] = Output(ops[tensor.node], 0)
            return known[tensor]

        for node in block.nodes:
            captured = captures(node)
            op = self._op(node, list(map(inside, (*node.inputs, *captured))))
            op.after = [ops[earlier] for earlier in node.after if earlier in ops]
            op.bodies = [self.function(body, captured) for body in node.bodies]
            if node.type == "While":  # which hands on what it has captured
                body = op.bodies[1]
                results = [*body.results, *body.arguments[len(node.inputs) :]]
                op.bodies[1] = traced.assembled(body.arguments, body.ops, results, body.effects)
                op.dtypes = [operand.dtype for operand in op.inputs]
            ops[node] = op
            known.update(zip(node.outputs, op.outputs, strict=False))
        results = list(map(inside, block.results))
        effects = [ops[node] for node in block.effects]
        return traced.assembled(arguments, list(ops.values()), results, effects)

    def _op(self, node: Node, inputs: list[Output]) -> Op:
        if node.type in (ALL_REDUCE, FROM_CHIEF) or (node.type == _SCRATCH and not node.once):
            return Inherited(node.type, node.type, inputs, node.dtypes, node.attrs, node=node)
        assert not (node.transfer or node.across or node.varying), node.type
        return Op(
            node.type,
            node.name or node.type,
            inputs,
            node.dtypes,
            node.attrs,
            shapes=() if node.bodies else list(map(self._static, node.outputs)),
            source=self.sources.get(node.name),
            on_cpu=node.on_host,
            compiled=node.compiled,
        )

    def _static(self, tensor: Tensor) -> StaticShape:
        shape, axis = tensor.node.wholes.get(tensor.position, (None, None))
        if shape is None or tensor.dtype in (tf.resource, tf.variant):
            return None
        own = (sizes.quotient(n, self.devices) if i == axis else n for i, n in enumerate(shape))
        return tuple(size if isinstance(size, int) else None for size in own)


def _constant(node: Node) -> Op:
    assert node.type == "Const"
    if identical.differs(Tensor(node)):
        return Inherited(_DIFFERING, _DIFFERING, [], node.dtypes, node=node)
    attrs: dict[str, AttrValue] = {name: values[0] for name, values in node.varying.items()}
    return Op("Const", node.name or "Const", [], node.dtypes, {**node.attrs, **attrs})
