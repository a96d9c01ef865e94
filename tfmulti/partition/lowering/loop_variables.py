"""Keep XLA from compiling a part of a loop's body again in every pass.

TensorFlow compiles a function for each value of an argument that says where a slice begins, or how
long a range is. So a slice that starts at a loop's counter becomes XLA's own dynamic slice, and any
other op that takes such a value stays outside XLA.
"""

import numpy as np
import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.partition import effects, work
from tfmulti.partition.nodes import Block, Builder, Node, Tensor, captures
from tfmulti.partition.traced import SHAPE_READERS

_INDICES = (tf.int32, tf.int64)
_SHAPE = 8  # entries; the start of a slice has fewer


def is_compiled_in_parts(node: Node) -> bool:
    """Whether the devices run a loop together that has products and no lists, as `generate` has."""
    if node.type != "While" or not node.spans or node.block.depth:
        return False
    inside = list(node.bodies[1].walk())
    has_lists = any(tf.variant in nested.dtypes for nested in inside)
    return not has_lists and any(work.is_heavy(nested.type) for nested in inside)


def slice_dynamically(builder: Builder, step: Block) -> None:
    """In such loops, rewrite the slices whose size is fixed and whose start is not."""
    for loop in filter(is_compiled_in_parts, step.nodes):
        _rewrite(builder, loop.bodies[1])


def _rewrite(builder: Builder, body: Block) -> None:
    nodes, body.nodes = body.nodes, []
    for node in nodes:
        rewrite = {"Slice": _window, "StridedSlice": _entries}.get(node.type)
        start = node.inputs[1].node if rewrite else None
        is_moving = start and start.type != "Const" and start.block is body
        if (
            rewrite
            and is_moving
            and node.dtypes != [tf.string]
            and (made := rewrite(builder, node))
        ):
            assert body.nodes.pop() is made.node
            node.become(made.node)
        body.nodes.append(node)


def _window(builder: Builder, node: Node) -> Tensor | None:
    sizes = node.inputs[2].node.values
    is_fixed = bool(sizes) and all((size >= 0).all() for size in sizes)
    return builder.op("XlaDynamicSlice", *node.inputs) if is_fixed else None


def _entries(builder: Builder, node: Node) -> Tensor | None:
    """For `x[:, i]` and the like, where each axis is either taken whole or indexed."""
    tensor, begin, _, strides = node.inputs
    shape = tensor.node.wholes.get(tensor.position, (None,))[0]
    if shape is None or not strides.node.values or (strides.node.values[0] != 1).any():
        return None
    items = len(strides.node.values[0])
    masks = {name.removesuffix("_mask"): attr.i for name, attr in node.attrs.items()}
    is_whole = masks.get("begin", 0) & masks.get("end", 0)
    if masks.get("ellipsis") or masks.get("new_axis") or not masks.get("shrink_axis"):
        return None
    if masks["shrink_axis"] | is_whole != (1 << items) - 1:
        return None
    op, dtype = builder.op, begin.dtype
    is_indexed = np.array([masks["shrink_axis"] >> axis & 1 for axis in range(len(shape))], bool)
    chosen = builder.constant(is_indexed, tf.bool)
    attrs = functions.to_attrs("Shape", T=tensor.dtype, out_type=dtype)
    # In the body even if the tensor is from outside, so that XLA knows the result.
    lengths = Tensor(node.block.add("Shape", [tensor], [dtype], attrs=attrs))
    zero, one = (builder.constant(number, dtype) for number in (0, 1))
    begin = op("Pad", begin, builder.constant([[0, len(shape) - items]]))
    begin = op("SelectV2", op("Less", begin, zero), op("AddV2", begin, lengths), begin)
    starts, sizes = op("SelectV2", chosen, begin, zero), op("SelectV2", chosen, one, lengths)
    part = op("XlaDynamicSlice", tensor, starts, sizes)
    return op("Squeeze", part, squeeze_dims=np.flatnonzero(is_indexed).tolist())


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
        if any(map(changes, _sizes(node))) or (
            any(operand.dtype in _INDICES for operand in (*node.inputs, *captures(node)))
            and any(changes(size) for nested in node.nested for size in _sizes(nested))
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
            attrs |= functions.to_attrs(node.type, **{name: tf.float32})
    on_host = functions.in_host_memory(node.type, attrs)[0]
    pairs = zip(node.inputs, on_host, strict=True)
    return [tensor for tensor, is_size in pairs if is_size and tensor.dtype in _INDICES]
