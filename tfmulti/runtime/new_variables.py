"""Put a new Keras variable on the devices of `init`, and where `keras.distribution` says."""

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf

from tfmulti.aliases import Original
from tfmulti.compat.state import variables
from tfmulti.devices import group as groups
from tfmulti.devices import keras_layouts, shards
from tfmulti.runtime import deferred, distribution
from tfmulti.training import out_of_memory, trace


def initialize(original: Original[None], variable: keras.Variable, value: object) -> None:
    deferred.start()
    with _in_default_group(variable, value), _laid_out(variable, value):
        original(variable, value)


@contextlib.contextmanager
def _in_default_group(variable: keras.Variable, value: object) -> Iterator[None]:
    """After `init`, no block is open that would give the variable its copies."""
    group = groups.current() if groups.is_default_current() else None
    is_metric = variable.synchronization == "on_read"  # which has one copy
    is_placed = group and (group.pinned or (group.replicas > 1 and not is_metric))
    if not group or not is_placed or trace.running() or tf.is_symbolic_tensor(value):
        yield
        return
    explained = out_of_memory.explained(group, "while a model was built")
    with explained, tf.init_scope(), tf.device(None), groups.entered(group):
        yield


@contextlib.contextmanager
def _laid_out(variable: keras.Variable, value: object) -> Iterator[None]:
    request = keras_layouts.note(variable)
    if request is None or isinstance(value, tf.Variable):
        yield
        return
    with contextlib.ExitStack() as stack:
        tracer, group = trace.running(), groups.current()
        if tracer:
            group = tracer.group
        elif group and (narrowed := distribution.for_mesh(group, request.mesh)) is not group:
            stack.enter_context(groups.entered(group := narrowed))
        devices = request.mesh.devices.size
        if devices > 1 and (group is None or group.replicas == devices):
            shape = variable.shape if callable(value) else tf.TensorShape(value.shape)  # type: ignore[attr-defined]
            stack.enter_context(shards.laid_out(request.layout(variable.path, tuple(shape))))
        yield
    keras_layouts.pass_on(variable, variables.storage(variable))
