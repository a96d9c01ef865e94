"""Keep each weight, and the optimizer's slots for it, on the device of its stage."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from tfmulti.compat import stages as compat
from tfmulti.compat import variables
from tfmulti.stages.placement import short_name


def move(held: Iterable[Any], device: str) -> None:
    """Make each variable a plain one on `device`. One at a time, so that no card fills up."""
    for variable in held:
        if variables.strategy_of(variable) or home(variable) != short_name(device):
            with tf.init_scope(), tf.device(device):
                variables.replace(variable, tf.Variable)


def home(variable: Any) -> str:
    return short_name(variables.copies(variable)[0].device)


def adopt_compiled(model: Any, first: str, last: str) -> None:
    """Place the optimizer and metrics of `model`, wherever they were made."""
    for metric in (*model.metrics, *compat.compiled_metrics(model)):
        move(filter(variables.strategy_of, metric.variables), last)
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        return
    variables.bind(optimizer, tf.distribute.get_strategy())
    for each in variables.nested_optimizers(optimizer):
        vars(each)["build"] = functools.partial(_build, type(each).build, each)
        _move_slots(each)
    move(filter(variables.strategy_of, optimizer.variables), first)


def _build(build: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    # Keras makes a slot beside its weight, but only outside a trace.
    with tf.init_scope():
        build(optimizer, *args, **kwargs)
    _move_slots(optimizer)


def _move_slots(optimizer: Any) -> None:
    """An optimizer keeps each kind of slot in a list beside its weights, or in a dict by path."""
    weights = variables.trained_by(optimizer)
    by_path = {getattr(weight, "path", None): weight for weight in weights}
    own = {id(variable) for variable in optimizer.variables}
    for slots in list(vars(optimizer).values()):
        if isinstance(slots, dict):
            pairs = [(slot, by_path[path]) for path, slot in slots.items() if path in by_path]
        elif isinstance(slots, list) and len(slots) == len(weights):
            pairs = list(zip(slots, weights, strict=True))
        else:
            continue
        if any(slot is optimizer.variables[0] for slot, _ in pairs[:1]):
            continue  # the list of all its variables, which is that long by chance
        for slot, weight in pairs:
            if isinstance(slot, keras.Variable) and id(slot) in own:
                move([slot], home(weight))
