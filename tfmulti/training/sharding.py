"""Make a scope's large variables sharded, and hand their shards to the step."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from tfmulti.aliases import Original, T
from tfmulti.compat.state import sharded, variables
from tfmulti.compat.state.sharded import ShardedVariable
from tfmulti.compat.strategy import plain_init_scope
from tfmulti.devices import shards
from tfmulti.devices.grid import Grid
from tfmulti.devices.group import HOST, Group
from tfmulti.errors import Error
from tfmulti.multiworker import remote_shards

_with_shards: weakref.WeakSet[tf.distribute.Strategy] = weakref.WeakSet()


def connect(group: Group) -> None:
    """Let the group's strategy shard what the `shard` setting or a layout covers."""
    if group.replicas > 1:
        sharded.intercept(group.strategy, functools.partial(_create, group))


def is_used(group: Group) -> bool:
    """Whether the group's setting or a layout may have sharded a variable."""
    return group.settings.shard != "none" or group.strategy in _with_shards


def _create(group: Group, usual: Callable[..., tf.Variable], **options: object) -> tf.Variable:
    """The first value is made on the host, since one GPU may be too small for it."""
    is_metric = options.get("synchronization") == tf.VariableSynchronization.ON_READ
    value = options.get("initial_value")
    if is_metric or value is None or not (shards.is_asked(group) and tf.executing_eagerly()):
        return usual(**options)
    with plain_init_scope(), tf.device(HOST):
        given = value() if callable(value) else value
        kept = {name: options[name] for name in variables.OPTIONS if name in options}
        whole = tf.Variable(given, **kept)
        if (layout := shards.wanted(group, whole)) is None:
            made = None
        elif group.workers > 1:
            made = remote_shards.server().create(group, layout, whole.value())
        else:
            made = shards.Shards(group, layout, layout.cut(whole.value()), None)
    if made is None:
        return usual(**{**options, "initial_value": given})
    _with_shards.add(group.strategy)
    return ShardedVariable.take_over(whole, made, group.strategy)


def assign(original: Original[T], variable: keras.Variable, value: object) -> T:
    """Keras would put the whole of a loaded value on the first GPU."""
    on_host = variables.is_sharded(variable) and tf.executing_eagerly()
    with tf.device(HOST) if on_host else contextlib.nullcontext():
        return original(variable, value)


def grid_of(name: str, held: Sequence[ShardedVariable]) -> Grid | None:
    """The mesh on which a step's variables lie, or None if all devices share the batch."""
    grids: dict[Grid, ShardedVariable] = {v.shards.layout.grid: v for v in held}
    if len(grids) > 1:
        first, second, *_ = (variable.name.partition(":")[0] for variable in grids.values())
        raise Error(
            f"{name} uses weights that lie on different meshes, such as {first} and {second}. "
            "Build all of them under one keras.distribution."
        )
    return next((grid for grid in grids if not grid.is_flat), None)


@contextlib.contextmanager
def stepping(group: Group, held: Sequence[ShardedVariable]) -> Iterator[None]:
    """Around a step, which works on the shards of these variables."""
    with contextlib.ExitStack() as stack:
        if group.workers > 1:
            stack.enter_context(remote_shards.server().stepping(held))
        for variable in held:
            if variable.is_whole and group.workers == 1:
                variable.shards.write(variable.whole())
            variable.release()
        try:
            yield
        finally:
            for variable in held:
                variable.release()
