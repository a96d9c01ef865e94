"""Make a stretch the same function on every device, so that XLA compiles it once.

A constant that differs between the devices becomes a row of a table, which the function looks up
with its device's number. That number is an input.
"""

import collections

import numpy as np
import tensorflow as tf

from tfmulti.aliases import Array
from tfmulti.compat.graph import functions
from tfmulti.partition.lowering.scheduling import prune
from tfmulti.partition.lowering.stretches import STRETCH
from tfmulti.partition.nodes import DEVICE_NUMBER, Block, Builder, Node, Tensor
from tfmulti.partition.traced import SHAPE_READERS

_ARITHMETIC = """
    AddV2 Cast Equal Greater GreaterEqual Identity Less LessEqual LogicalAnd LogicalNot LogicalOr
    Maximum Minimum Mul NotEqual Pack RealDiv SelectV2 Sub
"""
# For each op, how many of its first inputs XLA need not know when it compiles. None is all.
_DATA: dict[str, int | None] = dict.fromkeys(_ARITHMETIC.split())
_DATA |= {"BroadcastTo": 1, "ExpandDims": 1, "GatherV2": 2, "Reshape": 1, "ResourceGather": 2}


def share(builder: Builder, step: Block) -> None:
    """Rewrite all stretches. A constant that decides a shape stays, and its functions differ."""
    calls = [node for node in step.walk() if node.type == STRETCH and not node.once]
    attrs = functions.to_attrs("Identity", T=tf.int64)
    # As int64, since an int32 would lie on the host and be sent in every step.
    own = builder.for_each_device(range(len(builder.mesh.devices)), tf.int64)
    number = Node("Identity", step, [own], [tf.int64], attrs, name=DEVICE_NUMBER)
    step.nodes.insert(0, number)
    for call in calls:
        _Rewriter(builder, Tensor(number), call.bodies[0]).run()
    prune(step)


def differs(tensor: Tensor) -> bool:
    """Whether it is a constant that is not the same on all devices."""
    return any(not np.array_equal(value, tensor.node.values[0]) for value in tensor.node.values[1:])


class _Rewriter:
    def __init__(self, builder: Builder, number: Tensor, block: Block) -> None:
        self._builder, self._number, self._block = builder, number, block
        self._rows: dict[Tensor, Tensor] = {}
        self._users: dict[Node, list[Node]] = collections.defaultdict(list)
        self._static: set[Node] = set()  # XLA could work these out when it compiles
        for node in block.nodes:
            given = [tensor.node for tensor in node.inputs]
            for operand in given:
                self._users[operand].append(node)
            if node.type in SHAPE_READERS or all(n.values or n in self._static for n in given):
                self._static.add(node)
        # What a branch, a loop or a later stretch does with a tensor is not followed.
        inner = (n for node in block.nodes for n in node.nested)
        self._leaving = {t.node for t in (*block.results, *(t for n in inner for t in n.inputs))}

    def run(self) -> None:
        nodes, self._block.nodes = self._block.nodes, []
        for node in nodes:
            for body in node.bodies:
                _Rewriter(self._builder, self._number, body).run()
            if any(map(differs, node.inputs)) and self._stays_data(node):
                if node.type == "Pad" and not differs(node.inputs[0]):
                    self._pad(node)
                elif node.type == "Slice" and not differs(node.inputs[0]):
                    self._slice(node)
                elif node.type in _DATA:
                    data = node.inputs[: _DATA[node.type]]
                    node.inputs = [*map(self._looked_up, data), *node.inputs[len(data) :]]
            self._block.nodes.append(node)

    def _stays_data(self, node: Node) -> bool:
        """Whether XLA can do without knowing the node's results, or could not know them anyway."""
        if node not in self._static or all(dtype.is_floating for dtype in node.dtypes):
            return True
        return node not in self._leaving and all(
            user.type in _DATA
            and all(t.node is not node for t in user.inputs[_DATA[user.type] or len(user.inputs) :])
            and self._stays_data(user)
            for user in self._users[node]
        )

    def _pad(self, node: Node) -> None:
        """A device's slice among zeros."""
        tensor, margins = node.inputs[0], np.stack(node.inputs[1].node.values)
        before, added = margins[..., 0], margins.sum(-1)
        if (added != added[0]).any():
            return
        builder, zero = self._builder, self._builder.constant(0, tensor.dtype)
        is_row = added[0].sum() == builder.mesh.count - 1 == added[0].max()
        if is_row and before.sum(-1).tolist() == list(builder.mesh.numbers):  # which XLA fuses
            masks = np.eye(builder.mesh.count, dtype=bool)[builder.mesh.numbers]
            mask = self._row(masks.reshape(-1, *(added[0] + 1)), tf.bool)
            self._become(node, "SelectV2", mask, tensor, zero)
            return
        shape = self._op("AddV2", self._op("Shape", tensor), builder.constant(added[0]))
        zeros = self._op("Fill", shape, zero)
        self._become(node, "XlaDynamicUpdateSlice", zeros, tensor, self._row(before, tf.int32))

    def _slice(self, node: Node) -> None:
        tensor, begin, size = node.inputs
        if differs(size) or not size.node.values:
            return
        starts, to_end = np.stack(begin.node.values), size.node.values[0] == -1
        if (starts != starts[0])[:, to_end].any():
            return
        constant, dtype = self._builder.constant, begin.dtype
        rest = self._op(
            "Sub", self._op("Shape", tensor, out_type=dtype), constant(starts[0], dtype)
        )
        size = self._op("SelectV2", constant(to_end, tf.bool), rest, size)
        self._become(node, "XlaDynamicSlice", tensor, self._row(starts, dtype), size)

    def _looked_up(self, tensor: Tensor) -> Tensor:
        if not differs(tensor) or len({value.shape for value in tensor.node.values}) > 1:
            return tensor
        return self._row(np.stack(tensor.node.values), tensor.dtype)

    def _row(self, rows: Array, dtype: tf.DType) -> Tensor:
        table = self._builder.constant(rows, dtype)
        if table not in self._rows:
            self._rows[table] = self._op("GatherV2", table, self._number, self._builder.constant(0))
        return self._rows[table]

    def _op(self, op_type: str, *inputs: Tensor, **attrs: object) -> Tensor:
        made = self._builder.op(op_type, *inputs, **attrs)
        if not made.node.values:
            self._block.nodes.append(made.node.block.nodes.pop())
            made.node.block = self._block
        return made

    def _become(self, node: Node, op_type: str, *inputs: Tensor) -> None:
        node.become(self._op(op_type, *inputs).node)
        self._block.nodes.pop()
