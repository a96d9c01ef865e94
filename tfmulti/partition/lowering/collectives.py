"""How the devices exchange tensors. Between workers everything but shards travels as a sum.

A sum needs no agreement on the order of the devices, takes slices of any length, and can share one
collective with the step's other sums.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.compat.strategy import key_of_line
from tfmulti.partition.layouts import Split
from tfmulti.partition.nodes import (
    ALL_REDUCE,
    FROM_CHIEF,
    REDUCE_SCATTER,
    Builder,
    Node,
    Tensor,
    Transfer,
)
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.shape_tensors import ShapeTensors
from tfmulti.partition.shapes.sizes import Shape
from tfmulti.partition.traced import Op

SUMS, GATHERS, SCATTERS = "CollectiveReduceV2", "CollectiveGatherV2", "CollectiveReduceScatterV2"
COLLECTIVES = frozenset({SUMS, GATHERS, SCATTERS})

# Both NCCL and TensorFlow's ring carry these.
_CARRIERS = (tf.float32, tf.float64)
_KINDS = (*itertools.product((SUMS, GATHERS, SCATTERS), _CARRIERS), (GATHERS, tf.float16))
_KEYS = (2**31 - 1) // len(_KINDS)
_EXACT_BITS = 24  # of the integers that float32 holds


# For each axis, the zeros to put before and after a device's tensor. It is told of further axes.
Margins = Callable[[int], Tensor]


def all_reduce(
    builder: Builder, tensor: Tensor, transfer: Transfer, margins: Margins | None = None
) -> Tensor:
    """The sum over each line of devices, of all workers."""
    if tensor.dtype.is_complex:
        parts = (builder.op(p, tensor, Tout=tensor.dtype.real_dtype) for p in ("Real", "Imag"))
        sums = (all_reduce(builder, part, transfer, margins) for part in parts)
        return builder.op("Complex", *sums, Tout=tensor.dtype)
    if tensor.dtype.is_integer and builder.mesh.all_reduce != "one_device":
        return _in_digits(builder, tensor, transfer, margins)
    sent = carried(builder, tensor)
    sent = builder.op("Pad", sent, margins(0)) if margins else sent
    node = sent.node.block.add(ALL_REDUCE, [sent], [sent.dtype], transfer=transfer)
    node.axis = builder.mesh.axis
    return builder.cast(Tensor(node), tensor.dtype)


def _in_digits(
    builder: Builder, tensor: Tensor, transfer: Transfer, margins: Margins | None
) -> Tensor:
    """Integers share the gradients' collective, as digits whose sums float32 holds exactly."""
    op, bits = builder.op, _EXACT_BITS - (builder.mesh.count - 1).bit_length()
    starts = range(0, 8 * transfer.dtype.size, bits)
    shifts, last = builder.constant(starts, tf.int64), builder.constant(-1)
    shifted = op("RightShift", op("ExpandDims", builder.cast(tensor, tf.int64), last), shifts)
    digits = builder.cast(
        op("BitwiseAnd", shifted, builder.constant(2**bits - 1, tf.int64)), tf.float32
    )
    digits = op("Pad", digits, margins(1)) if margins else digits
    shape = None if transfer.shape is None else (*transfer.shape, len(starts))
    transfer = dataclasses.replace(transfer, shape=shape, dtype=tf.float32)
    sums = builder.cast(all_reduce(builder, digits, transfer), tf.int64)
    return builder.cast(op("Sum", op("LeftShift", sums, shifts), last), tensor.dtype)


def stack(builder: Builder, tensor: Tensor, shape: Shape, op: Op | None) -> Tensor:
    """The tensors of all devices along a new first axis. Each fills its own row of a sum."""
    count = builder.mesh.count

    def margins(more: int) -> Tensor:
        return builder.by_device(lambda i: [[i, count - i - 1], *[[0, 0]] * (len(shape) + more)])

    row = builder.op("ExpandDims", carried(builder, tensor), builder.constant(0))
    transfer = Transfer("all-reduce", (count, *shape), tensor.dtype, op)
    if builder.mesh.is_outer:
        return builder.cast(_among_zeros(builder, row, 0, transfer), tensor.dtype)
    return builder.cast(all_reduce(builder, row, transfer, margins), tensor.dtype)


