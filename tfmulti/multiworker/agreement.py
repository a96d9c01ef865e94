"""Keep the workers' weights and callbacks' decisions equal to the chief's."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfmulti.compat import saving
from tfmulti.compat.patching.hooks import is_library
from tfmulti.compat.state import variables
from tfmulti.devices import group as groups
from tfmulti.devices import mirroring
from tfmulti.devices.group import Group
from tfmulti.multiworker import fingerprints, peers

Original = Callable[..., Any]

_compared: weakref.WeakSet[keras.Model] = weakref.WeakSet()
_by_batch: weakref.WeakSet[keras.callbacks.CallbackList] = weakref.WeakSet()


def begin(group: Group, model: keras.Model, call: str) -> None:
    """Give every worker the chief's weights, if loading or assigning has made them differ.

    That reads all weights, so calls with one batch do it only at first and after `forget`.
    """
    if group.workers == 1:
        return
    line = peers.program()
    if call.endswith("_on_batch") and all(line.exchange(call, model in _compared)):
        return
    equalize(f"{call} on a model", mirroring.state_of(model))
    _compared.add(model)


def equalize(purpose: str, held: Sequence[Any]) -> None:
    """Give every worker the chief's values of the variables that differ."""
    line = peers.program()
    held = [variable for variable in held if not variables.is_sharded(variable)]
    values = [variables.copies(variable)[0].read_value() for variable in held]
    own = [fingerprints.exact([tf.reshape(value, [1, -1])]) for value in values]
    everyone = line.exchange(f"{purpose} of {len(held)} variables", own)
    for i, variable in enumerate(held):
        if any(each[i] != everyone[0][i] for each in everyone):
            [value] = line.share_tensors(purpose, [values[i]])
            for copy in variables.copies(variable):
                copy.assign(value)


def forget(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Around a call that may change weights on this worker alone."""
    _compared.clear()
    return original(*args, **kwargs)


def train_begin(original: Original, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    """Find out whether any worker has a callback of the user's that acts on each batch."""
    original(callbacks, *args, **kwargs)
    if group := _shared(callbacks):
        names = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
        acts = not all(is_library(getattr(c, name)) for c in callbacks.callbacks for name in names)
        if any(peers.program().exchange("the start of training", acts)):
            _by_batch.add(callbacks)
        begin(group, callbacks.model, "fit")  # a callback may have loaded weights


def epoch_edge(original: Original, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    """After an epoch's callbacks, and after the last ones, by when the chief's files are whole."""
    original(callbacks, *args, **kwargs)
    if _shared(callbacks):
        _decide(callbacks.model, original.__name__)


def batch_end(original: Original, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    """Only callbacks that could decide something make the workers meet after each batch."""
    original(callbacks, *args, **kwargs)
    if callbacks in _by_batch:
        _decide(callbacks.model, original.__name__)


def _shared(callbacks: Any) -> Group | None:
    model = saving.model_of(callbacks)
    group = groups.owner(model) if model else None
    return group if group and group.workers > 1 else None


def _decide(model: keras.Model, moment: str) -> None:
    """Stop if any worker wants to, and go on at the chief's learning rates."""
    rates = [
        rate
        for optimizer in mirroring.optimizers_of(model)
        for nested in variables.nested_optimizers(optimizer)
        for rate in nested.variables[:3]
        if rate.name == "learning_rate"
    ]
    own = [float(variables.copies(rate)[0].numpy()) for rate in rates]
    stops = bool(getattr(model, "stop_training", False))
    everyone = peers.program().exchange(moment, [stops, own])
    model.stop_training = any(stops for stops, _ in everyone)
    for rate, mine, chiefs in zip(rates, own, everyone[0][1], strict=True):
        if mine != chiefs:
            rate.assign(chiefs)
