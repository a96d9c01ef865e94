"""Work out the small integer tensors of a step, which spell out its shapes and axes."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfmulti.aliases import Array
from tfmulti.partition.layouts import NoRuleError, Site
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.sizes import Size
from tfmulti.partition.traced import SHAPE_READERS

Item: TypeAlias = Size | slice | EllipsisType | None  # of an index, as in `x[item, item]`
_Entries: TypeAlias = Array | Sequence[Size | None] | Size | None  # of one output

_MOST = 64  # entries; no shape has more
_DTYPES = (tf.int32, tf.int64, tf.variant)


def evaluate(site: Site) -> list[Array | None]:
    """The entries of each output, as far as they are known."""
    op = site.op
    nothing: list[Array | None] = [None] * len(op.dtypes)
    if op.type not in _OPS or not any(dtype in _DTYPES for dtype in op.dtypes):
        return nothing
    if op.type in SHAPE_READERS and any(value.dtype == tf.variant for value in site.inputs):
        return nothing
    try:
        found = _OPS[op.type](site)
    except (NoRuleError, ArithmeticError, IndexError, ValueError):  # the kernel will say why
        return nothing
    return [
        None
        if each is None or np.array(each, object).size > _MOST
        else _wrapped(np.array(each, object), dtype)
        for each, dtype in zip(
            found if isinstance(found, tuple) else [found], op.dtypes, strict=True
        )
    ]


def index(site: Site, first: int = 1) -> list[Item]:
    """A strided slice as Python writes it, from the begin, end and strides at input `first`."""
    begins, ends, strides = site.entries(first), site.entries(first + 1), site.ints(first + 2)

    def item(i: int) -> Item:
        def has(mask: str) -> bool:
            return bool(site.op.attr(f"{mask}_mask") >> i & 1)

        if has("ellipsis") or has("new_axis"):
            return ... if has("ellipsis") else None
        begin, end = (sizes.UNKNOWN if bound is None else bound for bound in (begins[i], ends[i]))
        if has("shrink_axis"):
            return begin
        return slice(None if has("begin") else begin, None if has("end") else end, strides[i])

    return [item(i) for i in range(len(strides))]


def _wrapped(array: Array, dtype: tf.DType) -> Array:
    """Plain ints, and nothing where the kernel's would overflow."""
    limit = 2**31 if dtype == tf.int32 else 2**63

    def entry(each: Size | None) -> Size | None:
        if each is None or each == sizes.UNKNOWN:
            return None
        each = each if isinstance(each, sizes.Product) else int(each)
        return each if -limit <= sizes.factors(each)[0] < limit else None

    return np.array([entry(each) for each in array.flat], object).reshape(array.shape)


def _known(site: Site, at: int) -> Array:
    if (known := site.inputs[at].known) is not None:
        return known
    count = sizes.product(site.shape(at))
    if not isinstance(count, int) or count > _MOST:
        raise NoRuleError
    return np.full([sizes.estimate(size) for size in site.shape(at)], None, object)


def _all(site: Site) -> list[Array]:
    return [_known(site, at) for at in range(len(site.inputs))]


def _few(shape: list[int]) -> list[int]:
    if np.prod(shape, dtype=float) > _MOST:
        raise NoRuleError
    return shape


def _constant(site: Site) -> Array:
    proto = site.op.attr("value")
    if site.op.dtypes[0] == tf.variant:
        raise NoRuleError
    _few([dim.size for dim in proto.tensor_shape.dim])
    return tf.make_ndarray(proto)  # type: ignore[no-any-return]


def _entrywise(function: Callable[..., Size | None]) -> Callable[[Site], _Entries]:
    def entry(*operands: Size | None) -> Size | None:
        return None if None in operands else function(*operands)

    return lambda site: np.frompyfunc(entry, len(site.inputs), 1)(*_all(site))


def _minimum(site: Site) -> _Entries:
    """`bincount` has `min(n, max(n, largest))` bins, which is `n` whatever the data are."""
    limit, clamped = site.inputs[0].known, site.inputs[1].origin
    if limit is not None and clamped and clamped.op.type == "Maximum" and not site.rank(1):
        floor = clamped.inputs[0].known
        if floor is not None and not limit.ndim and floor.item() == limit.item():
            return limit
    return _entrywise(sizes.minimum)(site)


