"""Keras's optimizers run as on one device, in a step and in the user's own eager loop."""

import weakref
from collections.abc import Sequence

import keras
import tensorflow as tf

from tfmulti.aliases import Gradient, Optimizer, Original, T, Variable
from tfmulti.compat.graph import calls, tracing
from tfmulti.compat.state import lazy_sync, variables
from tfmulti.compat.strategy import is_in_replica, no_strategy, plain_init_scope
from tfmulti.devices import group as groups
from tfmulti.devices import keras_layouts, mirroring, shards
from tfmulti.devices.group import Group
from tfmulti.errors import Error
from tfmulti.log import logger
from tfmulti.partition.traced import SPARSE_GRADIENT
from tfmulti.training import sharding, trace

# The optimizers whose loops were warned of. An entry ends when its optimizer does.
_warned: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def build(group: Group, optimizer: Optimizer, weights: Sequence[Variable]) -> None:
    """Give the optimizer its slots, with a copy or a shard on every device."""
    with plain_init_scope(), tf.device(None), group.strategy.scope(), shards.optimizer_state():
        variables.build(optimizer, weights)


def apply(
    original: Original[T],
    optimizer: Optimizer,
    grads: Sequence[Gradient],
    trainable_variables: Sequence[Variable] | None = None,
) -> T:
    """Update each variable once. The variable or the partitioner keeps its copies equal."""
    if trainable_variables is not None:
        trainable_variables = list(trainable_variables)
    tracer = trace.running()
    weights = (
        variables.trained_by(optimizer) if trainable_variables is None else trainable_variables
    )
    group = next(filter(None, map(_group_of, weights)), None)
    is_touched = tracer or group or _is_in_block() or _is_ours(optimizer)
    if not is_touched or is_in_replica():
        return original(optimizer, grads, trainable_variables)
    if group:
        mirroring.move_optimizer(group, optimizer)
    if tracer is None and group:
        default = groups.default()
        if tf.executing_eagerly() or not default or group.strategy is not default.strategy:
            _warn_of_one_device(group, optimizer)
        else:
            for notes in calls.being_traced():
                notes.trains.add(group.strategy)
            if calls.current.get() and not sharding.is_used(group):
                return _as_in_a_step(original, group, optimizer, grads, trainable_variables)
    if tracer := trace.current():
        # Until it is built, this optimizer reports a loss scale that never changes.
        scales = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        tracer.again |= scales and not optimizer.built and bool(len(grads))
        grads = list(map(_tagged, grads))
    with no_strategy(), variables.bound(optimizer, tf.distribute.get_strategy()):
        return original(optimizer, grads, trainable_variables)


def _as_in_a_step(
    original: Original[T],
    group: Group,
    optimizer: Optimizer,
    grads: Sequence[Gradient],
    weights: Sequence[Variable] | None,
) -> T:
    """For a `tf.function` that will run as a step. These ops are right on one device too."""
    call, before = calls.current.get(), len(optimizer.variables)
    with trace.on_one_device(group) as tracer:
        result = apply(original, optimizer, grads, weights)
    if tracer.again or (call and call.is_first and len(optimizer.variables) > before):
        calls.trace_again()  # TensorFlow has not seen the new variables
    for variable in (*(weights or variables.trained_by(optimizer)), *optimizer.variables):
        if _group_of(variable):  # Adam's kernel writes through the first copy's handle
            lazy_sync.admit(variables.storage(variable))
    return result


def add_slot(
    original: Original[T],
    optimizer: Optimizer,
    reference_variable: Variable,
    *args: object,
    **kwargs: object,
) -> T:
    """A slot has copies wherever its weight has, whenever it is made."""
    group = _group_of(reference_variable)
    if is_in_replica() or not (group or trace.running() or _is_in_block() or _is_ours(optimizer)):
        return original(optimizer, reference_variable, *args, **kwargs)
    with plain_init_scope(), tf.device(None):
        strategy = group.strategy if group else tf.distribute.get_strategy()
        making = strategy.scope()
        if group and variables.is_sharded(reference_variable):
            # Keras would ask the strategy to put the slot beside copies that the weight lacks.
            strategy, making = tf.distribute.get_strategy(), trace.creating(group)
        with (
            making,
            variables.bound(optimizer, strategy),
            shards.optimizer_state(),
            keras_layouts.like(reference_variable),
        ):
            return original(optimizer, reference_variable, *args, **kwargs)


def unscaled(original: Original[T], *args: object, **kwargs: object) -> T:
    """Around the functions that divide a loss by the number of replicas."""
    if not _is_in_block():
        return original(*args, **kwargs)
    with no_strategy():
        return original(*args, **kwargs)


def _group_of(variable: Variable) -> Group | None:
    return groups.of_strategy(variables.strategy_of(variable))


def _is_ours(optimizer: Optimizer) -> bool:
    return groups.of_strategy(variables.noted_strategy(optimizer)) is not None


def _is_in_block() -> bool:
    ours = groups.of_strategy(tf.distribute.get_strategy())
    return ours is not None and tf.distribute.in_cross_replica_context()


def _tagged(gradient: Gradient) -> Gradient:
    """Name the tensors of a sparse gradient, so that the partitioner recognises them."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    parts = (tf.identity(part, SPARSE_GRADIENT) for part in (gradient.values, gradient.indices))
    return tf.IndexedSlices(*parts, gradient.dense_shape)


def _warn_of_one_device(group: Group, optimizer: Optimizer) -> None:
    if tracing.is_compiling() and not lazy_sync.is_allowed(group.strategy):
        raise Error(
            "XLA cannot update the copies of a weight on several devices from one function. In "
            "place of @tf.function(jit_compile=True), type @tfmulti.step(jit_compile=True)."
        )
    if optimizer not in _warned:
        _warned.update(variables.nested_optimizers(optimizer))
        logger.warning(
            "This training loop runs on one device of %d. To use them all, put @tfmulti.step on "
            "the function that takes a batch, in place of any @tf.function.",
            group.replicas,
        )
