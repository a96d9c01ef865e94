"""Which ops a partial sum passes through, so that it is all-reduced late and only once."""

import numpy as np
import tensorflow as tf

from tfmulti.partition.layouts import PARTIAL, REPLICATED, Layout, Site, Split, Value
from tfmulti.partition.traced import Function, Output

_ALL = slice(None)
_FIRST = slice(1)

# The inputs in which an op is linear.
_LINEAR = {
    **dict.fromkeys(("Add", "AddN", "AddV2", "Sub"), _ALL),
    **dict.fromkeys(("Cast", "ExpandDims", "Identity", "Neg", "Reshape", "Squeeze"), _FIRST),
    **dict.fromkeys(("Sum", "Transpose"), _FIRST),
}
# These may enlarge a sum or make it wait, which is still better than an all-reduce in every pass.
_LINEAR_IN_LOOPS = {
    **dict.fromkeys(("Pad", "Slice", "SplitV", "StridedSlice", "Unpack"), _FIRST),
    "ConcatV2": slice(-1),
    "Pack": _ALL,
    "Split": slice(1, 2),
    "StridedSliceGrad": slice(4, 5),
}


def is_pending(value: Value, site: Site) -> bool:
    """Whether `value` is a partial sum that no other op will need all-reduced."""
    is_local = value.layout is PARTIAL and value.tensor.node.block is site.block
    return is_local and (value.uses == 1 or site.block.repeats)


def input_layouts(site: Site) -> list[Layout] | None:
    """The layouts with which the op gives partial sums, or None if it should get whole ones."""
    op, inputs, nested = site.op, site.inputs, site.block.repeats
    pending = [index for index, value in enumerate(inputs) if is_pending(value, site)]
    if not pending or any(isinstance(value.layout, Split) for value in inputs):
        return None
    span = _LINEAR.get(op.type) or (_LINEAR_IN_LOOPS.get(op.type) if nested else None)
    if nested and op.type in ("Mul", "RealDiv") and _is_plain_factor(op.inputs[1]):
        span = _FIRST
    elif nested and op.type == "Mul" and _is_plain_factor(op.inputs[0]):
        span = slice(1, 2)
    linear = range(len(inputs))[span or slice(0)]
    if not set(pending) & set(linear) or not (nested or set(linear) <= set(pending)):
        return None
    if op.type == "Cast":  # only widening keeps every digit of each part
        takes, gives = inputs[0].dtype, op.dtypes[0]
        if not (takes.is_floating and gives.is_floating and gives.size > takes.size):
            return None
    return [PARTIAL if index in linear else REPLICATED for index in range(len(inputs))]


def _is_plain_factor(tensor: Output) -> bool:
    """A term that is 0 on one device would turn any other factor's infinity into NaN."""
    if tensor.op.type != "Const":
        return False
    value = tf.make_ndarray(tensor.op.attr("value"))
    return bool(np.all(np.isfinite(value) & (value != 0)))


def only_accumulates(test: Function, body: Function, index: int) -> bool:
    """Whether a loop does nothing with one of its variables but add to it.

    Only then may it stay a partial sum. Terms that are fed back can grow while their sum does not.
    """
    tensor = body.arguments[index]
    if test.uses.get(test.arguments[index]):
        return False
    for op in body.ops:
        is_added = op.type in ("Add", "AddN", "AddV2", "Identity") and tensor in op.inputs
        if is_added or (op.type == "Sub" and op.inputs[0] == tensor):
            if body.uses[tensor] > 1:
                return False
            [tensor] = op.outputs
    return tensor == body.results[index] and body.uses[tensor] == 1
