"""What the program's own `tf.function`s do, noted while TensorFlow traces them, and their calls."""

import contextvars
import dataclasses
import inspect
import weakref
from collections.abc import Iterator
from typing import Any, TypeAlias

import tensorflow as tf

from tfmulti.aliases import Function, Nest
from tfmulti.compat.patching.hooks import find

# What `tf.function` returns. Its class has no public name.
Polymorphic: TypeAlias = Any

_bind = find(
    "tensorflow.python.eager.polymorphic_function.function_type_utils:bind_function_inputs"
)
_PYTHON_OPS = "tensorflow.python.ops.script_ops"
_NOTES = "_tfmulti_notes"


@dataclasses.dataclass(eq=False)
class TraceNotes:
    """What one trace does, with the functions that it calls."""

    # The strategies whose variables it hands to an optimizer.
    trains: set[tf.distribute.Strategy] = dataclasses.field(default_factory=set)
    runs_replicas: bool = False  # it calls `strategy.run`
    # By their ids, the mirrored variables of which it writes only the first copy.
    written: weakref.WeakValueDictionary[int, tf.Variable] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )


@dataclasses.dataclass(frozen=True)
class EagerCall:
    """A call of a `tf.function` from eager code, which would run as a step if it trained."""

    function: Polymorphic
    args: tuple[Nest, ...]
    kwargs: dict[str, Nest]
    is_first: bool


# The one that this thread is making.
current: contextvars.ContextVar[EagerCall | None] = contextvars.ContextVar("call", default=None)


def notes_of(function: Function) -> TraceNotes | None:
    """A concrete function's notes, if anything was noted."""
    notes: TraceNotes | None = getattr(function.graph, _NOTES, None)
    return notes


def being_traced() -> Iterator[TraceNotes]:
    """The notes of the function that is being traced, and then of those around it."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        if not hasattr(graph, _NOTES):
            setattr(graph, _NOTES, TraceNotes())
        yield getattr(graph, _NOTES)
        graph = graph.outer_graph


def traces(function: Polymorphic) -> list[Function]:
    """The concrete functions that a `tf.function` has made so far. None is made for this."""
    return list(function._function_cache.values())


def is_new(function: Polymorphic) -> bool:
    """Whether a `tf.function` has yet to begin its first trace."""
    return function._variable_creation_config is None


def trace_again() -> None:
    """Have TensorFlow use a second trace, as it does when it sees the first make a variable."""
    tf.Variable(0.0, trainable=False)


def options_of(function: Polymorphic) -> dict[str, Any]:
    """The arguments that `tf.function` was given, of those that `tfmulti.step` takes."""
    return {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "reduce_retracing": function._reduce_retracing,
    }


def converted_arguments(
    function: Polymorphic, args: tuple[Nest, ...], kwargs: dict[str, Nest]
) -> tuple[tuple[Nest, ...], dict[str, Nest]]:
    """A call's arguments, checked against the function's `input_signature` and converted to it."""
    bound = _bind(args, kwargs, function._function_type, function._default_values)
    return bound.args, bound.kwargs


def is_called_by_an_op() -> bool:
    """Whether this Python runs for `tf.py_function` and its kin, as a dataset's generator does."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != _PYTHON_OPS:
        frame = frame.f_back
    return frame is not None
