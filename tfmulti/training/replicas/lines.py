"""Which lines of a program divide by the number of replicas, or by a number computed from it.

Only the source can tell. `1.0 / n` and `float(n)` give plain floats whatever the class of `n` is,
and in the graph they look like any other 0.5 or 2.0.
"""

import ast
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

from tfmulti.training.replicas import assignments
from tfmulti.training.replicas.assignments import Assignment, Key, Line, Place, callee

# Functions that give the number that they take, perhaps rounded or as a tensor.
_CONVERSIONS = re.compile(
    r"b?float\d*|int\d*|round|ceil|floor|sqrt|m(ax|in)(imum)?|cast|constant|convert_to_tensor"
    r"|(as)?array|identity|stop_gradient|Variable"
)
_PRODUCTS = {"multiply": ast.Mult(), "scalar_mul": ast.Mult()} | dict.fromkeys(
    ("divide", "divide_no_nan", "realdiv", "true_divide", "truediv"), ast.Div()
)
_REDUCTIONS = re.compile(r"(reduce_)?(sum|mean)|gradient|compute_loss")

# For each term of a value, whether it grows with some number (1), shrinks (-1) or does neither.
_Powers: TypeAlias = frozenset[int]
_Test: TypeAlias = Callable[[ast.expr, Place], bool]
_CONSTANT: _Powers = frozenset({0})


@dataclasses.dataclass(frozen=True)
class Divisions:
    """The lines that divide, by what they divide by."""

    by_replicas: frozenset[Line] = frozenset()  # as read outside a step
    by_one: frozenset[Line] = frozenset()  # the same number as read in a step, where it is 1
    by_examples: frozenset[Line] = frozenset()  # such as `x.shape[0]`
    inverted: frozenset[Line] = frozenset()  # of the first two, those that multiply by the inverse

    def __bool__(self) -> bool:
        return bool(self.by_replicas or self.by_one)


@functools.lru_cache(1)
def divisions(
    modules: tuple[tuple[str, str], ...], outside: frozenset[Line], inside: frozenset[Line]
) -> Divisions:
    """For these files and their text, whose lines read the number `outside` or `inside` a step."""
    parsed = [assignments.parse(*module) for module in modules]
    assigned = list(assignments.of_program(parsed))
    calls = [call for module in parsed for call in module.calls]
    products = [*(product for module in parsed for product in module.arithmetic), *calls]

    def dividing(
        flow: _Flow, nodes: Sequence[tuple[ast.expr, Place]] = products
    ) -> frozenset[Line]:
        return frozenset(line for n, at in nodes if flow.divides(n, at) for line in at.lines)

    def reading(lines: frozenset[Line]) -> _Test:
        def reads(node: ast.expr, place: Place) -> bool:
            names = (name for _, name in place.keys(node))
            return "num_replicas_in_sync" in names and bool(place.lines & lines)

        return reads

    if not dividing(anywhere := _Flow(assigned, reading(outside | inside))):
        return Divisions()
    # Once divided, a loss divides nothing else. What is made of the number alone is no loss,
    # though the program may give its name to a sum elsewhere.
    numbers = _made_of(assigned, reading(outside | inside))
    losses = _Flow(assigned, _is_reduction, numbers).powers.keys()
    # A batch size means on one device what it means here, unless a line takes it apart again.
    sizes = _batch_sizes(assigned, calls)
    factors = {key for keys in sizes.values() for key in keys}
    apart = {at for node, at in products if _operands(node, at) & factors}

    def is_kept(node: ast.expr, place: Place) -> bool:
        is_size = place in apart and any(
            k in sizes and k in anywhere.powers for k in place.keys(node)
        )
        return is_size or reading(outside)(node, place)

    kept = _Flow(assigned, is_kept, losses | sizes.keys())
    one = _Flow(assigned, reading(inside), losses)
    multiplications = [
        product for product in products if isinstance(_operator(product[0]), ast.Mult)
    ]
    return Divisions(
        dividing(kept),
        dividing(one),
        dividing(_Flow(assigned, _is_length, losses)),
        dividing(kept, multiplications) | dividing(one, multiplications),
    )


