"""Whether a tape records, and which ops have a gradient that the program wrote itself."""

import inspect
from collections.abc import Callable

import tensorflow as tf

from tfmulti.compat.patching.hooks import find

_registry = find("tensorflow.python.framework.ops:_gradient_registry")
_OVERRIDE = "_gradient_op_type"

# Whether a `GradientTape` or a `ForwardAccumulator` is open on this thread, and not paused.
is_recording: Callable[[], bool] = find("tensorflow.python.eager.record:could_possibly_record")


def is_custom(op: tf.Operation) -> bool:
    """Whether `tf.custom_gradient` or `gradient_override_map` replaced the op's gradient.

    TensorFlow's own uses do not count. Those of `silu` and `recompute_grad` give the derivative.
    """
    attrs = op.node_def.attr
    if _OVERRIDE not in attrs or op.type.endswith("PartitionedCall"):
        return False
    function = _registry.lookup(attrs[_OVERRIDE].s.decode())
    for wrapped in ("tape_grad_fn", "grad_fn"):
        if not inspect.isfunction(function):
            return True
        function = inspect.getclosurevars(function).nonlocals.get(wrapped)
    return not str(getattr(function, "__module__", "")).startswith("tensorflow.python.ops.")
