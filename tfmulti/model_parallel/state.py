"""Keep each weight, and the optimizer's slots for it, on the device of its stage."""

import functools
from collections.abc import Iterable, Sequence

import keras
import tensorflow as tf

from tfmulti.aliases import Optimizer
from tfmulti.compat import keras_models
from tfmulti.compat import stages as compat
from tfmulti.compat.state import variables
from tfmulti.devices import mirroring
from tfmulti.model_parallel.placement import short_name


def move(held: Iterable[keras.Variable], device: str) -> None:
    """Make each variable a plain one on `device`. One at a time, so that no GPU fills up."""
    for variable in held:
        if variables.is_pinned(variable):
            continue
        movable = not mirroring.stays_on_host(variable)
        if variables.strategy_of(variable) or (movable and home(variable) != short_name(device)):
            with tf.init_scope(), tf.device(device):
                variables.replace(variable, tf.Variable)


def home(variable: keras.Variable) -> str:
    return short_name(variables.copies(variable)[0].device)


def place_layers(
    model: keras.Model, calls: Sequence[compat.LayerCall], homes: Sequence[str]
) -> None:
    """Move the weights, seeds and metrics of each layer to the device of its first call."""
    placed: set[int] = set()
    for call, device in zip(calls, homes, strict=True):
        if isinstance(call.operation, keras.Layer):
            held = [*call.operation.variables, *call.operation.metrics_variables]
            move((v for v in held if id(v) not in placed), device)
            placed.update(map(id, held))
    # What a subclass holds beside its graph is used after it, by the loss or the step.
    move((v for v in model.variables if id(v) not in placed), homes[-1])


def place_compiled(model: keras.Model, homes: Sequence[str]) -> None:
    """Place the optimizers and metrics of `model`, wherever they were made."""
    used = set(map(short_name, homes))

    def is_stray(variable: keras.Variable) -> bool:
        return bool(variables.strategy_of(variable)) or home(variable) not in used

    # Keras lists the metrics given to `compile` only after the first batch.
    for metric in (*model.metrics, *keras_models.compiled_with(model)):
        if isinstance(metric, keras.Metric):
            move(filter(is_stray, metric.variables), homes[-1])
    for optimizer in mirroring.optimizers_of(model):
        variables.bind(optimizer, tf.distribute.get_strategy())
        for nested in variables.nested_optimizers(optimizer):
            vars(nested)["build"] = functools.partial(_build, nested)
            _move_slots(nested)
        move(filter(is_stray, optimizer.variables), homes[0])


def _build(optimizer: Optimizer, *args: object, **kwargs: object) -> None:
    # Keras makes a slot beside its weight, but only outside a trace.
    with tf.init_scope():
        type(optimizer).build(optimizer, *args, **kwargs)
    _move_slots(optimizer)


def _move_slots(optimizer: Optimizer) -> None:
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
