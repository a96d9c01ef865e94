"""Put variables that were made elsewhere on a group's devices, in place and with their values."""

import functools
import weakref
from collections.abc import Iterable

import keras
import tensorflow as tf

from tfmulti.aliases import Optimizer, Variable
from tfmulti.compat import keras_models
from tfmulti.compat.state import variables
from tfmulti.compat.strategy import plain_init_scope
from tfmulti.devices import group as groups
from tfmulti.devices import keras_layouts, shards
from tfmulti.devices.group import Group

_unequal: weakref.WeakValueDictionary[int, Variable] = weakref.WeakValueDictionary()


def create(group: Group, *args: object, single: bool = False, **kwargs: object) -> tf.Variable:
    """A `tf.Variable` with a copy or a shard on each device, or a `single` one on the first."""
    mirrored = group.replicas > 1 and not single
    with (
        plain_init_scope(),
        tf.device(None),
        group.strategy.scope() if mirrored else tf.device(group.devices[0]),
    ):
        return tf.Variable(*args, **kwargs)


def equalize(held: Iterable[Variable]) -> None:
    """Give all copies of these variables the value of the first."""
    held = list(held)
    try:
        for variable in held:
            first, *others = variables.copies(variable)
            if variables.is_sharded(first):
                first.shards.equalize()
            if first.synchronization != tf.VariableSynchronization.ON_READ:
                for copy in others:
                    copy.assign(first, read_value=False)
    except tf.errors.OpError:
        _unequal.update({id(variable): variable for variable in held})
        raise


def finish_equalizing() -> None:
    """Do what `equalize` could not, as on a GPU too full for a value on its way."""
    if _unequal:
        equalize(_unequal.values())
        _unequal.clear()


def move_variables(group: Group, held: Iterable[Variable], *, single: bool = False) -> bool:
    """Move the Keras variables that are not where `create` puts them. True if any moved."""
    wanted = group.strategy if group.replicas > 1 and not single else None
    moved = False
    for variable in held:
        if not isinstance(variable, keras.Variable) or variables.storage(variable) is None:
            continue
        if variables.is_pinned(variable):
            continue
        stored = variables.storage(variable)
        with shards.laid_out(keras_layouts.of(variable, group.replicas)):
            if wanted is None:
                is_misplaced = _is_elsewhere(stored, group.devices[0])
            else:
                is_whole = not variables.is_sharded(stored)
                is_misplaced = is_whole and bool(shards.wanted(group, stored))
            if is_misplaced or variables.strategy_of(variable) is not wanted:
                variables.replace(variable, functools.partial(create, group, single=single))
                moved = True
    return moved


def move_layer(group: Group, layer: keras.Layer) -> bool:
    """Move a layer's weights and seeds, and make the models in it the group's."""
    for inner in keras_models.layers(layer):
        if isinstance(inner, keras.Model) and groups.owner(inner) != group:
            groups.assign(inner, group)
            keras_models.forget_strategy(inner)
    of_metrics = {id(variable) for variable in keras_models.metric_variables(layer)}
    return move_variables(group, (v for v in layer.variables if id(v) not in of_metrics))


def move_optimizer(group: Group, optimizer: Optimizer) -> bool:
    """Move an optimizer's state. Slots that it makes later follow the weights."""
    variables.bind(optimizer, group.strategy)
    with shards.optimizer_state():
        return move_variables(group, optimizer.variables)


def move_model(group: Group, model: keras.Model, *, metrics: bool = True) -> None:
    """Move everything that training `model` reads or writes."""
    moved = move_layer(group, model)
    # A metric has one copy, so that reading it never waits for another device or worker.
    moved |= metrics and move_variables(group, model.metrics_variables, single=True)
    for optimizer in optimizers_of(model):
        moved |= move_optimizer(group, optimizer)
    if moved and group.replicas == 1:  # our own traces notice by themselves
        groups.forget_functions(model)


def optimizers_of(model: keras.Model) -> list[Optimizer]:
    """The compiled optimizer, and others kept as attributes, as a GAN does."""
    return [value for value in vars(model).values() if isinstance(value, variables.BaseOptimizer)]


def state_of(model: keras.Model) -> list[keras.Variable]:
    """The variables that are mirrored or sharded: weights, seeds and the optimizers'."""
    of_metrics = {id(variable) for variable in keras_models.metric_variables(model)}
    held = [variable for variable in model.variables if id(variable) not in of_metrics]
    return held + [v for optimizer in optimizers_of(model) for v in optimizer.variables]


def stays_on_host(variable: keras.Variable | tf.Variable) -> bool:
    """Whether TensorFlow keeps this variable on the host, whatever device is asked for."""
    return tf.as_dtype(variable.dtype) in (tf.string, tf.int32)


def _is_elsewhere(variable: tf.Variable, device: str) -> bool:
    return not (stays_on_host(variable) or groups.is_on(variable, device))
