"""The shapes of an op's outputs, from its rule, from the trace, and from TensorFlow."""

import numpy as np
import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.partition.layouts import Site, Value
from tfmulti.partition.rules.base import PartlyKnown
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.sizes import Size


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
    return list(map(_merged, found, _probed(site) or nothing))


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


def _probed(site: Site) -> list[PartlyKnown] | None:
    """Ask TensorFlow, with large and with small numbers for the unknown sizes.

    A size counts only if both answers make it equal to the same size of an input.
    """
    unknown = [s for v in site.inputs for s in v.shape or () if not isinstance(s, int)]
    symbols = sorted({symbol for size in unknown for symbol in size.symbols})
    trials = [{symbol: 1009 + 24 * i for i, symbol in enumerate(symbols)}]
    trials += [{symbol: 23 + 6 * i for i, symbol in enumerate(reversed(symbols))}] * bool(symbols)

    def number(size: Size, trial: dict[sizes.Symbol, int]) -> int:
        coefficient, factors = sizes.factors(size)
        return coefficient * int(np.prod([trial[symbol] for symbol in factors]))

    def argument(value: Value, trial: dict[sizes.Symbol, int]) -> object:
        if value.known is not None and all(isinstance(entry, int) for entry in value.known.flat):
            return value.known.astype(value.dtype.as_numpy_dtype)
        shape = None if value.shape is None else [number(size, trial) for size in value.shape]
        return tf.TensorSpec(shape, value.dtype)

    try:
        answers = [
            functions.infer_shapes(
                site.op.type, site.op.attrs, [argument(v, t) for v in site.inputs]
            )
            for t in trials
        ]
    except ValueError:  # sizes that the program keeps equal were given different numbers
        return None
    meanings = {tuple(number(size, trial) for trial in trials): size for size in unknown}
    return [
        None
        if any(shape.rank != column[0].rank or shape.rank is None for shape in column)
        else [meanings.get(n) if symbols else n[0] for n in zip(*column, strict=True)]
        for column in zip(*answers, strict=True)
    ]
