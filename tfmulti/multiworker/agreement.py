"""Keep the workers' weights, verdicts and callbacks' decisions equal to the chief's."""

import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfmulti.compat import saving, variables
from tfmulti.compat.hooks import is_library
from tfmulti.devices import group as groups
from tfmulti.devices import mirroring
from tfmulti.devices.group import Group
from tfmulti.engine.comparison import Outcome
from tfmulti.engine.replica import Findings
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
    measures = {id(variable) for variable in model.metrics_variables}
    held = [v for v in model.variables if id(v) not in measures]
    held += [v for optimizer in mirroring.optimizers_of(model) for v in optimizer.variables]
    values = [variables.copies(variable)[0].read_value() for variable in held]
    own = [fingerprints.exact([tf.reshape(value, [1, -1])]) for value in values]
    everyone = line.exchange(f"{call} on a model of {len(held)} variables", own)
    for i, variable in enumerate(held):
        if any(each[i] != everyone[0][i] for each in everyone):
            [value] = line.share_tensors(call, [values[i]])
            for copy in variables.copies(variable):
                copy.assign(value)
    _compared.add(model)


def forget(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Around a call that may change weights on this worker alone."""
    _compared.clear()
    return original(*args, **kwargs)


def verdict(group: Group, difference: str | None, split: Outcome, findings: Findings) -> str | None:
    """The chief's result of a trial, unless the workers wrote different values to a variable."""
    if group.workers == 1:
        return difference
    state = [w for w in split.state.values() if w.after[0].dtype.is_numeric]
    written = [np.asarray(write.after[0], "float64").ravel() for write in state]
    sizes = [[values @ np.cos(np.arange(len(values))), np.abs(values).sum()] for values in written]
    own = [difference, list(findings.outputs.items()), sizes]
    everyone = peers.program().exchange("a trial's verdict", own)
    found: str | None = everyone[0][0]
    outputs, chiefs = everyone[0][1:]
    findings.outputs = dict(outputs)
    for _, _, theirs in everyone:
        for write, want, got in zip(state, chiefs, theirs, strict=False):
            if not np.allclose(want, got, 0, 1e-5 * want[1], equal_nan=True):
                name = write.variable.name
                return found or f"the workers write different values to the variable {name}"
    return found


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
