"""After `init`, a `tf.function` that applies an optimizer to the scope's variables is a step.

TensorFlow traces each function as it would without tfmulti, so the arguments, the retracing and
the Python that runs are the same. That trace is for one device with the whole batch, and so it can
be partitioned. Only the call of a trace that trains is replaced.
"""

import dataclasses
import functools
import threading

import tensorflow as tf

from tfmulti import lifetimes
from tfmulti.aliases import Function, Nest, Original
from tfmulti.compat.graph import calls, gradients, tracing
from tfmulti.compat.state import lazy_sync, mirrored, variables
from tfmulti.compat.strategy import is_in_replica
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.errors import Error
from tfmulti.log import logger
from tfmulti.partition import partitioner, traced
from tfmulti.partition.effects import Effect
from tfmulti.training import sharding, trace
from tfmulti.training.step import Step

_STATE = "_tfmulti_steps"

# Updates from several threads must reach all copies of a weight in the same order.
_one_at_a_time = threading.RLock()


@dataclasses.dataclass
class _Steps:
    """What is kept for one `tf.function`. It refers to the function, so it is stored on it."""

    group: Group
    # The step for each trace that trains, by the trace's id. None if it cannot be one.
    of_traces: dict[int, Step | None] = dataclasses.field(default_factory=dict)
    dividing: set[int] = dataclasses.field(default_factory=set)  # the traces that gain from it
    of_python: Step | None = None  # for all calls, where TensorFlow's traces will not do
    watched: int = 0  # the number of traces whose writes are followed call by call
    said: str = ""  # "one" or "all": on how many devices the user was told that it runs
    generation: int = dataclasses.field(default_factory=variables.generation)  # when last checked


def call_function(
    original: Original[Nest], function: calls.Polymorphic, /, *args: Nest, **kwargs: Nest
) -> Nest:
    """Around a call of a `tf.function`, which may trace it."""
    if not tf.executing_eagerly():
        return original(function, *args, **kwargs)
    group = _group_for_steps()
    call = calls.EagerCall(function, args, kwargs, calls.is_new(function)) if group else None
    with lifetimes.holding(calls.current, call):
        if group is None:
            return original(function, *args, **kwargs)
        steps = _steps_of(function, group)
        if steps.generation != variables.generation():
            _follow_moves(steps, function)
        if not steps.of_python and sharding.is_used(group) and tracing.wants_xla(function):
            _look_ahead(steps, function, args, kwargs)
        if steps.of_python and not calls.is_called_by_an_op():
            return _run(steps.of_python, args, kwargs)
        result = original(function, *args, **kwargs)
        _watch(steps, function)
        return result


def call_trace(
    original: Original[Nest],
    function: Function,
    tensor_inputs: list[tf.Tensor],
    captured_inputs: list[tf.Tensor],
) -> Nest:
    """Around a call of a concrete function, from eager code or from another trace."""
    notes = calls.notes_of(function)
    if notes is None or mirrored.is_tracing_step():
        return original(function, tensor_inputs, captured_inputs)
    if not tf.executing_eagerly():
        _pass_on(notes)
        return original(function, tensor_inputs, captured_inputs)
    call, group = calls.current.get(), groups.default()
    if group and group.strategy in notes.trains and not notes.runs_replicas:
        if call is None:
            _warn_of_one_device(function.graph.name, group.replicas)
        elif not calls.is_called_by_an_op():
            steps = _steps_of(call.function, group)
            if step := _step_for(steps, call.function, function, tensor_inputs):
                if step is steps.of_python:
                    return _run(step, call.args, call.kwargs)
                return _run(step, tuple(tensor_inputs), {})
    try:
        return original(function, tensor_inputs, captured_inputs)
    finally:
        lazy_sync.fall_behind(notes.written.values())


def _group_for_steps() -> Group | None:
    """The group of `init`, if a function that is called here and now may run as its step."""
    group = groups.default()
    if group is None or group.replicas == 1 or trace.running() or gradients.is_recording():
        return None
    return None if is_in_replica() else group


def _steps_of(function: calls.Polymorphic, group: Group) -> _Steps:
    steps: _Steps | None = getattr(function, _STATE, None)
    if steps is None or steps.group is not group:
        steps = _Steps(group)
        setattr(function, _STATE, steps)
    return steps


def _follow_moves(steps: _Steps, function: calls.Polymorphic) -> None:
    """TensorFlow's traces keep the old place of a variable that has moved, as for `fit`."""
    steps.generation = variables.generation()
    for step in filter(None, steps.of_traces.values()):
        held = (variable for traced_step in step.functions for variable in traced_step.variables)
        if steps.of_python is None and any(map(variables.is_retired, held)):
            steps.of_python = Step(function, group=step.group())


