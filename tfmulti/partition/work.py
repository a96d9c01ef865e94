"""Rough counts of an op's arithmetic, by which reports say how much of a step is split."""

from collections.abc import Sequence

from tfmulti.partition.layouts import Site
from tfmulti.partition.rules.base import PartlyKnown
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.sizes import Shape


def of(site: Site, shapes: Sequence[PartlyKnown]) -> int:
    """For an op whose outputs have these shapes."""
    return count(site.op.type, [value.shape for value in site.inputs], shapes)


def count(op_type: str, inputs: Sequence[Shape | None], outputs: Sequence[PartlyKnown]) -> int:
    """Multiplications for products, convolutions and fused RNNs, and else elements."""
    given = list(map(sizes.elements, inputs))
    made = [sizes.elements(tuple(size or 1 for size in shape or ())) for shape in outputs]
    if ("MatMul" in op_type or "Einsum" in op_type) and len(given) == 2:
        return int((given[0] * given[1] * made[0]) ** 0.5)  # exact for [m, k] times [k, n]
    if op_type.startswith("CudnnRNN"):
        return given[0] // _last(inputs[0]) * given[3]
    if op_type.startswith(("Conv", "DepthwiseConv")):
        kernel = outputs[0] if "Filter" in op_type else inputs[1]
        result = inputs[2] if "Backprop" in op_type else outputs[0]
        if kernel and result and None not in (*kernel, *result):
            return sizes.elements(result) // _last(result) * sizes.elements(kernel)  # type: ignore[arg-type]
    return max(made, default=0)


def _last(shape: Shape | None) -> int:
    return max(sizes.estimate(shape[-1]), 1) if shape else 1


def is_heavy(op_type: str) -> bool:
    """Whether it makes many multiplications for each element."""
    is_product = op_type.startswith(("BatchMatMul", "Einsum", "MatMul"))
    return is_product or op_type.startswith(("Conv", "CudnnRNN", "DepthwiseConv"))