def _filled(like: Callable[[Array], Array]) -> Callable[[Site], _Entries]:
    return lambda site: None if site.op.dtypes[0] == tf.variant else like(_known(site, 0))


def _of_ints(function: Callable[..., int]) -> Callable[..., int | None]:
    return lambda *given: function(*given) if all(isinstance(g, int) for g in given) else None


def _reduced(function: Callable[[list[Size]], Size]) -> Callable[[Site], _Entries]:
    def reduce(site: Site) -> _Entries:
        entries = site.entries(0) if site.rank(0) == 1 else [None]
        known = [entry for entry in entries if entry is not None]
        if len(known) < len(entries) or not site.ints(1):
            raise NoRuleError
        return np.full([1] * site.op.attr("keep_dims"), function(known), object)

    return reduce


def _largest(entries: list[Size]) -> Size:
    if not entries:
        raise NoRuleError
    return functools.reduce(sizes.maximum, entries)


def _cast(site: Site) -> Array:
    """`tf.vectorized_map` moves an op's axes on by adding `cast(axes >= 0)` to them."""
    test = site.inputs[0].origin
    if test is None or test.op.type != "GreaterEqual":
        return _held(site)
    test.ints(0), test.ints(1)
    return np.asarray(_held(test) >= _held(test, 1), int)


def _padded(site: Site) -> list[Size | None]:
    before, after = site.ints(1)  # only a vector has two margins
    _few([before + after])
    return [*site.entries(2) * before, *site.entries(0), *site.entries(2) * after]


def _strided_slice(site: Site) -> _Entries:
    site.ints(1), site.ints(2)
    return _known(site, 0)[tuple(index(site))]  # type: ignore[arg-type]


def _slice(site: Site) -> Array:
    spans = zip(site.ints(1), site.ints(2), strict=True)
    return _known(site, 0)[tuple(slice(at, None if n < 0 else at + n) for at, n in spans)]


def _split(site: Site) -> tuple[Array, ...]:
    if min(site.ints(1)) < 0:
        raise NoRuleError
    return tuple(np.split(_known(site, 0), np.cumsum(site.ints(1))[:-1], site.ints(2)[0]))


def _gather(site: Site) -> _Entries:
    if site.op.attr("batch_dims") or min(site.ints(1), default=0) < 0:
        raise NoRuleError
    return np.take(_known(site, 0), _known(site, 1).astype(int), site.ints(2)[0])


def _stitch(site: Site) -> list[Size | None]:
    count, found = len(site.inputs) // 2, dict[int, Size | None]()
    for at in range(count):
        found.update(zip(site.ints(at), site.entries(count + at), strict=True))
    if any(site.rank(at) != site.rank(count + at) for at in range(count)):
        raise NoRuleError
    return [found.get(i) for i in range(_few([max(found) + 1])[0])]


def _offsets(site: Site) -> tuple[_Entries, ...]:
    shapes = [site.entries(at) for at in range(1, len(site.inputs))]
    [axis] = site.axes(0, len(shapes[0]))
    before: Size | None = 0
    offsets = []
    for shape in shapes:
        offsets.append([before if i == axis else 0 for i in range(len(shape))])
        size = shape[axis]
        before = None if before is None or size is None else sizes.total([before, size])
    return tuple(offsets)


def _broadcast(site: Site) -> list[Size | None]:
    def size(a: Size | None, b: Size | None) -> Size | None:
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        return next((s for s in (a, b) if s is not None and sizes.lower_bound(s) > 1), None)

    return [size(a, b) for a, b in _aligned(site)]


def _unbroadcast(site: Site) -> tuple[_Entries, ...]:
    """The axes to sum for each operand, if no size is in doubt. Axes of length 1 are left out."""
    pairs = _aligned(site)
    if any(a is None or b is None or (a != b and 1 not in (a, b)) for a, b in pairs):
        raise NoRuleError
    if any(a == b == 1 for a, b in pairs):  # TensorFlow lists those, unless the shapes are equal
        equal = site.entries(0) == site.entries(1)
        return tuple([i for i, p in enumerate(pairs) if p[k] == 1 and not equal] for k in (0, 1))
    return tuple([i for i, pair in enumerate(pairs) if pair[k] == 1] for k in (0, 1))


