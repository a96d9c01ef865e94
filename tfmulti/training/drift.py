"""Some GPU kernels are not deterministic, so the copies of a weight can drift apart by rounding.

`fit` makes them equal after each epoch. A loop of the user's own has no epochs that we can see.
"""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from tfmulti.aliases import Function
from tfmulti.compat.state import mirrored, sharded
from tfmulti.devices import mirroring
from tfmulti.devices.group import Group
from tfmulti.multiworker import agreement

_CALLS = 100  # of a step. Copying the weights once costs about as much as one call's all-reduce.
_CALLS_FOR_WORKERS = 1000  # which read all weights back to compare them


def after_epoch(group: Group, model: keras.Model) -> None:
    if group.own_memory:
        mirroring.equalize(mirroring.state_of(model))
        agreement.begin(group, model, "the end of an epoch")


def after_step(group: Group, traces: Sequence[Function], calls: int) -> None:
    """Make the copies equal if that is due, now that the step was called so often."""
    if calls % _CALLS_FOR_WORKERS == 0:
        undo(group, traces)
    elif calls % _CALLS == 0:
        mirroring.equalize([*_held(traces, mirrored.owner), *_held(traces, sharded.owner)])


def undo(group: Group, traces: Sequence[Function]) -> None:
    """Give all copies of the variables of these traces the value of the chief's first."""
    held = _held(traces, mirrored.owner)
    mirroring.equalize([*held, *_held(traces, sharded.owner)])
    if group.workers > 1:
        agreement.equalize("a step", held)


def _held(
    traces: Sequence[Function], owner_of: Callable[[tf.Tensor], tf.Variable | None]
) -> list[tf.Variable]:
    """In the order of the captures, as on all workers."""
    owners = (owner_of(tensor) for trace in traces for tensor in trace.captured_inputs)
    return list({id(owner): owner for owner in owners if owner is not None}.values())
