"""`tfmulti.scaled_learning_rate`."""

import math
import numbers

import keras

from tfmulti.config.values import whole_number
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
        base_batch_size: The global batch size that `rate` was tuned for.
        batch_size: The new global batch size.
        rule: "linear" multiplies it by the ratio of the sizes, and "sqrt" by the root of that.
        warmup_steps: The steps over which it moves linearly from `rate` to the scaled rate.

    Example:
        >>> import keras, tfmulti
        >>> schedule = tfmulti.scaled_learning_rate(0.25, base_batch_size=32, batch_size=128)
        >>> float(schedule(0))
        1.0
        >>> optimizer = keras.optimizers.SGD(schedule)
    """
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 < rate < math.inf:
        raise RequestError(f"rate must be a number above 0, such as 1e-3, not {rate!r}.")
    if not isinstance(rule, str) or rule not in _EXPONENTS:
        raise RequestError(f'rule must be "linear" or "sqrt", not {rule!r}.')
    ratio = whole_number("batch_size", batch_size) / whole_number(
        "base_batch_size", base_batch_size
    )
    steps = whole_number("warmup_steps", warmup_steps, least=0)
    target = float(rate) * ratio ** _EXPONENTS[rule]
    start = float(rate) if steps else target
    return keras.optimizers.schedules.PolynomialDecay(start, max(steps, 1), target)
