"""Keep a step that XLA does not compile from reading tensors back from its GPUs.

TensorFlow takes int32 tensors for shapes, so most of a GPU's int32 kernels work on the host.
Wherever one follows a real kernel, the host waits for the GPU.
"""

import dataclasses

import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.partition import effects
from tfmulti.partition.effects import Effect
from tfmulti.partition.lowering.scheduling import prune
from tfmulti.partition.lowering.stretches import STRETCH
from tfmulti.partition.nodes import ARGUMENT, Block, Builder, Node, Tensor

_SHAPE = 64  # elements; no shape has more
_OF_ONE = "ExpandDims Identity Max Min Reshape Squeeze Sum"
_OF_TWO = "AddV2 Equal Greater GreaterEqual Less LessEqual Maximum Minimum Mul NotEqual Sub"
# The ops that give the same in int64, and how many of their first inputs are data.
_WIDENED = dict.fromkeys(_OF_ONE.split(), 1) | dict.fromkeys(_OF_TWO.split(), 2)
# The least of no numbers is the largest of their type, and the other way round.
_OF_NOTHING = {"Min": ("Minimum", tf.int32.max), "Max": ("Maximum", tf.int32.min)}


def avoid(builder: Builder, block: Block) -> None:
    """Compute on the host what starts and ends there, and in int64 what starts on a GPU."""
    _keep_on_host(block)
    nodes, block.nodes = block.nodes, []
    for node in nodes:
        if node.type in _WIDENED and _host_inputs(node)[0] and not node.on_host:
            data = node.inputs[: _WIDENED[node.type]]
            if data[0].dtype == tf.int32 and not all(map(_is_on_host, data)):
                _widen(builder, node, data)
        block.nodes.append(node)


def avoid_in_loops(builder: Builder, block: Block) -> None:
    """A loop tests two counters. The GPU would join the answers, and be waited for in each pass."""
    for node in block.nodes:
        for body in node.bodies if node.type != STRETCH else ():
            avoid_in_loops(builder, body)
        both = node.bodies[0].results[0].node if node.type == "While" else None
        if both and both.type == "LogicalAnd" and not both.after:
            tests = [tensor.node for tensor in both.inputs]
            if all(_compares_counter(test, node.bodies[0]) for test in tests):
                room = builder.op("Mul", *(_room(builder, *test.inputs) for test in tests))
                node.bodies[0].results = [builder.op("NotEqual", room, builder.constant(0))]
                prune(node.bodies[0])


def _compares_counter(node: Node, test: Block) -> bool:
    is_less = node.type == "Less" and node.inputs[0].dtype == tf.int32 and not node.after
    return is_less and node.inputs[0].node in test.arguments


def _room(builder: Builder, counter: Tensor, limit: Tensor) -> Tensor:
    """0 unless `counter < limit`, and else 1, or -1 if their difference overflows."""
    op, constant = builder.op, builder.constant
    difference = op("Sub", limit, op("Minimum", counter, limit))
    return op("Minimum", op("Maximum", difference, constant(-1)), constant(1))


def _keep_on_host(block: Block) -> None:
    possible: set[Node] = set()

    def starts_there(tensor: Tensor) -> bool:
        return tensor.node in possible or (_is_on_host(tensor) and tensor.node.type not in _WIDENED)

    for node in block.nodes:
        if node.inputs and all(map(starts_there, node.inputs)) and _is_light(node):
            possible.add(node)
    wanted: set[Node] = set()
    for node in reversed(block.nodes):
        if node in possible and node in wanted and not all(map(_is_on_host, node.outputs)):
            node.on_host = True
        pairs = zip(node.inputs, _host_inputs(node), strict=True)
        wanted.update(tensor.node for tensor, is_host in pairs if is_host)


def _is_light(node: Node) -> bool:
    """Whether it makes shapes, indices or flags, and no more of them than it takes."""
    if node.bodies or node.across or node.compiled or effects.of(node.type) is not Effect.NONE:
        return False
    taken = max(tensor.node.elements or 0 for tensor in node.inputs)
    most = {tf.int32: max(taken, _SHAPE), tf.bool: max(taken, _SHAPE), tf.int64: _SHAPE}
    return all((node.elements or 0) <= most.get(dtype, -1) for dtype in node.dtypes)


def _host_inputs(node: Node) -> list[bool]:
    if node.on_host or node.bodies or node.across or node.compiled:
        return [node.on_host or (bool(node.bodies) and node.type != "While")] * len(node.inputs)
    return functions.in_host_memory(node.type, node.attrs)[0]


def _is_on_host(tensor: Tensor) -> bool:
    node = tensor.node
    if node.type == "Const" or node.on_host:
        return True
    if node.type == ARGUMENT or node.bodies:
        return tensor.dtype == tf.int32 or (node.once and tensor.dtype != tf.resource)
    return not node.compiled and functions.in_host_memory(node.type, node.attrs)[1][tensor.position]


def _widen(builder: Builder, node: Node, data: list[Tensor]) -> None:
    node.inputs = [
        *(builder.cast(operand, tf.int64) for operand in data),
        *node.inputs[len(data) :],
    ]
    node.attrs = {**node.attrs, **functions.to_attrs(node.type, T=tf.int64)}
    if node.dtypes == [tf.int32]:
        wide = dataclasses.replace(node, dtypes=[tf.int64], name="")
        node.block.nodes.append(wide)
        result = Tensor(wide)
        if node.type in _OF_NOTHING:
            clamp, limit = _OF_NOTHING[node.type]
            result = builder.op(clamp, result, builder.constant(limit, tf.int64))
        node.become(builder.cast(result, tf.int32).node)
        node.block.nodes.pop()
