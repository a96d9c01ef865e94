"""Make `tf.recompute_grad` really compute again, and only when the backward pass gets there.

It adds a zero to its inputs, which it works out from the first entry of the incoming gradient. That
would gather the gradient. XLA also sees through it, and keeps the forward pass's activations.
"""

import tensorflow as tf

from tfmulti.partition.layouts import Site, Value
from tfmulti.partition.nodes import FENCE, Builder, Tensor
from tfmulti.partition.traced import Op

_CHAIN = ("Equal", "Cast", "Max", "StridedSlice", "Reshape")  # from the zero back to the gradient


def is_zero(op: Op) -> bool:
    """Whether `op` is `where(b == b, 0, ...)` for a boolean `b`, made as that function makes it."""
    if op.type != "SelectV2" or op.inputs[1].op.type != "Const":
        return False
    equal, zero = op.inputs[0].op, tf.make_ndarray(op.inputs[1].op.attr("value"))
    is_true = equal.type == "Equal" and equal.inputs[0] == equal.inputs[1]
    if not (is_true and equal.attr("T") == tf.bool and zero.shape == () and zero == 0):
        return False
    return bool(op.shapes) and op.shapes[0] == () and _first_of_chain(op) is not None


def gradient_reader(op: Op) -> Op:
    """The op whose first input is the gradient."""
    found = _first_of_chain(op)
    assert found
    return found


def fence(builder: Builder, site: Site, gradient: Value) -> Value:
    """A zero that waits for the gradient, and ends XLA's stretch."""
    waits = [gradient.tensor.node] if gradient.tensor.node in site.block.nodes else []
    zero = builder.constant(0, site.op.dtypes[0])
    return Value(Tensor(site.block.identity(zero, name=FENCE, after=[*site.after, *waits])), ())


def _first_of_chain(op: Op) -> Op | None:
    for op_type in _CHAIN:
        op = op.inputs[0].op
        if op.type != op_type:
            return None
    return op
