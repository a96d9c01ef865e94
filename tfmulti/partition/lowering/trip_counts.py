"""Spell out how often a loop runs, or XLA reads its condition back from the GPU in each pass.

An RNN's loop tests two counters, and its backward loop runs as often as the forward one has.
"""

import tensorflow as tf

from tfmulti.partition.lowering.scheduling import prune
from tfmulti.partition.nodes import Block, Builder, Node, Tensor


def spell_out(builder: Builder, step: Block) -> None:
    """Give each loop that only counts one test against a constant, and constants for its counts."""
    known: dict[Tensor, Tensor] = {}
    for node in list(step.walk()):
        for nested in (node, *node.nested) if known else ():
            nested.inputs = [known.get(tensor, tensor) for tensor in nested.inputs]
        limits = _limits(node) if node.type == "While" else {}
        if not limits:
            continue
        starts = {index: _number(node.inputs[index]) or 0 for index in limits}
        passes = max(0, min(limits[index] - starts[index] for index in limits))
        ends = {index: builder.constant(start + passes) for index, start in starts.items()}
        known |= {Tensor(node, index): end for index, end in ends.items()}
        test, first = node.bodies[0], min(limits)
        test.results = [builder.op("Less", Tensor(test.arguments[first]), ends[first])]
        node.is_counted = True
    prune(step)


def _limits(loop: Node) -> dict[int, int]:
    """For each counter of the loop's condition, its limit. Empty if it tests anything else."""
    test, body = loop.bodies
    limits: dict[int, int] = {}
    waiting = [] if test.effects else list(test.results)
    while waiting:
        node = waiting.pop().node
        if node.type in ("Identity", "LogicalAnd"):
            waiting += node.inputs
            continue
        if node.type != "Less" or node.inputs[0].node not in test.arguments:
            return {}
        index, limit = test.arguments.index(node.inputs[0].node), _number(node.inputs[1])
        if limit is None or _number(loop.inputs[index]) is None or not _counts(body, index):
            return {}
        limits[index] = min(limit, limits.get(index, limit))
    return limits


def _counts(body: Block, index: int) -> bool:
    """Whether each pass adds 1 to the loop's variable."""
    node = body.results[index].node
    while node.type == "Identity":
        node = node.inputs[0].node
    is_sum = node.type == "AddV2" and node.inputs[0].node is body.arguments[index]
    return is_sum and _number(node.inputs[1]) == 1


def _number(tensor: Tensor) -> int | None:
    """The value of an int32 scalar that is the same constant on all devices."""
    values = tensor.node.values
    if tensor.dtype != tf.int32 or not values or any(v.shape or v != values[0] for v in values):
        return None
    return int(values[0])
