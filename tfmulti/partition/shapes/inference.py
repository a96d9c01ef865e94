"""The shapes of an op's outputs, from its rule, from the trace, and from TensorFlow."""

import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.partition.layouts import Site, Value
from tfmulti.partition.rules.base import PartlyKnown
from tfmulti.partition.shapes import sizes


def output_shapes(site: Site, claimed: list[PartlyKnown] | None) -> list[PartlyKnown]:
    """What can be known of them, given what the op's rule has `claimed`."""
    op = site.op
    nothing = [None] * len(op.dtypes)
    found = [
        given if dtype == tf.variant else _merged(given, static)
        for dtype, given, static in zip(
            op.dtypes, claimed or nothing, op.shapes or nothing, strict=True
        )
    ]
    dtypes = {*op.dtypes, *(value.dtype for value in site.inputs)}
    if all(shape is not None and None not in shape for shape in found) or tf.variant in dtypes:
        return found
    if op.bodies or tf.resource in dtypes or any(a.HasField("func") for a in op.attrs.values()):
        return found
    return list(map(_merged, found, _inferred(site) or nothing))


def _merged(first: PartlyKnown, second: PartlyKnown) -> PartlyKnown:
    if first is not None:
        first = [None if size == sizes.UNKNOWN else size for size in first]
    if first is None or (second is not None and len(first) != len(second)):
        return second
    return (
        first
        if second is None
        else [b if a is None else a for a, b in zip(first, second, strict=True)]
    )


def _inferred(site: Site) -> list[PartlyKnown] | None:
    """Ask the op's shape function, which says where an open size of an input comes out again."""

    def argument(value: Value) -> object:
        if value.known is not None and all(isinstance(entry, int) for entry in value.known.flat):
            return value.known.astype(value.dtype.as_numpy_dtype)
        shape = value.shape and [size if isinstance(size, int) else None for size in value.shape]
        return tf.TensorSpec(shape, value.dtype)

    try:
        takes, gives = functions.infer_shapes(
            site.op.type, site.op.attrs, list(map(argument, site.inputs))
        )
    except ValueError:  # the kernel will say why, if the op runs at all
        return None
    meanings = {
        number: size
        for numbers, value in zip(takes, site.inputs, strict=True)
        for number, size in zip(numbers or (), value.shape or (), strict=False)
        if number < -1
    }
    return [shape and [n if n >= 0 else meanings.get(n) for n in shape] for shape in gives]
