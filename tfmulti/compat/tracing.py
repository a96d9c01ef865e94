"""Tapes, traces, and the state that Keras keeps for each thread."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfmulti.compat.hooks import find

_record = find("tensorflow.python.eager.record:record_operation")
_state = find("keras.src.backend.common.global_state")
_context = find("tensorflow.python.eager.context")
_autograph = find("tensorflow.python.autograph.impl.api")

# True while Keras only works out shapes, in a scratch graph.
is_symbolic: Callable[[], bool] = find("keras.src.backend.common.symbolic_scope:in_symbolic_scope")
global_seed: Callable[[], int | None] = find("tensorflow.python.eager.context:global_seed")

# Without these a replica's thread builds float32 layers, names and seeds of its own.
_SHARED = (
    "custom_objects_scope_dict",
    "dtype_policy",
    "flash_attention",
    "global_seed_generator",
    "object_name_uids",
    "traceback_filtering",
)


def thread_state() -> dict[str, Any]:
    """Keras's settings on this thread."""
    values = {name: _state.get_global_attribute(name) for name in _SHARED}
    return {name: value for name, value in values.items() if value is not None}


def set_thread_state(state: Mapping[str, Any]) -> None:
    """Take over what `thread_state` returned on another thread."""
    for name, value in state.items():
        _state.set_global_attribute(name, value)


def record(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], backward: Callable[..., Any]
) -> None:
    """Tell open tapes how `outputs` follow from `inputs`.

    `tf.custom_gradient` would search the graph behind the outputs, which is every replica's.
    """
    _record("AcrossReplicas", list(outputs), list(inputs), backward)


def clustering_options() -> Any:
    """Options for a `Call` under which XLA also takes the ops that the graph optimizer makes.

    Those lose the mark of the ops that they replace, and would break every stretch apart.
    """
    usual = _context.context().function_call_options
    config = tf.compat.v1.ConfigProto.FromString(usual.config_proto_serialized)
    config.graph_options.optimizer_options.global_jit_level = tf.compat.v1.OptimizerOptions.ON_1
    config.graph_options.optimizer_options.cpu_global_jit = True
    rewrites = config.graph_options.rewrite_options
    rewrites.remapping = rewrites.OFF  # it makes fused ops that XLA has no kernels for
    return _context.FunctionCallOptions(usual.executor_type, config)


class Call:
    """Calls a concrete function without matching its signature, which costs as much as a step."""

    def __init__(self, function: Any, options: Any = None, *, alone: bool = False) -> None:
        """`alone` says that no other process takes part in the function's collectives."""
        self.function = function
        self._options = options
        # Each call would draw a new key for every collective on every device, in Python, and
        # TensorFlow keeps a record of each key for ever. A key may be used again for the same
        # shape, but workers that trace differently agree only on keys that are drawn each time.
        late = tf.nest.flatten(function.graph.deferred_internal_captures)
        self._keeps = not late or (alone and all(map(_is_key_of_one_shape, late)))
        self._kept: list[tf.Tensor] | None = None

    def __call__(self, tensors: list[tf.Tensor]) -> Any:
        # Taken for the time of the call, so that keys never outlive a failure or serve two threads.
        captured, self._kept = self._kept, None
        captured = captured or self.function.captured_inputs
        context = _context.context()
        usual = context.function_call_options
        context.function_call_options = self._options or usual
        try:
            result = self.function._call_flat(tensors, captured)
        finally:
            context.function_call_options = usual
        self._kept = captured if self._keeps else None
        return result


def _is_key_of_one_shape(captured: tf.Tensor) -> bool:
    return all(
        op.type == "CollectiveReduceV2" and op.inputs[0].shape.is_fully_defined()
        for op in captured.consumers()
    )


def converted(function: Callable[..., Any]) -> Any:
    """`function` under AutoGraph, as `tf.function` would trace it."""
    status = _autograph.ag_ctx.ControlStatusCtx(_autograph.ag_ctx.Status.ENABLED)
    return _autograph.convert(recursive=True, user_requested=True, conversion_ctx=status)(function)


def body(function: Any) -> Any:
    """The Python function inside a `tf.function`, with AutoGraph if that had it."""
    plain = function.python_function
    return converted(plain) if function._autograph and not tf.executing_eagerly() else plain


def wants_xla(function: Any) -> bool:
    """Whether `function` is a `tf.function(jit_compile=True)`."""
    return bool(getattr(function, "_jit_compile", False))
