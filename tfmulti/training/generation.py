"""Run the `generate` of keras-hub's models as a step."""

import dataclasses
import functools

import keras
import tensorflow as tf

from tfmulti.aliases import NestFunction
from tfmulti.compat.state import variables
from tfmulti.devices import group as groups
from tfmulti.devices import mirroring, model_state
from tfmulti.devices.group import Group
from tfmulti.training.step import Step

_MAKE = "make_generate_function"


@dataclasses.dataclass(frozen=True)
class _GenerateStep:
    """The part of a model's state that holds the step for one of its generate functions."""

    function: NestFunction
    group: Group
    step: Step


def attach(model: keras.Model) -> None:
    """Let a model that can generate do so on its group's devices."""
    if hasattr(type(model), _MAKE):
        vars(model)[_MAKE] = functools.partial(_make, model)


def _make(model: keras.Model) -> NestFunction:
    function: NestFunction = getattr(type(model), _MAKE)(model)
    group = groups.owner(model)
    is_traced = isinstance(function, tf.types.experimental.PolymorphicFunction)
    if group is None or group.replicas == 1 or not is_traced:
        return function
    mirroring.move_layer(group, model)
    mirroring.move_variables(group, getattr(getattr(model, "sampler", None), "variables", ()))
    if group.workers > 1 and not any(map(variables.is_sharded, model.weights)):
        group = _of_this_worker(group)
    state = model_state.of(model)
    known = state.find(_GenerateStep)
    if known is None or known.function is not function or known.group != group:
        state.put(known := _GenerateStep(function, group, Step(function, group=group)))
    return known.step


def _of_this_worker(group: Group) -> Group:
    """It has the whole model, so it may generate by itself, as in a callback of the chief's."""
    settings = dataclasses.replace(group.settings, xla_collectives=False)
    return dataclasses.replace(
        group, workers=1, worker=0, all_reduce="one_device", settings=settings
    )