def _look_ahead(
    steps: _Steps, function: calls.Polymorphic, args: tuple[Nest, ...], kwargs: dict[str, Nest]
) -> None:
    """Before it calls an XLA function, TensorFlow would put every sharded weight on one GPU."""
    concrete = function.get_concrete_function(*args, **kwargs)
    notes = calls.notes_of(concrete)
    if notes and steps.group.strategy in notes.trains and not notes.runs_replicas:
        _step_for(steps, function, concrete, [])


def _watch(steps: _Steps, function: calls.Polymorphic) -> None:
    """`call_trace` sees each run of these traces, so a step need not always expect their writes."""
    count = function.experimental_get_tracing_count()
    if steps.watched != count:
        steps.watched = count
        for concrete in calls.traces(function):
            if (notes := calls.notes_of(concrete)) and not _returns_handles(concrete):
                lazy_sync.watch(notes)


def _pass_on(notes: calls.TraceNotes) -> None:
    """A function does what those do that it calls, though they were traced before it."""
    for outer in calls.being_traced():
        outer.trains |= notes.trains
        outer.runs_replicas |= notes.runs_replicas
    for variable in list(notes.written.values()):
        lazy_sync.admit(variable)


def _step_for(
    steps: _Steps, owner: calls.Polymorphic, function: Function, tensors: list[tf.Tensor]
) -> Step | None:
    """What runs this call of a trace that trains, or None to leave it to TensorFlow."""
    group, key, name = steps.group, id(function), function.graph.name
    if key not in steps.of_traces:
        if not any(concrete is function for concrete in calls.traces(owner)):
            return None  # TensorFlow's own, which makes the variables of a first call
        steps.of_traces[key] = _new_step(steps, owner, function)
    step = steps.of_traces[key]
    if step is None or key in steps.dividing:
        return step
    # Workers and shards need the step, whether or not it is faster.
    is_optional = step is not steps.of_python and group.workers == 1
    try:
        gains = not is_optional or step.divides(tuple(tensors))
    except Exception as error:  # nothing has run, and the program did not ask for a step
        if partitioner.STRICT or isinstance(error, Error):
            raise
        logger.warning("%s runs on one device, since tfmulti has a fault here (%r).", name, error)
        steps.of_traces[key] = None
        return None
    if not gains:
        if not steps.said:
            steps.said = "one"
            logger.warning(
                "%s has no batch to divide, so it runs on one device of %d. Pass the batch as an "
                "argument or take it from an iterator, as in `for batch in iter(dataset)`.",
                name,
                group.replicas,
            )
        return None
    steps.dividing.add(key)
    if steps.said != "all":
        steps.said = "all"
        kind = "GPUs" if group.has_gpus else "devices"
        logger.info("The tf.function %s now uses all %d %s.", name, group.replicas, kind)
    return step


def _new_step(steps: _Steps, owner: calls.Polymorphic, function: Function) -> Step | None:
    group, name, compiled = steps.group, function.graph.name, tracing.wants_xla(owner)
    if _returns_handles(function):
        _warn_of_one_device(name, group.replicas)
        return None
    if not compiled and _has_seeded_draws(function):
        group = dataclasses.replace(group, same_draws=True)
    settings = group.settings
    if (
        sharding.is_used(group)
        or not settings.sync_batch_norm
        or (compiled and settings.xla is False)
        or steps.generation != variables.generation()  # a variable moved in this trace
    ):  # these need the hooks that act while a step is traced
        steps.of_python = Step(owner, group=group)
        return steps.of_python

    def whole(*tensors: tf.Tensor) -> Nest:
        return tracing.FlatCaller(function)(list(tensors))

    whole.__name__ = name
    return Step(whole, compiled, autograph=False, group=group)


def _run(step: Step, args: tuple[Nest, ...], kwargs: dict[str, Nest]) -> Nest:
    with _one_at_a_time:
        return step.run(args, kwargs)


def _returns_handles(function: Function) -> bool:
    """Such as a dataset, whose functions may use a variable after the call."""
    return any(tensor.dtype in (tf.resource, tf.variant) for tensor in function.outputs)


def _has_seeded_draws(function: Function) -> bool:
    """Whether the program counts on the very numbers that one device would draw."""
    draws = (op for op in traced.read(function).walk() if op.effect is Effect.DRAW)
    return any(op.attr("seed") or op.attr("seed2") for op in draws)


@functools.cache
def _warn_of_one_device(name: str, devices: int) -> None:
    logger.warning(
        "%s trains on one device of %d. To use them all, call the tf.function itself, outside any "
        "GradientTape, and let it return only tensors.",
        name,
        devices,
    )
