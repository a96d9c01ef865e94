"""The ops that give the same for a sum of terms as the sum of what they give for each term."""

import tensorflow as tf

from tfmulti.partition.traced import Op

# For each op, the ways in which it is linear: the inputs that are sums, while the rest are fixed.
_LINEAR: dict[str, tuple[slice, ...]] = {
    **dict.fromkeys(("Add", "AddN", "AddV2", "Pack", "Sub"), (slice(None),)),
    **dict.fromkeys(
        (
            *("Cast", "DivNoNan", "ExpandDims", "Identity", "Neg", "Pad", "RealDiv", "Reshape"),
            *("Slice", "Squeeze", "StridedSlice", "Sum", "Tile", "Transpose", "UnsortedSegmentSum"),
        ),
        (slice(1),),
    ),
    **dict.fromkeys(("BatchMatMulV2", "Einsum", "MatMul", "Mul"), (slice(1), slice(1, 2))),
    **dict.fromkeys(("Select", "SelectV2"), (slice(1, 3),)),
    "ConcatV2": (slice(-1),),
    "StridedSliceGrad": (slice(4, 5),),
}


def is_zero(op: Op) -> bool:
    """Whether `op` gives zeros, which are a sum of zeros."""
    if op.type == "Fill":
        return is_zero(op.inputs[1].op)
    return op.type == "ZerosLike" or (
        op.type == "Const" and not tf.make_ndarray(op.attr("value")).any()
    )


def linear_inputs(op: Op) -> list[range]:
    """Each choice of inputs in which `op` is linear, if its other inputs stay as they are."""
    if not all(dtype.is_floating for dtype in op.dtypes):  # a cast to integers rounds
        return []
    return [range(len(op.inputs))[span] for span in _LINEAR.get(op.type, ())]
