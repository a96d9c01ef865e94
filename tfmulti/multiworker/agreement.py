"""Keep the workers' weights and callbacks' decisions equal to the chief's."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence

import keras
from keras.callbacks import CallbackList

from tfmulti.aliases import Original, T, Variable
from tfmulti.compat import keras_models
from tfmulti.compat.patching.hooks import is_library
from tfmulti.compat.state import variables
from tfmulti.devices import mirroring, model_state
from tfmulti.devices.group import Group
from tfmulti.multiworker import fingerprints, lookups, peers


@dataclasses.dataclass
class _Worker:
    """What this worker has seen since it connected to the others."""

    loads: int = 0  # calls that may have changed weights on this worker alone
    restores_seen: weakref.WeakKeyDictionary[object, int] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )


_worker = _Worker()


@dataclasses.dataclass(frozen=True)
class _Compared:
    """The part of a model's state that says when its weights were last made the chief's."""

    loads: int


def begin(group: Group, model: keras.Model, call: str) -> None:
    """Give every worker the chief's weights, if loading or assigning has made them differ.

    That reads all weights, so calls with one batch do it only at first and after `forget`.
    """
    if group.workers == 1:
        return
    state = model_state.of(model)
    is_compared = state.find(_Compared) == _Compared(_worker.loads)
    if call.endswith("_on_batch") and all(peers.program().exchange(call, is_compared)):
        return
    equalize(f"{call} on a model", mirroring.state_of(model))
    if keras_models.is_eager(model):
        lookups.agree_on_layers(model)
    state.put(_Compared(_worker.loads))


def equalize(purpose: str, held: Sequence[Variable]) -> None:
    """Give every worker the chief's values of the variables that differ."""
    others = peers.program()
    held = [variable for variable in held if not variables.is_sharded(variable)]
    values = [variables.copies(variable)[0].read_value() for variable in held]
    own = list(map(fingerprints.of_tensor, values))
    everyone = others.exchange(f"{purpose} of {len(held)} variables", own)
    for i, variable in enumerate(held):
        if any(theirs[i] != everyone[0][i] for theirs in everyone):
            [value] = others.share_tensors(purpose, [values[i]])
            for copy in variables.copies(variable):
                copy.assign(value)


def after_lone_restore(step: object, held: Callable[[], Sequence[Variable]]) -> None:
    """Before a step: if only some workers have restored a checkpoint, take the chief's values."""
    count = peers.program().watch.lone_restores
    if count != _worker.restores_seen.get(step, 0):
        _worker.restores_seen[step] = count
        equalize("a step", held())


def forget(original: Original[T], *args: object, **kwargs: object) -> T:
    """Around a call that may change weights on this worker alone."""
    _worker.loads += 1
    return original(*args, **kwargs)


def acts_on_batches(callbacks: CallbackList) -> bool:
    """Whether any worker has a callback of the user's that acts on each batch."""
    names = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
    hooks = (getattr(callback, name) for callback in callbacks.callbacks for name in names)
    return any(peers.program().exchange("the start of training", not all(map(is_library, hooks))))


def decide(model: keras.Model, moment: str) -> None:
    """Stop if any worker wants to, and go on at the chief's learning rates."""
    rates = [
        rate
        for optimizer in mirroring.optimizers_of(model)
        for nested in variables.nested_optimizers(optimizer)
        for rate in variables.learning_rates(nested)
    ]
    own = [float(variables.copies(rate)[0].numpy()) for rate in rates]
    stops = bool(getattr(model, "stop_training", False))
    everyone = peers.program().exchange(moment, [stops, own])
    model.stop_training = any(stops for stops, _ in everyone)
    for rate, mine, chiefs in zip(rates, own, everyone[0][1], strict=True):
        if mine != chiefs:
            rate.assign(chiefs)
