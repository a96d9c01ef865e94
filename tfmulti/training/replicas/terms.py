"""Follow a step's ops, to see whether what it divides is a sum over the batch or a mean.

A sum over the whole batch is what the replicas' sums add up to, so it may be divided by anything.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfmulti.training.replicas.assignments import Line
from tfmulti.training.replicas.lines import Divisions

QUOTIENTS = ("Div", "DivNoNan", "RealDiv")
PRODUCTS = ("Mul", "MulNoNan", *QUOTIENTS)
_SUMS = ("Sum", "L2Loss")
_LINEAR = (
    *("Add", "AddN", "AddV2", "Cast", "Identity", "Maximum", "Neg", "Pack", "Reshape"),
    *("Select", "SelectV2", "Squeeze", "StopGradient", "Sub"),
)


class Term(NamedTuple):
    power: int = 0  # 1 if it grows with the number of examples, as a sum does
    divided_at: Line | None = None


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of a tensor."""

    is_learned: bool = False  # it depends on weights
    has_examples: bool = False
    terms: frozenset[Term] = frozenset()  # none for a constant


PLAIN = frozenset({Term()})
EXAMPLES = Facts(has_examples=True, terms=PLAIN)
WEIGHT = Facts(is_learned=True, terms=PLAIN)  # or its gradient


class Operation(NamedTuple):
    """An op, whether it was traced or ran eagerly."""

    type: str
    inputs: Sequence[Facts]
    is_number: bool  # its result has rank 0
    is_float: bool
    line: Callable[[], Line | None]
    axes: Callable[[], Sequence[int]]  # of a reduction


def either(options: Sequence[Facts]) -> Facts:
    """The facts of a tensor that is made of these."""
    return Facts(
        any(facts.is_learned for facts in options),
        any(facts.has_examples for facts in options),
        frozenset().union(*(facts.terms for facts in options)),
    )


def result(op: Operation, divisions: Divisions) -> Facts:
    """The facts of the op's outputs."""
    if op.type in ("ReadVariableOp", "ResourceGather") and op.is_float and not op.is_number:
        return either([WEIGHT, *op.inputs[1:]])
    if "Random" in op.type and not op.is_number:  # a generator's noise is its batch
        return EXAMPLES
    if op.type in ("Rank", "Shape", "ShapeN", "Size"):
        return Facts()
    facts = either(op.inputs)
    terms = facts.terms
    if op.type in PRODUCTS:
        terms = _product(op, facts, divisions)
    elif op.type in _SUMS:
        if facts.has_examples and (op.is_number or 0 in op.axes()):
            terms = frozenset(Term(power + 1, line) for power, line in terms)
    elif op.type not in _LINEAR:
        terms = frozenset(Term(0, line) for _, line in terms)
    is_reduced = op.is_number or (op.type in ("Sum", "Mean") and 0 in op.axes())
    return Facts(facts.is_learned, facts.has_examples and not is_reduced, terms)


def _product(op: Operation, facts: Facts, divisions: Divisions) -> frozenset[Term]:
    if not facts.terms:
        return facts.terms
    line = op.line() if facts.is_learned else None
    sign = -1 if op.type in QUOTIENTS else 1
    averages = 1 if line in divisions.by_examples else 0
    dividing = (divisions.by_replicas, divisions.by_one) if sign < 0 else (divisions.inverted,)
    marked = line if any(line in lines for lines in dividing) else None
    pairs = itertools.product(*(side.terms or PLAIN for side in op.inputs))
    return frozenset(
        Term(
            max(-1, min(a.power + sign * b.power - averages, 1)),
            marked or a.divided_at or b.divided_at,
        )
        for a, b in pairs
    )


def wrong_line(facts: Facts, divisions: Divisions) -> Line | None:
    """The line at fault, if this tensor is not what `MirroredStrategy`'s replicas add up to."""
    if facts.has_examples:
        return None
    wrong = (
        line
        for power, line in facts.terms
        if line and line in (divisions.by_one if power > 0 else divisions.by_replicas)
    )
    return max(wrong, default=None)
