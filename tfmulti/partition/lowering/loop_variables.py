"""Keep XLA from compiling a part of a loop's body again in every pass.

TensorFlow compiles a function for each value of an argument that says where a slice begins, or how
long a range is. In a loop's body, an op that takes such a value from the loop stays outside XLA.
"""

import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.partition import effects
from tfmulti.partition.nodes import Block, Node, Tensor, captures
from tfmulti.partition.traced import SHAPE_READERS

_INDICES = (tf.int32, tf.int64)
_SHAPE = 8  # entries; the start of a slice has fewer


def left_out(body: Block) -> set[Node]:
    """The nodes of a loop's body that run outside XLA, unless they must run inside."""
    return {node for node in _counters(body) | _need_constants(body) if not node.compiled}


def _counters(body: Block) -> set[Node]:
    """Arithmetic on the loop's counters stays on the host, which would else wait for it."""
    found = set(body.arguments)
    for node in body.nodes:
        given = [tensor for tensor in node.inputs if tensor.node.type != "Const"]
        is_small = node.dtypes == [tf.int32] and (node.elements or _SHAPE) < _SHAPE
        if is_small and given and all(t.node in found and t.node.elements == 1 for t in given):
            found.add(node)
    return found


def _need_constants(body: Block) -> set[Node]:
    """The nodes that take a value which changes between passes or calls, and that XLA must know."""
    fixed: set[Node] = set()

    def changes(tensor: Tensor) -> bool:
        return tensor.node.type != "Const" and tensor.node not in fixed

    found = set()
    for node in body.nodes:
        is_pure = effects.of(node.type) is effects.Effect.NONE
        if node.type in SHAPE_READERS or (is_pure and not any(map(changes, node.inputs))):
            fixed.add(node)
        inside = [each for inner in node.bodies for each in inner.walk()]
        if any(map(changes, _sizes(node))) or (
            any(each.dtype in _INDICES for each in (*node.inputs, *captures(node)))
            and any(changes(size) for each in inside for size in _sizes(each))
        ):
            found.add(node)
    return found


def _sizes(node: Node) -> list[Tensor]:
    """The inputs that are no data. A GPU's kernel for floats takes just these on the host."""
    if node.bodies or node.across or not any(tensor.dtype in _INDICES for tensor in node.inputs):
        return []
    attrs = dict(node.attrs)
    for name in attrs.keys() & {"T", "Tparams"}:
        if attrs[name].type == tf.int32.as_datatype_enum and node.type != "Range":
            attrs[name] = functions.to_attr(node.type, name, tf.float32)
    on_host = functions.in_host_memory(node.type, attrs)[0]
    pairs = zip(node.inputs, on_host, strict=True)
    return [tensor for tensor, is_size in pairs if is_size and tensor.dtype in _INDICES]
