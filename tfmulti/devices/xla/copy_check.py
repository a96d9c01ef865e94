"""Compare the copies of the variables after their first step with collectives inside XLA.

Every GPU updates its own copy from what it has received, so a wrong collective makes them differ.
No copy can be trusted then, and the step is undone.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfmulti.aliases import Array
from tfmulti.compat.state import mirrored
from tfmulti.compat.xla import programs
from tfmulti.devices.xla.team import OutsideError, Team
from tfmulti.hardware import limits
from tfmulti.log import logger

Handles: TypeAlias = Sequence[tf.Tensor]  # of one variable's copies or shards, one for each device

# Of a variable's largest change. A GPU adds up a sparse gradient in no fixed order.
_ROUNDING = 1e-3
_WORKING_COPIES = 6  # of the largest variable, which the host holds while it compares

_compared: weakref.WeakValueDictionary[int, tf.Tensor] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def comparing(team: Team, written: Sequence[Handles]) -> Iterator[None]:
    """Around a step. On `OutsideError`, the variables are as they were before it."""
    if team.doubt:
        raise OutsideError(team.doubt)
    is_due = team.compares_copies and any(
        _is_mirrored(handles) and id(handles[0]) not in _compared for handles in written
    )
    if not is_due:
        yield
        return
    _require_room(written)
    before = [_Before(handles) for handles in written]
    yield
    if wrong := next((earlier for earlier in before if earlier.has_come_apart()), None):
        team.doubt = f"the GPUs' copies of {wrong.name} differed after a step"
        for earlier in before:
            earlier.restore()
        logger.warning(
            "With collectives inside XLA, %s. That step is undone and runs again, and all steps "
            "now keep their collectives outside XLA. `tfmulti test` checks your GPUs.",
            team.doubt,
        )
        raise OutsideError(team.doubt)
    _compared.update({id(handles[0]): handles[0] for handles in written})


class _Before:
    """A variable's value before the step, on the host."""

    def __init__(self, handles: Handles) -> None:
        self._handles, self._owner = handles, mirrored.owner(handles[0])
        self._values = [_value(handle) for handle in _distinct(handles)]
        # Earlier steps may have left the copies apart by rounding.
        self._spread = _spread(self._values[0], handles) if self._owner is not None else 0.0

    @property
    def name(self) -> str:
        return str(getattr(self._owner, "name", "")).removesuffix(":0")

    def has_come_apart(self) -> bool:
        if self._owner is None:
            return False
        after, dtype = _value(self._handles[0]), self._owner.dtype
        allowed = 0.0
        if dtype.is_floating or dtype.is_complex:
            finite = np.isfinite(after) & np.isfinite(self._values[0])
            change = _distance(after[finite], self._values[0][finite])
            largest = float(np.abs(after[finite]).max(initial=0))
            last_digit = largest * float(tf.experimental.numpy.finfo(after.dtype).eps)
            allowed = 2 * self._spread + _ROUNDING * change + last_digit
        return _spread(after, self._handles) > allowed

    def restore(self) -> None:
        for number, handle in enumerate(self._handles):
            value = self._values[number % len(self._values)]
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _is_mirrored(handles: Handles) -> bool:
    return mirrored.owner(handles[0]) is not None


def _distinct(handles: Handles) -> Handles:
    return handles[:1] if _is_mirrored(handles) else handles


def _value(handle: tf.Tensor) -> Array:
    return np.asarray(programs.buffer_of(handle).numpy())


def _spread(first: Array, handles: Handles) -> float:
    """How far the other copies are from the first."""
    return max((_distance(first, _value(handle)) for handle in handles[1:]), default=0.0)


def _distance(one: Array, other: Array) -> float:
    """The largest difference. It is infinite for whole numbers, and where only one is NaN."""
    differs = (one != other) & ~(np.isnan(one) & np.isnan(other))
    one, other = one[differs], other[differs]
    if one.dtype.kind in "biu":
        return np.inf if one.size else 0.0
    gaps = np.nan_to_num(np.abs(one - other).astype("float64"), nan=np.inf, posinf=np.inf)
    return float(gaps.max(initial=0))


def _require_room(written: Sequence[Handles]) -> None:
    buffers = (programs.buffer_of(handle) for handles in written for handle in _distinct(handles))
    sizes = [buffer.shape.num_elements() * buffer.dtype.size for buffer in buffers]
    if sum(sizes) + _WORKING_COPIES * max(sizes) > limits.spare_memory():
        raise OutsideError(
            "the host has no room for the variables, which a check of the first step needs. "
            "xla_collectives=True skips that check"
        )
