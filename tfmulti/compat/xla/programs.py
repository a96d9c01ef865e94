"""Call an XLA function that has collectives, and write those that TensorFlow has no op for."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tfmulti.aliases import Function
from tfmulti.compat.patching.hooks import find
from tfmulti.compat.xla import native

_context = find("tensorflow.python.eager.context:context")
_execute = find("tensorflow.python.eager.execute")
_handle_data = find("tensorflow.python.ops.resource_variable_ops:get_eager_safe_handle_data")
_CancellationManager = find("tensorflow.python.eager.cancellation:CancellationManager")

STABLEHLO = "XlaCallModule"  # the op that runs a module

_TYPES = {tf.float16: "f16", tf.float32: "f32", tf.float64: "f64"}
_MODULE = """
module @collective {{
  func.func public @main(%sent: {sent}) -> {received} {{
    %received = "stablehlo.{operation}"(%sent) {region} {{
      {axis} = 0 : i64, replica_groups = dense<[{ranks}]> : tensor<1x{count}xi64>
    }} : ({sent}) -> {received}
    return %received : {received}
  }}
}}
"""
_SUM = """({{
  ^bb0(%a: {scalar}, %b: {scalar}):
    %sum = stablehlo.add %a, %b : {scalar}
    stablehlo.return %sum : {scalar}
}})"""


def load_as(function: Function, name: str) -> None:
    """Load a concrete function that calls no other, under another name."""
    definition = type(function.function_def).FromString(function.function_def.SerializeToString())
    definition.signature.name = name
    _context().add_function_def(definition)


def call(name: str, arguments: Sequence[tf.Tensor], results: int) -> list[tf.Tensor]:
    """Run a loaded function on this thread's device."""
    return list(_execute.execute(name.encode(), results, arguments, None, _context()) or ())


def compile_only(name: str, arguments: Sequence[tf.Tensor], results: int) -> None:
    """Compile a function for `call`. It must have a `CollectiveReduceV2`, or it would run too.

    TensorFlow compiles, and notices that the call is cancelled when it looks for the other GPUs.
    """
    # A call that fails frees the buffers that it would have updated, unless they have other users.
    held = [buffer_of(argument) for argument in arguments if argument.dtype == tf.resource]
    manager = _CancellationManager()
    manager.start_cancel()
    with native.without_warnings(), contextlib.suppress(tf.errors.CancelledError):
        _execute.execute_with_cancellation(
            name.encode(), results, arguments, None, _context(), manager
        )
    held.clear()


def buffer_of(handle: tf.Tensor) -> tf.Tensor:
    """A variable's own buffer, and not a copy."""
    dtypes = [held.dtype for held in _handle_data(handle).shape_and_type]
    if not dtypes or dtypes[0] == tf.int32:  # which a read would copy to the host
        raise tf.errors.UnimplementedError(None, None, "a variable is int32, or of no known dtype")
    tf.raw_ops.DisableCopyOnRead(resource=handle)
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.as_dtype(dtypes[0]))


def run_module(tensor: tf.Tensor, attrs: Mapping[str, object]) -> list[tf.Tensor]:
    """Add a `STABLEHLO` op to the function that is being traced."""
    op = find("tensorflow.compiler.tf2xla.ops.gen_xla_ops:xla_call_module")
    return list(op([tensor], **attrs))


def all_gather(dtype: tf.DType, length: int, count: int) -> dict[str, object]:
    """The attributes of a `STABLEHLO` op that joins the vectors of `count` GPUs, by rank."""
    return _attributes("all_gather", "all_gather_dim", dtype, length, length * count, count)


def reduce_scatter(dtype: tf.DType, length: int, count: int) -> dict[str, object]:
    """Those of one that gives each rank its part of the sum of the vectors."""
    return _attributes("reduce_scatter", "scatter_dimension", dtype, length, length // count, count)


@functools.cache
def _attributes(
    operation: str, axis: str, dtype: tf.DType, sent: int, received: int, count: int
) -> dict[str, object]:
    name = _TYPES[dtype]
    text = _MODULE.format(
        operation=operation,
        axis=axis,
        region=_SUM.format(scalar=f"tensor<{name}>") if operation == "reduce_scatter" else "",
        sent=f"tensor<{sent}x{name}>",
        received=f"tensor<{received}x{name}>",
        ranks=list(range(count)),
        count=count,
    )
    stablehlo = find("tensorflow.compiler.mlir.stablehlo.stablehlo")
    module = stablehlo.serialize_portable_artifact_str(text, stablehlo.get_current_version())
    return {
        "module": module,
        "version": 9,
        "platforms": ["CUDA"],
        "Tout": [dtype],
        "Sout": [[received]],
        "disabled_checks": ["platform"],
    }
