"""`tfmulti.scaled_learning_rate`."""

import math
import numbers
from typing import Any

import keras

from tfmulti.errors import RequestError

_EXPONENTS = {"linear": 1.0, "sqrt": 0.5}


def scaled_learning_rate(
    rate: float,
    *,
    base_batch_size: int,
    batch_size: int,
    rule: str = "linear",
    warmup_steps: int = 0,
) -> keras.optimizers.schedules.LearningRateSchedule:
    """The learning rate for a new global batch size, as one of Keras's own schedules.

    Args:
        rate: The rate that works at `base_batch_size`.
        rule: "linear" multiplies it by the ratio of the sizes, and "sqrt" by the root of that.
        warmup_steps: The steps over which it moves in a line from `rate` to the scaled rate.
    """
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 < rate < math.inf:
        raise RequestError(f"rate must be a number above 0, such as 1e-3, not {rate!r}.")
    if not isinstance(rule, str) or rule not in _EXPONENTS:
        raise RequestError(f'rule must be "linear" or "sqrt", not {rule!r}.')
    ratio = whole("batch_size", batch_size) / whole("base_batch_size", base_batch_size)
    steps = whole("warmup_steps", warmup_steps, least=0)
    target = float(rate) * ratio ** _EXPONENTS[rule]
    start = float(rate) if steps else target
    return keras.optimizers.schedules.PolynomialDecay(start, max(steps, 1), target)


def whole(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, if it is a whole number from `least` up."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and value >= least and float(value).is_integer()):
        raise RequestError(f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)
