"""Read from the graph whether a tensor is the same on every replica."""

from typing import Any

import tensorflow as tf

from tfmulti.engine.replica import Replica

# Ops that bring in rows or draws, or may hide ones that do.
_UNSHARED = ("Placeholder", "Random", "PyFunc", "If", "While", "PartitionedCall")


def may_differ(replica: Replica, value: Any, checked: set[int]) -> bool:
    """Whether `value` depends on rows or random draws. `checked` holds ops known not to."""
    values = value.values if isinstance(value, tf.IndexedSlices) else value
    if id(values) in replica.agreed:
        return False
    if not tf.is_symbolic_tensor(values):
        return True
    pending, seen = [values], set()
    while pending:
        tensor = pending.pop()
        if id(tensor) in replica.agreed or tensor.dtype == tf.resource:
            continue
        op = tensor.op
        if id(op) in seen or id(op) in checked:
            continue
        seen.add(id(op))
        if any(word in op.type for word in _UNSHARED):
            return True
        pending.extend(op.inputs)
    checked |= seen
    return False
