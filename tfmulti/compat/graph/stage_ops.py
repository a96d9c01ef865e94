"""Steer the ops of a function while TensorFlow traces it, and give tapes a backward step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import tensorflow as tf

from tfmulti.aliases import Gradient, Optimizer, Original, Variable
from tfmulti.compat.patching import hooks, patches

# `tf.custom_gradient` would pass every weight through one op, and so through one device.
_record = hooks.find("tensorflow.python.eager.record")
# `Graph.device` is a block, but the backward pass is traced after the model's call has returned.
_DeviceSpec = hooks.find("tensorflow.python.framework.ops:_UserDeviceSpec")
_StackEntry = hooks.find("tensorflow.python.framework.traceable_stack:TraceableObject")
# Only tapes know whether they may be asked for a gradient of a gradient.
_gradients = hooks.find("tensorflow.python.ops.gradients_util")

unrecorded = _record.stop_recording

Rule = TypeVar("Rule")
_Pairs: TypeAlias = Sequence[tuple[Gradient, Variable]]


def device_rule(kind: type[Rule]) -> Rule:
    """The `kind()` that names the device of each op from here to the end of the current trace."""
    _install(cast(type, kind))
    rule = _rule_in_force(kind)
    if rule is None:
        rule = kind()
        _device_stack().insert(0, _StackEntry(_DeviceSpec(rule)))  # open blocks pop from the top
    return rule


def _device_stack() -> Any:
    return tf.compat.v1.get_default_graph()._device_function_stack._stack


def _rule_in_force(kind: type[Rule]) -> Rule | None:
    rules = (entry.obj.function for entry in _device_stack())
    return next((rule for rule in rules if isinstance(rule, kind)), None)


@functools.cache
def _install(kind: type[object]) -> None:
    def reduce(original: Original[_Pairs], optimizer: Optimizer, grads_and_vars: _Pairs) -> _Pairs:
        if _rule_in_force(kind) and not tf.distribute.has_strategy():
            return grads_and_vars
        return original(optimizer, grads_and_vars)

    # With no strategy this sums nothing, yet passes all gradients through one op on one device.
    patches.install({"TFOptimizer._all_reduce_sum_gradients": reduce})


def set_device(op: tf.Operation, device: str) -> None:
    op._set_device(device)  # an op's device is read-only in public


def run_after(op: tf.Operation, earlier: tf.Operation) -> None:
    op._add_control_input(earlier)  # so are its control inputs


def is_watched(tensor: tf.Tensor) -> bool:
    """Whether an open tape could be asked for a gradient with respect to `tensor`."""
    return bool(_record.should_record_backprop([tensor]))


def is_first_order(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether exactly one tape follows `tensors`, and it can be used only once."""
    found = _gradients.PossibleTapeGradientTypes(list(tensors))
    return bool(found == _gradients.POSSIBLE_GRADIENT_TYPES_FIRST_ORDER)


def record(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    backward: Callable[..., Sequence[Gradient]],
) -> None:
    """Tell the open tapes that `backward(*output_gradients)` gives the gradients of `inputs`."""
    _record.record_operation("tfmulti_stages", list(outputs), list(inputs), backward)
