"""Trace a step as for one device with the whole batch."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import keras
import tensorflow as tf

from tfmulti import lifetimes
from tfmulti.aliases import Function, Nest, Original, Tensor
from tfmulti.compat.graph import origins, tracing
from tfmulti.compat.state import mirrored, variables
from tfmulti.compat.strategy import creating_variables, no_strategy
from tfmulti.devices import mirroring
from tfmulti.devices.group import Group
from tfmulti.errors import Error
from tfmulti.input.batches import Form, Transform
from tfmulti.partition.traced import MAPS
from tfmulti.training import op_sources
from tfmulti.training.replicas import scaling


@dataclasses.dataclass
class Tracer:
    """The state of one run of a step's Python."""

    group: Group
    again: bool = False  # something that it relied on has changed since
    refusal: Error | None = None  # kept as raised, since Keras and AutoGraph rewrite messages
    zeros: dict[tuple[tuple[int, ...], tf.DType], tf.Tensor] = dataclasses.field(
        default_factory=dict
    )


_tracer: contextvars.ContextVar[Tracer | None] = contextvars.ContextVar("tracer", default=None)


def running() -> Tracer | None:
    """The state of the step whose Python this thread is running, traced or eagerly."""
    return _tracer.get()


def current() -> Tracer | None:
    """`running`, if the ops that are made now go into the graph that will be partitioned."""
    tracer = _tracer.get()
    return None if tracer is None or tf.executing_eagerly() or tracing.is_symbolic() else tracer


@contextlib.contextmanager
def on_one_device(group: Group) -> Iterator[Tracer]:
    """The surroundings of a step's Python. The variables that it makes are mirrored."""
    tracer = Tracer(group)
    checked = scaling.checking(refuse) if tf.executing_eagerly() else contextlib.nullcontext()
    try:
        with lifetimes.holding(_tracer, tracer), no_strategy(), creating(group), checked:
            yield tracer
    except Exception:
        if tracer.refusal:
            raise tracer.refusal from None
        raise


def trace(
    group: Group,
    step: Callable[[Nest], Nest],
    form: Form,
    transform: Transform | None,
    specs: Sequence[tf.TypeSpec],
) -> Function:
    """The concrete function of `transform` and then `step`, for a batch of this form."""
    tracers = []

    @tf.autograph.experimental.do_not_convert  # as in Keras's own functions
    def traced(*tensors: Tensor) -> Nest:
        with on_one_device(group) as tracer:
            tracers.append(tracer)
            return step(mapped(form.fill(tensors), transform))

    seen: dict[int, tf.Variable] = {}
    while True:
        with mirrored.first_copies():
            function = tf.function(traced, autograph=False).get_concrete_function(*specs)
        retired = {id(v): v for v in function.variables if variables.is_retired(v)}
        if not (tracers[-1].again or retired):
            break
        # A variable that was moved in this trace is gone from the next, unless code holds it.
        for key in retired.keys() & seen.keys():
            variables.reinstate(retired[key])
        seen = retired
    scaling.check(function)
    return function


def mapped(element: Nest, transform: Transform | None) -> Nest:
    """The batch that the step gets."""
    with tf.name_scope(MAPS):
        return transform(element) if transform else element


def handles(function: Function) -> list[tf.Tensor]:
    """The resources that a traced step uses, without those that only its maps use."""
    users = {id(outer): inner.consumers() for outer, inner in function.graph.captures}
    of_maps = {key for key, ops in users.items() if ops and all(MAPS in op.name for op in ops)}
    return [t for t in function.captured_inputs if t.dtype == tf.resource and id(t) not in of_maps]


def begin_call(original: Original[None], layer: keras.Layer) -> None:
    """Give the devices copies of a layer that the step uses, before it reads a weight."""
    if (tracer := running()) and not tracing.is_symbolic():
        mirroring.move_layer(tracer.group, layer)
        op_sources.record_layer(layer)
    original(layer)


def creating(group: Group) -> contextlib.AbstractContextManager[None]:
    """Put new variables on the group's devices, whatever strategy is in force."""

    def create(usual: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        value = options["initial_value"]
        if tf.is_symbolic_tensor(value) and (value := tf.get_static_value(value)) is None:
            return usual(**options)
        single = options.get("synchronization") == tf.VariableSynchronization.ON_READ
        kept = {name: options.get(name) for name in variables.OPTIONS}
        return mirroring.create(group, value, single=single, **kept)

    return creating_variables(create)


def refuse(error: Error) -> NoReturn:
    """Raise `error`, so that it leaves the running step as it is."""
    if tracer := running():
        tracer.refusal = error
    raise error


class _Replicas(int):
    """The number of replicas as a step sees it, which is 1. It may be compared and printed."""

    def _compute(self, *_: object, **__: object) -> NoReturn:
        refuse(scaling.refusal(scaling.calling_line()))

    __tf_tensor__ = __rtruediv__ = __rfloordiv__ = _compute
    dtype = property(_compute)  # what `keras.ops` ask for first

    def __pow__(self, *_: object) -> Any:
        return self


def replicas(count: int) -> int:
    """What `num_replicas_in_sync` gives, if it would be `count` outside a step."""
    tracer = running()
    if tracer is None and count == 1:
        return count
    reader = origins.reading_module()
    if reader is None:
        return count
    scaling.note_read(reader, in_step=tracer is not None)
    return count if tracer is None else _Replicas(1)
