"""Read a traced graph: its ops, and those in the branches, loops and functions that they run."""

import itertools
import re
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfmulti.compat.patching.hooks import find

# The functions that a call, a `cond` or a loop runs have no public accessor.
_get_func_graph = find("tensorflow.python.ops.control_flow_util_v2:get_func_graph")

BACKWARD = re.compile(r"(^|/)gradient(s|_tape)(_\d+)?/")  # in the name of a backward pass's op
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
IFS = frozenset({"If", "StatelessIf"})
CASES = frozenset({"Case", "StatelessCase"})
WHILES = frozenset({"While", "StatelessWhile"})


def needed(
    graph: tf.Graph, inputs: Callable[[tf.Operation], Sequence[tf.Tensor]] = lambda op: op.inputs
) -> list[tf.Operation]:
    """The ops that a graph's results and side effects depend on, in an order that can run."""
    waiting = [*(tensor.op for tensor in graph.outputs), *graph.control_outputs]
    seen = set()
    while waiting:
        op = waiting.pop()
        if op not in seen:
            seen.add(op)
            waiting += [*(tensor.op for tensor in inputs(op)), *op.control_inputs]
    seen -= {tensor.op for tensor in graph.inputs}
    return [op for op in graph.get_operations() if op in seen]


def operations(graph: tf.Graph) -> list[tf.Operation]:
    """The ops that run, in the graph and in all that it calls."""
    return with_nested(needed(graph))


def with_nested(ops: Sequence[tf.Operation]) -> list[tf.Operation]:
    """These ops, and all that run inside them."""
    return [*ops, *(inner for op in ops for body in bodies(op) for inner in operations(body))]


def made_since(graph: tf.Graph, version: int) -> list[tf.Operation]:
    """The ops that were added since `graph.version` had this value."""
    return (
        list(graph.get_operations()[version - graph.version :]) if graph.version > version else []
    )


def is_backward(op: tf.Operation) -> bool:
    return bool(BACKWARD.search(op.name))


def origin(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor that `tensor` is a plain copy of, or itself."""
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def branches(op: tf.Operation) -> list[tf.Graph]:
    """The graphs of a `cond`, the true one first, or of a `switch_case`."""
    found = subgraphs(op)
    return found["branches"] if op.type in CASES else found["then_branch"] + found["else_branch"]


def bodies(op: tf.Operation) -> list[tf.Graph]:
    """All the graphs that `op` runs."""
    return list(itertools.chain(*subgraphs(op).values()))


def subgraphs(op: tf.Operation) -> dict[str, list[tf.Graph]]:
    """The graphs that `op` runs, by the attribute that names them."""
    found = {}
    for attr in op.op_def.attr:
        if attr.type in ("func", "list(func)"):
            value = op.node_def.attr[attr.name]
            functions = [value.func] if attr.type == "func" else value.list.func
            found[attr.name] = [_subgraph(op, function.name) for function in functions]
    return found


def _subgraph(op: tf.Operation, name: str) -> tf.Graph:
    known = op.graph._tfmulti_subgraphs = getattr(op.graph, "_tfmulti_subgraphs", {})
    if name not in known:
        known[name] = _get_func_graph(op, None, name)
    return known[name]