def _among_zeros(builder: Builder, tensor: Tensor, axis: int, transfer: Transfer) -> Tensor:
    """Join equal slices without `Pad`, whose shape the next axis's rules could not work out."""
    zero, places = builder.constant(0, tensor.dtype), range(builder.mesh.count)
    owners = (builder.by_device(place.__eq__, tf.bool) for place in places)
    parts = [builder.op("SelectV2", is_own, tensor, zero) for is_own in owners]
    return all_reduce(builder, builder.op("ConcatV2", parts, builder.constant(axis)), transfer)


def all_gather(
    builder: Builder, shapes: ShapeTensors, tensor: Tensor, split: Split, transfer: Transfer
) -> Tensor:
    """The devices' slices along the split axis, one after another."""
    mesh, axis = builder.mesh, builder.constant(split.axis)
    is_number = tensor.dtype.is_numeric or tensor.dtype.is_bool
    if mesh.is_outer:
        return _among_zeros(builder, tensor, split.axis, transfer)
    # Copies between all pairs of GPUs would cost the host more than a place in a gradients' bucket.
    is_frequent = transfer.kind == "sparse gradient" or (mesh.in_place and is_number)
    joins_a_bucket = is_frequent and mesh.all_reduce != "one_device"
    is_summed = (joins_a_bucket or mesh.xla_order) and is_number and transfer.kind != "result"
    if mesh.workers == 1 and not is_summed:
        joined = builder.op("ConcatV2", [tensor], axis, N=mesh.count)
        joined.node.across, joined.node.transfer = True, transfer
        joined.node.on_host = transfer.kind == "result" or not is_number
        joined.node.once = joined.node.on_host or (mesh.axis.has_all and not mesh.own_memory)
        return joined
    if not is_number:
        return builder.op("ConcatV2", _serialized(builder, tensor, transfer), axis)
    assert transfer.shape is not None
    size = transfer.shape[split.axis]
    before = shapes.share(size, split.division, before=True)
    rest = shapes.op("Sub", shapes.scalar(size), shapes.share(size, split.division))
    pair = shapes.pack((before, shapes.op("Sub", rest, before)))
    none, rank = builder.constant([0, 0]), len(transfer.shape)

    def margins(more: int) -> Tensor:
        return shapes.pack(tuple(pair if i == split.axis else none for i in range(rank + more)))

    return all_reduce(builder, tensor, transfer, margins)


def from_chief(builder: Builder, tensor: Tensor, transfer: Transfer) -> Tensor:
    """The first worker's value of a tensor that each worker has made for itself."""
    if builder.mesh.is_outer:
        block = tensor.node.block
        return Tensor(block.add(FROM_CHIEF, [tensor], [tensor.dtype], transfer=transfer))
    is_fixed = transfer.shape is not None and isinstance(sizes.product(transfer.shape), int)
    with builder.along(builder.mesh.everyone):
        if not is_fixed or not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
            return _serialized(builder, tensor, transfer)[0]
        own = builder.on_first_device(carried(builder, tensor))
        return builder.cast(all_reduce(builder, own, transfer), tensor.dtype)


def carried(builder: Builder, tensor: Tensor) -> Tensor:
    """`tensor` in a dtype that can be summed without loss."""
    if tensor.dtype in _CARRIERS or tensor.dtype.is_complex:
        return tensor
    return builder.cast(tensor, tf.int64 if tensor.dtype.is_integer else tf.float32)


def _serialized(builder: Builder, tensor: Tensor, transfer: Transfer) -> list[Tensor]:
    """Every device's tensor, of any dtype and shape, sent as bytes."""
    op, zero = builder.op, builder.constant(0)
    data = op("DecodeRaw", op("SerializeTensor", tensor), out_type=tf.uint8)
    length = op("Size", data)
    lengths = stack(builder, length, (), transfer.op)
    missing = op("Sub", op("Max", lengths, zero), length)
    margins = op("ExpandDims", op("Pack", [zero, missing]), zero)
    padded = op("Pad", builder.cast(data, tf.float32), margins)
    table = builder.cast(stack(builder, padded, (sizes.fresh(),), transfer.op), tf.int32)
    alphabet = builder.constant(np.array([bytes([i]) for i in range(256)], object), tf.string)
    texts = op("ReduceJoin", op("GatherV2", alphabet, table, zero), builder.constant(1))
    texts = op("Substr", texts, op("ZerosLike", lengths), lengths)
    each = op("Unpack", texts, num=builder.mesh.count).node.outputs
    return [op("ParseTensor", text, out_type=tensor.dtype) for text in each]


