"""Whatever the algebra of sizes claims must hold for the numbers that a run could have."""

import math
import operator

import hypothesis
from hypothesis import strategies

from tests.partition.kit import seeded
from tfmulti.partition.shapes import sizes

BATCH, TIME = sizes.fresh(least=2), sizes.fresh()
DERIVED = {"AddN": lambda *terms: sum(terms), "Maximum": max, "Minimum": min}
OPERATIONS = [
    (lambda a, b: sizes.total([a, b]), operator.add),
    (lambda a, b: sizes.product([a, b]), operator.mul),
    (sizes.difference, operator.sub),
    (sizes.maximum, max),
    (sizes.minimum, min),
]
FORMULAS = strategies.recursive(
    strategies.sampled_from([BATCH, TIME, -1, 0, 1, 2, 6]),
    lambda inner: strategies.tuples(strategies.sampled_from(OPERATIONS), inner, inner),
    max_leaves=6,
)
NUMBERS = strategies.fixed_dictionaries(
    {BATCH: strategies.integers(2, 7), TIME: strategies.integers(0, 7)}
)


def worked_out(formula, numbers):
    """As a size, and as a number."""
    if not isinstance(formula, tuple):
        return formula, numbers.get(formula, formula)
    (on_sizes, on_numbers), *operands = formula
    found, values = zip(*(worked_out(each, numbers) for each in operands), strict=True)
    return on_sizes(*found), on_numbers(*values)


def value_of(size, numbers):
    coefficient, symbols = sizes.factors(size)
    return coefficient * math.prod(
        DERIVED[s.op](*(value_of(each, numbers) for each in s.operands))
        if s.op
        else numbers[sizes.Product(1, (s,))]
        for s in symbols
    )


@seeded(1000)
@hypothesis.given(FORMULAS, FORMULAS, NUMBERS)
def test_every_claim_holds(first, second, numbers):
    (size, value), (other, other_value) = worked_out(first, numbers), worked_out(second, numbers)
    assert value_of(size, numbers) == value
    assert sizes.lower_bound(size) < 0 or sizes.lower_bound(size) <= value
    assert not sizes.is_at_least(size, other) or value >= other_value
    if (quotient := sizes.quotient(size, other)) is not None:
        assert value_of(quotient, numbers) * other_value == value


def test_a_flattened_batch_is_known_to_follow_the_batch():
    flat = sizes.total([sizes.product([BATCH, TIME, 3]), sizes.product([TIME, 5, BATCH])])
    assert sizes.quotient(flat, BATCH) == sizes.product([8, TIME])
    assert sizes.quotient(sizes.total([flat, 1]), BATCH) is None
