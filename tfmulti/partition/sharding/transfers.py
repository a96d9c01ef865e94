"""All-gather shards and reduce-scatter partial sums, several tensors in each collective.

A bucket is a matrix with one row for each device. TensorFlow ranks the devices by their names and
links, so a small all-gather first finds out whose row is which.
"""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfmulti.partition.layouts import Layout, Split, Value, is_sharded
from tfmulti.partition.lowering import collectives
from tfmulti.partition.nodes import (
    ALL_GATHER,
    REDUCE_SCATTER,
    Block,
    Builder,
    Cut,
    Mesh,
    Node,
    Tensor,
    Transfer,
)
from tfmulti.partition.traced import Op


def cut_of(mesh: Mesh, value: Value, layout: Layout) -> Cut | None:
    """How `layout` cuts the value, if a bucket of weights or their gradients can carry it."""
    if mesh.in_place:
        return None
    if not (isinstance(layout, Split) and is_sharded(layout) and value.dtype.is_floating):
        return None
    shape = [size for size in value.shape or () if isinstance(size, int)]
    if len(shape) != len(value.shape or ()) or shape[layout.axis] != layout.period or 0 in shape:
        return None
    assert isinstance(layout.inner, int)
    counts = tuple(int(n) * layout.inner for n in layout.division.counts.node.values[0])
    return Cut(tuple(shape), layout.axis, counts)


def all_gather(value: Value, cut: Cut, user: Op | None) -> Tensor:
    """The whole of a sharded value."""
    return _node(ALL_GATHER, value.tensor, cut, Transfer("shards", cut.shape, value.dtype, user))


def reduce_scatter(builder: Builder, value: Value, cut: Cut, user: Op | None) -> Tensor:
    """Each device's shard of a partial sum."""
    sent = collectives.carried(builder, value.tensor)
    transfer = Transfer("reduce-scatter", cut.shape, sent.dtype, user)
    return builder.cast(_node(REDUCE_SCATTER, sent, cut, transfer), value.dtype)


def _node(op_type: str, tensor: Tensor, cut: Cut, transfer: Transfer) -> Tensor:
    block = tensor.node.block
    return Tensor(block.add(op_type, [tensor], [tensor.dtype], transfer=transfer, cut=cut))


class Ranks(NamedTuple):
    collective: Node | None  # that tells them, unless they are constants
    devices: Tensor  # the number of each rank's device
    ranks: Tensor  # the rank of each device


def find_ranks(builder: Builder, block: Block) -> Ranks:
    """Append the all-gather that tells them, in which each device sends its one-hot number."""
    count = builder.mesh.count
    if order := [builder.mesh.numbers[device] for device in builder.mesh.xla_order]:
        return Ranks(None, builder.constant(order), builder.constant(np.argsort(order)))
    own = builder.by_device(lambda number: np.arange(count) == number, tf.float32)
    own = Tensor(block.identity(own))
    collective = collectives.issue(builder, collectives.GATHERS, own, count, None)
    table = builder.op("Reshape", Tensor(collective), builder.constant([count, count]))
    return Ranks(collective, *(builder.op("ArgMax", table, builder.constant(i)) for i in (1, 0)))