def communicates(node: Node) -> bool:
    """Whether all devices must reach it in one order. All-gathers of shards get theirs last."""
    if node.bodies:
        return any(communicates(inner) for body in node.bodies for inner in body.nodes)
    return node.type in (ALL_REDUCE, REDUCE_SCATTER, *COLLECTIVES)


def issue(
    builder: Builder, op_type: str, sent: Tensor, size: Tensor | int, after: Node | None
) -> Node:
    """A collective over a vector of `size` elements, which starts `after` the one before."""
    op, constant, mesh = builder.op, builder.constant, builder.mesh
    # TensorFlow keeps a record of every key for ever, and a key may be used again for the same
    # shape and dtype. So those make the key, and the workers need not agree on anything else.
    key = op("FloorMod", constant(size) if isinstance(size, int) else size, constant(_KEYS))
    key = op("AddV2", key, constant(_KEYS * _KINDS.index((op_type, sent.dtype))))
    group = constant(mesh.group_key)
    if not mesh.axis.has_all:
        lines = map(mesh.axis.line, mesh.own)
        group = builder.for_each_device([key_of_line(mesh.group_key, n) for n in lines], tf.int32)
    node = op(
        op_type,
        *(sent, constant(mesh.count), group, key, []),
        communication_hint=mesh.all_reduce,
        **({} if op_type == GATHERS else {"merge_op": "Add", "final_op": "Id"}),
    ).node
    node.after, node.axis = [after] if after else [], mesh.axis
    node.length = size if isinstance(size, int) else None
    node.block.effects.append(node)
    return node


def size_of(node: Node) -> int:
    """An estimate of the bytes that an all-reduce carries."""
    assert node.transfer
    return sizes.elements(node.transfer.shape) * int(node.dtypes[0].size)


def lower(builder: Builder, sums: Sequence[Node], after: Node | None) -> Node:
    """Append real ops for some all-reduces to their block. Returns the last that communicates.

    All devices start their collectives in one order, each `after` the one before.
    """
    block = sums[0].block
    if builder.mesh.all_reduce == "one_device":
        for node in sums:
            assert node.axis
            node.attrs = functions.to_attrs("AddN", N=node.axis.size, T=node.dtypes[0])
            node.type, node.across, node.once = "AddN", True, node.axis.has_all
            block.nodes.append(node)
        sums[0].leads = True
        return sums[-1]
    buckets: dict[Hashable, list[Node]] = {}
    for node in sorted(sums, key=lambda node: _CARRIERS.index(node.dtypes[0])):
        assert node.transfer
        buckets.setdefault((node.dtypes[0], node.axis, node.transfer.of_slices), []).append(node)
    for alike in buckets.values():
        with builder.along(alike[0].axis):
            after = _collective(builder, alike, after)
    assert after
    return after


def _collective(builder: Builder, sums: Sequence[Node], after: Node | None) -> Node:
    op, constant = builder.op, builder.constant
    sent = [node.inputs[0] for node in sums]
    shapes = [node.transfer.shape if node.transfer else None for node in sums]
    if all(shape is not None and all(isinstance(n, int) for n in shape) for shape in shapes):
        counts = [math.prod(shape) for shape in shapes]  # type: ignore[arg-type]
        targets, lengths, total = (
            list(map(constant, shapes)),
            constant(counts),
            constant(sum(counts)),
        )
    else:
        targets, lengths = [op("Shape", t) for t in sent], op("Pack", [op("Size", t) for t in sent])
        total = op("Sum", lengths, constant(0))
    flat = [op("Reshape", tensor, constant([-1])) for tensor in sent]
    joined = op("ConcatV2", flat, constant(0)) if len(flat) > 1 else flat[0]
    result, block = Tensor(issue(builder, SUMS, joined, total, after)), sums[0].block
    parts = [result]
    if len(sums) > 1:
        parts = op("SplitV", result, lengths, constant(0), num_split=len(sums)).node.outputs
    for node, part, target in zip(sums, parts, targets, strict=True):
        node.become(op("Reshape", part, target).node)
        block.nodes[-1] = node
    return result.node
