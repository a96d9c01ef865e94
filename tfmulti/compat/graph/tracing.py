"""Traces, their calls and their seeds."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from tfmulti.aliases import Function, Nest, NestFunction
from tfmulti.compat.patching.hooks import find

_context = find("tensorflow.python.eager.context:context")
_autograph = find("tensorflow.python.autograph.impl.api")
_in_xla = find("tensorflow.python.ops.control_flow_util:GraphOrParentsInXlaContext")

# True while Keras only works out shapes, in a scratch graph.
is_symbolic: Callable[[], bool] = find("keras.src.backend.common.symbolic_scope:in_symbolic_scope")
global_seed: Callable[[], int | None] = find("tensorflow.python.eager.context:global_seed")


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Trace with this global seed. `tf.random.set_seed` would also restart the user's streams."""
    usual, _context()._seed = _context()._seed, seed
    try:
        yield
    finally:
        _context()._seed = usual


class FlatCaller:
    """Calls a concrete function without matching its signature, which costs as much as a step."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def __call__(self, tensors: list[tf.Tensor]) -> Nest:
        return self.function._call_flat(tensors, self.function.captured_inputs)


def has_late_captures(function: Function) -> bool:
    """Whether some of a concrete function's captures are worked out anew for each call."""
    return bool(function.graph.deferred_internal_captures)


def pack_results(function: Function, tensors: Sequence[tf.Tensor]) -> Nest:
    """What a concrete function returns, from the tensors that its definition returns."""
    return function.function_type.pack_output(tensors)


def converted(function: NestFunction) -> NestFunction:
    """`function` under AutoGraph, as `tf.function` would trace it."""
    status = _autograph.ag_ctx.ControlStatusCtx(_autograph.ag_ctx.Status.ENABLED)
    convert: Callable[[NestFunction], NestFunction] = _autograph.convert(
        recursive=True, user_requested=True, conversion_ctx=status
    )
    return convert(function)


def wants_xla(function: object) -> bool:
    """Whether `function` is a `tf.function(jit_compile=True)`."""
    return bool(getattr(function, "_jit_compile", False))


def is_compiling() -> bool:
    """Whether such a function is being traced."""
    return not tf.executing_eagerly() and bool(_in_xla(tf.compat.v1.get_default_graph()))
