"""Say whether XLA can take a step's tensor lists, in which an RNN's loop keeps its tensors.

XLA makes a list one tensor of a fixed shape, which cannot leave the function that made it.
"""

import dataclasses
from collections.abc import Hashable, Mapping

import tensorflow as tf

from tfmulti.partition.nodes import Block, Node, Tensor, captures

_MAKING = ("EmptyTensorList", "TensorListReserve")  # from the elements' shape and the length
_INDEXING = ("TensorListGetItem", "TensorListSetItem")
_OTHERS = """
    AddN Identity TensorListElementShape TensorListFromTensor TensorListLength TensorListPopBack
    TensorListPushBack TensorListStack While ZerosLike
"""
_TAKEN = frozenset({*_MAKING, *_INDEXING, *_OTHERS.split()})


def measure_again(step: Block) -> None:
    """Let a backward loop ask a list for its length, which the forward loop has kept in each pass.

    XLA knows the length of a list when it compiles, but not a number that is taken from one.
    """
    for loop in (node for node in step.nodes if node.type == "While"):
        body, lengths = loop.bodies[1], dict[Tensor, Tensor]()
        for node in body.nodes:
            node.inputs = [lengths.get(tensor, tensor) for tensor in node.inputs]
            if node.type == "TensorListPopBack" and (length := _kept_length(loop, node)):
                lengths[Tensor(node, 1)] = Tensor(dataclasses.replace(length, block=body, after=[]))
        body.nodes[:0] = (length.node for length in lengths.values())


def _kept_length(loop: Node, pop: Node) -> Node | None:
    """The op that gave every element of the list, if it measures a list outside the loops."""
    arguments, taken = loop.bodies[1].arguments, pop.inputs[0].node
    if taken not in arguments or loop.bodies[1].results[arguments.index(taken)] != Tensor(pop):
        return None
    forward, index = loop.inputs[arguments.index(taken)]
    if forward.type != "While" or forward.inputs[index].node.type != "EmptyTensorList":
        return None
    push = forward.bodies[1].results[index].node
    if push.type != "TensorListPushBack":
        return None
    before, kept = (tensor.node for tensor in push.inputs)
    is_length = kept.type == "TensorListLength" and kept.inputs[0].node.block is loop.block
    return kept if is_length and before is forward.bodies[1].arguments[index] else None


def users(block: Block) -> set[Node]:
    """The block's nodes that make or take a list, or have one inside."""
    return {node for node in block.nodes if any(map(_lists, (node, *node.nested)))}


def have_fixed_shapes(block: Block) -> bool:
    """Whether XLA knows each list's shape and its loop's length, and needs no number from one.

    A trace that is not made for XLA may keep shapes in lists for the backward pass.
    """
    for node in block.walk():
        numbers = (i for i, tensor in enumerate(node.inputs) if _is_kept_number(tensor))
        if any(index != 1 or node.type not in _INDEXING for index in numbers):
            return False
        if _lists(node) and not _is_fixed(node):
            return False
    return True


def stay_within(block: Block, places: Mapping[Node, Hashable]) -> bool:
    """Whether each list is used only at the place where it is made."""
    leaves = any(tensor.dtype == tf.variant for tensor in block.results)
    return not leaves and all(
        places.get(tensor.node) == places[node] for node in block.nodes for tensor in _lists(node)
    )


def _lists(node: Node) -> list[Tensor]:
    return [t for t in (*node.inputs, *captures(node), *node.outputs) if t.dtype == tf.variant]


def _is_kept_number(tensor: Tensor) -> bool:
    return tensor.node.type == "TensorListPopBack" and tensor.dtype == tf.int32


def _is_fixed(node: Node) -> bool:
    attrs = node.attrs
    nests = "element_dtype" in attrs and attrs["element_dtype"].type == tf.variant.as_datatype_enum
    grows = "resize_if_index_out_of_bounds" in attrs and attrs["resize_if_index_out_of_bounds"].b
    if node.type not in _TAKEN or nests or grows or (node.bodies and not node.is_counted):
        return False
    given = (t.node for t in node.inputs if node.type in _MAKING)
    sizes = [operand.values for operand in given if operand.type != "TensorListLength"]
    return all(values and all((value >= 0).all() for value in values) for values in sizes)