class _Flow:
    """Follows a number through the assignments, in any order and along all of them."""

    def __init__(
        self, assigned: Sequence[Assignment], is_source: _Test, ignored: Collection[Key] = ()
    ) -> None:
        self._is_source = is_source
        self.powers: dict[Key, _Powers] = {}
        is_growing = True
        while is_growing:
            is_growing = False
            for target, value, place in assigned:
                known = self.powers.get(target, frozenset())
                if target not in ignored and (new := self._of(value, place) - known - _CONSTANT):
                    self.powers[target], is_growing = known | new, True

    def divides(self, node: ast.expr, place: Place) -> bool:
        """Whether `node` is a product or quotient of which one side shrinks it."""
        return any(-1 in factor for factor in self._factors(node, place))

    def _factors(self, node: ast.expr, place: Place) -> Iterator[_Powers]:
        if isinstance(node, ast.Call) and callee(node) in _PRODUCTS and len(node.args) > 1:
            node = ast.BinOp(node.args[0], _PRODUCTS[callee(node)], node.args[1])
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div | ast.FloorDiv):
            left, right = self._of(node.left, place), self._of(node.right, place)
            yield left
            yield right if isinstance(node.op, ast.Mult) else _inverse(right)

    def _of(self, node: ast.expr, place: Place) -> _Powers:
        if self._is_source(node, place):
            return frozenset({1})
        if factors := list(self._factors(node, place)):
            return frozenset(max(-1, min(a + b, 1)) for a in factors[0] for b in factors[1])
        parts: Sequence[ast.expr] = ()
        match node:
            case ast.BinOp(base, ast.Pow(), ast.UnaryOp(ast.USub())):
                return _inverse(self._of(base, place))
            case ast.Call(_, [value]) if callee(node) in ("reciprocal", "rsqrt"):
                return _inverse(self._of(value, place))
            case ast.BinOp(value, ast.Pow()) | ast.UnaryOp(_, value) | ast.NamedExpr(_, value):
                parts = [value]
            case ast.BinOp(left, ast.Add() | ast.Sub(), right) | ast.IfExp(_, left, right):
                parts = [left, right]
            case ast.BoolOp(_, values) | ast.List(values) | ast.Tuple(values):
                parts = values
            case ast.Call(ast.Attribute(value, "astype" | "item" | "numpy")):
                parts = [value]
            case ast.Call(_, values) if _CONVERSIONS.fullmatch(callee(node)):
                parts = values
        found = [self._of(part, place) for part in parts]
        found += [self.powers[key] for key in place.keys(node) if key in self.powers]
        return frozenset().union(*found) or _CONSTANT


def _made_of(assigned: Sequence[Assignment], is_source: _Test) -> set[Key]:
    """The names that may get a value which is computed from the source and constants alone."""
    found: set[Key] = set()

    def is_made(node: ast.expr, place: Place) -> bool:
        parts: list[ast.expr] = []
        match node:
            case ast.BinOp(left, _, right):
                parts = [left, right]
            case ast.Call(_, [value, *_]) if _CONVERSIONS.fullmatch(callee(node)):
                parts = [value]
        if parts := [part for part in parts if not isinstance(part, ast.Constant)]:
            return all(is_made(part, place) for part in parts)
        return is_source(node, place) or not found.isdisjoint(place.keys(node))

    while new := {t for t, value, at in assigned if t not in found and is_made(value, at)}:
        found |= new
    return found


def _operator(node: ast.expr) -> ast.operator | None:
    return _PRODUCTS.get(callee(node)) if isinstance(node, ast.Call) else getattr(node, "op", None)


def _operands(node: ast.expr, place: Place) -> set[Key]:
    sides = (node.left, node.right) if isinstance(node, ast.BinOp) else ()
    return {key for side in sides for key in place.keys(side)}


def _inverse(powers: _Powers) -> _Powers:
    return frozenset(-power for power in powers)


def _is_reduction(node: ast.expr, _: Place) -> bool:
    return isinstance(node, ast.Call) and bool(_REDUCTIONS.fullmatch(callee(node)))


def _is_length(node: ast.expr, _: Place) -> bool:
    match node:
        case ast.Subscript(ast.Attribute(_, "shape"), ast.Constant(0)):
            return True
        case ast.Subscript(ast.Call() as call, ast.Constant(0)):
            return callee(call) == "shape"
    return isinstance(node, ast.Call) and callee(node) in ("len", "size")


def _batch_sizes(
    assigned: Sequence[Assignment], calls: Sequence[tuple[ast.Call, Place]]
) -> dict[Key, set[Key]]:
    """The names of products that the program uses as the size of its batches, and their factors."""
    sizes = [(c.args[0], at) for c, at in calls if c.args and callee(c).endswith("batch")]
    sizes += [(k.value, at) for c, at in calls for k in c.keywords if k.arg == "batch_size"]
    keys = {key for size, place in sizes for key in place.keys(size)}
    while new := {k for t, value, at in assigned if t in keys for k in at.keys(value)} - keys:
        keys |= new
    return {
        target: _operands(value, place)
        for target, value, place in assigned
        if target in keys and isinstance(value, ast.BinOp) and isinstance(value.op, ast.Mult)
    }
