"""Sizes that may be known only at run time, with enough algebra to prove two of them equal.

A rule may split an axis only if its size provably follows the batch. `B * T * 8` divided by `T` is
`B * 8` here, while the result of any other arithmetic is a new symbol that equals only itself.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

_serials = itertools.count(1)
_TYPICAL = 16  # stands for a size that nothing is known of, when work is estimated
_DERIVED: dict[str, Callable[..., int]] = {
    "AddN": lambda *terms: sum(terms),
    "FloorDiv": lambda size, divisor: size // max(divisor, 1),
    "Maximum": max,
    "Minimum": min,
}


@dataclasses.dataclass(frozen=True, order=True)
class Symbol:
    """A number that the run will know. With an `op`, it is that op's result for `operands`."""

    name: str
    op: str = dataclasses.field(default="", compare=False)
    operands: tuple["Size", ...] = dataclasses.field(default=(), compare=False)
    least: int = dataclasses.field(default=0, compare=False)  # negative if nothing is known
    typical: int = dataclasses.field(default=_TYPICAL, compare=False)
    serial: int = dataclasses.field(default=0, compare=False)  # of the newest symbol in it


@dataclasses.dataclass(frozen=True)
class Product:
    """A whole number times one or more symbols."""

    coefficient: int
    symbols: tuple[Symbol, ...]

    def __repr__(self) -> str:
        return "*".join([str(self.coefficient), *(symbol.name for symbol in self.symbols)])


Size: TypeAlias = int | Product
Shape: TypeAlias = tuple[Size, ...]


def now() -> int:
    """A serial number that all symbols made from here on exceed."""
    return next(_serials)


def fresh(*, least: int = 0, typical: int = _TYPICAL) -> Product:
    """A size that equals no other."""
    serial = now()
    return Product(1, (Symbol(f"s{serial}", least=least, typical=typical, serial=serial),))


def derived(op: str, *operands: Size, least: int = -1) -> Product:
    """The result of the TensorFlow op `op`, which is the same symbol for the same operands."""
    name, typical = f"{op}{operands}", _DERIVED[op](*map(estimate, operands))
    return Product(1, (Symbol(name, op, operands, least, typical, max(map(serial_of, operands))),))


def factors(size: Size) -> tuple[int, tuple[Symbol, ...]]:
    return (size.coefficient, size.symbols) if isinstance(size, Product) else (int(size), ())


def _of(coefficient: int, symbols: Iterable[Symbol]) -> Size:
    ordered = tuple(sorted(symbols))
    return Product(coefficient, ordered) if coefficient and ordered else coefficient


def product(sizes: Iterable[Size]) -> Size:
    parts = [factors(size) for size in sizes]
    return _of(math.prod(c for c, _ in parts), (s for _, symbols in parts for s in symbols))


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is certain to be a whole number."""
    (above, symbols), (below, cancelled) = factors(size), factors(divisor)
    if size == 0 and divisor != 0:
        return 0
    left = collections.Counter(symbols)
    left.subtract(cancelled)
    if not below or above % below or min(left.values(), default=0) < 0:
        return None
    return _of(above // below, left.elements())


def total(sizes: Iterable[Size]) -> Size:
    """The sum."""
    terms: collections.Counter[tuple[Symbol, ...]] = collections.Counter()
    for size in sizes:
        scale, symbols = factors(size)
        is_sum = len(symbols) == 1 and symbols[0].op == "AddN"
        for coefficient, term in map(factors, symbols[0].operands) if is_sum else [(1, symbols)]:
            terms[term] += scale * coefficient
    left = [_of(coefficient, term) for term, coefficient in sorted(terms.items()) if coefficient]
    if len(left) < 2:
        return left[0] if left else 0
    is_bounded = all(isinstance(term, int) or lower_bound(term) >= 0 for term in left)
    return derived("AddN", *left, least=sum(map(lower_bound, left)) if is_bounded else -1)


def difference(size: Size, other: Size) -> Size:
    return total([size, product([-1, other])])


def floor_quotient(size: Size, divisor: Size) -> Size | None:
    """`size // divisor`, unless the divisor may be 0 or less."""
    if lower_bound(divisor) < 1:
        return None
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    least = lower_bound(size) // divisor if isinstance(divisor, int) else min(lower_bound(size), 0)
    return quotient(size, divisor) or derived("FloorDiv", size, divisor, least=least)


def maximum(size: Size, other: Size) -> Size:
    if is_at_least(size, other) or is_at_least(other, size):
        return size if is_at_least(size, other) else other
    return derived("Maximum", size, other, least=max(lower_bound(size), lower_bound(other)))


def minimum(size: Size, other: Size) -> Size:
    if is_at_least(size, other) or is_at_least(other, size):
        return other if is_at_least(size, other) else size
    return derived("Minimum", size, other, least=min(lower_bound(size), lower_bound(other)))


def is_at_least(size: Size, other: Size) -> bool:
    """True only if it is certain."""
    if isinstance(other, int) and lower_bound(size) >= max(other, 0):
        return True
    return lower_bound(difference(size, other)) >= 0


def lower_bound(size: Size) -> int:
    """A number that `size` is not below, or any negative number if it may be negative."""
    coefficient, symbols = factors(size)
    if symbols and min(coefficient, *(symbol.least for symbol in symbols)) < 0:
        return -1
    return coefficient * math.prod(symbol.least for symbol in symbols)


def serial_of(size: Size) -> int:
    return max((symbol.serial for symbol in factors(size)[1]), default=0)


def value_of(size: Size, given: Mapping[Symbol, int]) -> int | None:
    """The number that `size` is, if it follows from the `given` ones."""
    number, symbols = factors(size)
    for symbol in symbols:
        operands = [value_of(operand, given) for operand in symbol.operands]
        if None in operands or not (symbol.op or symbol in given):
            return None
        number *= _DERIVED[symbol.op](*operands) if symbol.op else given[symbol]
    return number


def estimate(size: Size) -> int:
    """The value for the batch that the step was partitioned for, or a guess.

    It may choose between plans that are all right, and never decides a result.
    """
    coefficient, symbols = factors(size)
    return coefficient * math.prod(symbol.typical for symbol in symbols)


def elements(shape: Shape | None) -> int:
    """An estimate of the number of elements."""
    return math.prod(map(estimate, shape or ()))


# Only in the shape of a tensor list, whose elements may differ in it.
UNKNOWN = Product(1, (Symbol("?", least=-1),))