def _aligned(site: Site) -> list[tuple[Size | None, Size | None]]:
    a, b = site.entries(0), site.entries(1)
    return list(zip([1] * (len(b) - len(a)) + a, [1] * (len(a) - len(b)) + b, strict=True))


def _list_difference(site: Site) -> tuple[_Entries, ...]:
    kept = [(each, i) for i, each in enumerate(site.ints(0)) if each not in site.ints(1)]
    return [each for each, _ in kept], [i for _, i in kept]


def _range(site: Site) -> list[int]:
    numbers = range(*(site.ints(at)[0] for at in range(3)))
    _few([len(numbers)])
    return list(numbers)


def _held(site: Site, at: int = 0) -> Array:
    if (known := site.inputs[at].known) is None:
        raise NoRuleError
    return known


def _pushed(site: Site) -> Array:
    """A loop's gradient gets shapes through lists, to which every pass adds the same."""
    if not site.inputs[0].empty and _held(site).tolist() != _held(site, 1).tolist():
        raise NoRuleError
    return _held(site, 1)


def _element_shape(site: Site) -> list[Size]:
    if site.inputs[0].empty or site.op.attr("shape_type") not in _DTYPES:
        raise NoRuleError
    return list(site.shape(0)[1:])


_OPS: dict[str, Callable[[Site], _Entries | tuple[_Entries, ...]]] = {
    "Const": _constant,
    "Shape": lambda site: list(site.shape(0)),
    "ShapeN": lambda site: tuple(list(site.shape(at)) for at in range(len(site.inputs))),
    "Size": lambda site: sizes.product(site.shape(0)),
    "Rank": lambda site: site.rank(0),
    "Cast": _cast,
    "Identity": _held,
    "StopGradient": _held,
    "Pack": lambda site: np.stack(_all(site), site.op.attr("axis")),
    "Unpack": lambda site: tuple(np.moveaxis(_known(site, 0), site.op.attr("axis"), 0)),
    "ConcatV2": lambda site: np.concatenate(_all(site)[:-1], site.ints(-1)[0]),
    "Reshape": lambda site: _known(site, 0).reshape(site.ints(1)),
    "ExpandDims": lambda site: np.expand_dims(_known(site, 0), site.ints(1)[0]),
    "Squeeze": lambda site: _known(site, 0).squeeze(tuple(site.op.attr("squeeze_dims")) or None),
    "Transpose": lambda site: _known(site, 0).transpose(site.ints(1)),
    "ReverseV2": lambda site: np.flip(_known(site, 0), tuple(site.ints(1))),
    "PadV2": _padded,
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "Split": lambda site: tuple(np.split(_known(site, 1), len(site.op.dtypes), site.ints(0)[0])),
    "SplitV": _split,
    "GatherV2": _gather,
    "DynamicStitch": _stitch,
    "Fill": lambda site: np.full(_few(site.ints(0)), _known(site, 1)[()], object),
    "OnesLike": _filled(np.ones_like),
    "ZerosLike": _filled(np.zeros_like),
    "Range": _range,
    "InvertPermutation": lambda site: np.argsort(site.ints(0)),
    "ListDiff": _list_difference,
    "ConcatOffset": _offsets,
    "BroadcastArgs": _broadcast,
    "BroadcastGradientArgs": _unbroadcast,
    **dict.fromkeys(("Add", "AddV2"), _entrywise(lambda *terms: sizes.total(terms))),
    "Sub": _entrywise(sizes.difference),
    "Mul": _entrywise(lambda *factors: sizes.product(factors)),
    "Neg": _entrywise(functools.partial(sizes.difference, 0)),
    "FloorDiv": _entrywise(sizes.floor_quotient),
    "FloorMod": _entrywise(_of_ints(operator.mod)),
    "Maximum": _entrywise(sizes.maximum),
    "Minimum": _minimum,
    "Prod": _reduced(sizes.product),
    "Sum": _reduced(sizes.total),
    "Max": lambda site: (_reduced(_largest) if site.ints(1) else _held)(site),
    "StringSplitV2": lambda site: (None, None, [site.shape(0)[0], None]),
    "TensorListPushBack": _pushed,
    "TensorListPopBack": lambda site: (_held(site), _held(site)),
    "TensorListElementShape": _element_shape,
    "OptionalFromValue": lambda site: _held(site) if len(site.inputs) == 1 else None,
    "OptionalGetValue": lambda site: (_held(site),) * len(site.op.dtypes),
}