class Bucket:
    """Transfers of one kind. `start` and `finish` append their real ops to the block."""

    def __init__(self, builder: Builder, nodes: Sequence[Node], ranks: Ranks | None) -> None:
        """Without `ranks` the devices copy from each other."""
        self.nodes = list(nodes)
        self._builder, self._block, self._ranks = builder, nodes[0].block, ranks
        self._gathers = nodes[0].type == ALL_GATHER
        self._arrived: list[tuple[list[Node], Tensor]] = []

    def start(self, last: Node | None, after: Sequence[Node] = ()) -> Node:
        """Begin `after` some nodes, and after the `last` collective. Returns the new last one."""
        block = self._block
        if self._ranks is None:
            return self._by_copies(after)
        by_dtype = collections.defaultdict(list)
        for node in self.nodes:
            by_dtype[node.dtypes[0]].append(node)
        for nodes in by_dtype.values():
            first = len(block.nodes)
            sent = self._shards_in_a_row(nodes) if self._gathers else self._rows(nodes)
            for node in block.nodes[first:]:
                node.after += after
            length = sum(_cut(node).padded for node in nodes)
            send = self._gather if self._gathers else self._reduce_scatter
            last = send(sent, length, last)
            last.after += after
            self._arrived.append((nodes, Tensor(last)))
        assert last
        return last

    def finish(self) -> None:
        """Take the tensors out of what has arrived."""
        for nodes, arrived in self._arrived:
            (self._unpack_wholes if self._gathers else self._unpack_shards)(nodes, arrived)

    def _by_copies(self, after: Sequence[Node]) -> Node:
        builder, mesh = self._builder, self._builder.mesh
        for node in self.nodes:
            cut = _cut(node)
            if self._gathers:
                made = builder.op("ConcatV2", node.inputs, builder.constant(cut.axis), N=mesh.count)
                joined = made.node
                joined.once = mesh.axis.has_all and not mesh.own_memory
            else:
                joined = builder.op("AddN", node.inputs, N=mesh.count).node
                joined.once = mesh.axis.has_all
                made = self._own_part(Tensor(joined), cut)
            joined.across, joined.after = True, list(after)
            _become(node, made)
        self.nodes[0].leads = True
        return self.nodes[-1]

    def _own_part(self, whole: Tensor, cut: Cut) -> Tensor:
        starts = self._builder.by_device(lambda n: cut.along(n * cut.counts[0], 0))
        return self._builder.op("Slice", whole, starts, self._own_shape(cut))

    def _own_shape(self, cut: Cut) -> Tensor:
        return self._builder.by_device(lambda n: cut.along(cut.counts[n], -1))

    def _shards_in_a_row(self, nodes: Sequence[Node]) -> Tensor:
        builder, flat = self._builder, []
        for node in nodes:
            shard, cut = node.inputs[0], _cut(node)
            if not cut.is_even:
                missing = builder.by_device(lambda n, c=cut: c.margins(c.counts[0] - c.counts[n]))  # type: ignore[misc]
                shard = builder.op("Pad", shard, missing)
            flat.append(self._reshape(shard, -1))
        return self._joined(flat, 0)

    def _rows(self, nodes: Sequence[Node]) -> Tensor:
        builder, count, rows = self._builder, self._builder.mesh.count, []
        for node in nodes:
            whole, cut = node.inputs[0], _cut(node)
            if not cut.is_even:
                margins = builder.constant(cut.margins(cut.counts[0] - cut.counts[-1]))
                whole = builder.op("Pad", whole, margins)
            rows.append(self._reshape(self._swapped(whole, cut.leading, count), count, -1))
        assert self._ranks
        return self._reshape(self._take(self._joined(rows, 1), self._ranks.devices), -1)

    def _unpack_wholes(self, nodes: Sequence[Node], arrived: Tensor) -> None:
        builder, count = self._builder, self._builder.mesh.count
        if arrived.dtype != nodes[0].dtypes[0]:
            arrived = builder.op("Bitcast", arrived, type=nodes[0].dtypes[0])
        assert self._ranks
        rows = self._take(self._reshape(arrived, count, -1), self._ranks.ranks)
        for node, part in zip(nodes, self._parts(nodes, rows, 1), strict=True):
            cut = _cut(node)
            padded = cut.with_length(count * cut.counts[0])
            whole = self._reshape(self._swapped(part, count, cut.leading), *padded)
            if not cut.is_even:
                zeros = builder.constant(cut.along(0, 0))
                whole = builder.op("Slice", whole, zeros, builder.constant(cut.shape))
            _become(node, whole)

    def _unpack_shards(self, nodes: Sequence[Node], arrived: Tensor) -> None:
        builder = self._builder
        if arrived.node.type != collectives.SCATTERS:
            arrived = self._own_row(arrived)
        for node, part in zip(nodes, self._parts(nodes, arrived, 0), strict=True):
            cut = _cut(node)
            shard = self._reshape(part, *cut.with_length(cut.counts[0]))
            if not cut.is_even:
                zeros = builder.constant(cut.along(0, 0))
                shard = builder.op("Slice", shard, zeros, self._own_shape(cut))
            _become(node, shard)

    def _gather(self, sent: Tensor, length: int, last: Node | None) -> Node:
        if sent.dtype == tf.bfloat16:  # which TensorFlow's collectives do not take
            sent = self._builder.op("Bitcast", sent, type=tf.float16)
        return collectives.issue(self._builder, collectives.GATHERS, sent, length, last)

    def _reduce_scatter(self, sent: Tensor, length: int, last: Node | None) -> Node:
        """TensorFlow's ring has no reduce-scatter, so there each device keeps a row of the sum."""
        mesh = self._builder.mesh
        op_type = collectives.SCATTERS if mesh.all_reduce == "nccl" else collectives.SUMS
        return collectives.issue(self._builder, op_type, sent, length * mesh.count, last)

    def _own_row(self, rows: Tensor) -> Tensor:
        assert self._ranks
        rank = self._take(self._ranks.ranks, self._builder.by_device(int, tf.int64))
        return self._take(self._reshape(rows, self._builder.mesh.count, -1), rank)

    def _parts(self, nodes: Sequence[Node], joined: Tensor, axis: int) -> list[Tensor]:
        if len(nodes) == 1:
            return [joined]
        constant = self._builder.constant
        lengths = constant([_cut(node).padded for node in nodes])
        parts = self._builder.op("SplitV", joined, lengths, constant(axis), num_split=len(nodes))
        return parts.node.outputs

    def _joined(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        return self._builder.op("ConcatV2", parts, self._builder.constant(axis))

    def _swapped(self, tensor: Tensor, first: int, second: int) -> Tensor:
        """The elements of [first, second, rest] in the order of [second, first, rest]."""
        if 1 in (first, second):
            return tensor
        order = self._builder.constant([1, 0, 2])
        return self._builder.op("Transpose", self._reshape(tensor, first, second, -1), order)

    def _take(self, rows: Tensor, which: Tensor) -> Tensor:
        if which.node.values and np.array_equal(
            which.node.values[0], range(self._builder.mesh.count)
        ):
            return rows
        return self._builder.op("GatherV2", rows, which, self._builder.constant(0))

    def _reshape(self, tensor: Tensor, *shape: int) -> Tensor:
        return self._builder.op("Reshape", tensor, self._builder.constant(shape))


def size_of(node: Node) -> int:
    """The bytes of a transfer's whole tensor."""
    return math.prod(_cut(node).shape) * int(node.dtypes[0].size)


def _cut(node: Node) -> Cut:
    assert node.cut
    return node.cut


def _become(node: Node, made: Tensor) -> None:
    """Let `node`, which its users know, take the place of the block's last node."""
    last = node.block.nodes[-1]
    assert last is made.node
    node.type, node.inputs, node.attrs, node.after = last.type, last.inputs, last.attrs, last.after
    node.once, node.across = last.once, last.across
    node.block.nodes[-1] = node
