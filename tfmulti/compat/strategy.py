"""What tf.distribute does not offer in public."""

import contextlib
import itertools
import logging
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import tensorflow as tf

from tfmulti.aliases import Nest
from tfmulti.compat.graph import calls
from tfmulti.compat.patching.hooks import find
from tfmulti.compat.state import lazy_sync
from tfmulti.compat.state.mirrored import take_over

_default_graph = tf.compat.v1.get_default_graph
_lifting = find("tensorflow.python.eager.lift_to_graph")

# Two strategies with the same keys mix up their collectives. A user's own starts at 0.
_key_bases = itertools.count(1000, 1000)
_RESTARTED = 1 << 27  # above all other keys, including those of `multiworker.transport`


def mirrored(devices: Sequence[str], all_reduce: str) -> tf.distribute.Strategy:
    """A `MirroredStrategy` that can live beside others, reducing as `all_reduce` says."""

    class MirroredStrategy(tf.distribute.MirroredStrategy):
        _collective_key_base = next(_key_bases)

        def __init__(self, *args: object, **kwargs: object) -> None:
            if is_unbuilt(self):
                super().__init__(devices, copying)

    copying = tf.distribute.ReductionToOneDevice() if all_reduce == "one_device" else None
    with quiet():
        strategy = MirroredStrategy()
    if all_reduce == "ring":
        # The constructor takes no options, and picks NCCL for whole GPUs.
        strategy.extended._communication_options = tf.distribute.experimental.CommunicationOptions(
            implementation=tf.distribute.experimental.CommunicationImplementation.RING
        )
    take_over(strategy)
    return strategy


def is_unbuilt(strategy: tf.distribute.Strategy) -> bool:
    """Python calls `__init__` again, with a script's arguments, when ours stands in for its own."""
    return "_extended" not in vars(strategy)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back TensorFlow's lines about strategies and collectives: the start-up line has that."""

    def is_kept(record: logging.LogRecord) -> bool:
        about_ours = f"{os.sep}distribute{os.sep}" in record.pathname
        is_advice = any(words in str(record.msg) for words in ("eagerly", "not packing", "no GPUs"))
        return not about_ours or (record.levelno > logging.INFO and not is_advice)

    tf.get_logger().addFilter(is_kept)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_kept)


class _JointScope(contextlib.ExitStack):
    """A strategy's scope and ours. Entering it by hand works without keeping a reference."""

    # Each is kept alive from entry to exit. Collecting one would close the contexts in it.
    _open: ClassVar[list["_JointScope"]] = []

    def __init__(
        self,
        scope: contextlib.AbstractContextManager[tf.distribute.Strategy],
        ours: Callable[[], contextlib.AbstractContextManager[object]],
    ) -> None:
        super().__init__()
        self._scope, self._ours = scope, ours

    def __enter__(self) -> tf.distribute.Strategy:
        self._open.append(self)
        self.callback(self._open.remove, self)
        strategy = self.enter_context(self._scope)
        self.enter_context(self._ours())
        return strategy


def extend_scope(
    strategy: tf.distribute.Strategy, ours: Callable[[], contextlib.AbstractContextManager[object]]
) -> None:
    """Let `strategy.scope()` also enter the context manager `ours()`."""
    usual = strategy.scope
    strategy.scope = lambda: _JointScope(usual(), ours)


def extend_run(strategy: tf.distribute.Strategy) -> None:
    """Note the functions that call `strategy.run`, and let their first call make variables.

    TensorFlow would initialize those in a branch around the whole function, where collectives fail.
    """
    extended = strategy.extended
    run, create = extended.call_for_each_replica, extended._create_variable

    def noted(*args: object, **kwargs: object) -> Nest:
        for notes in calls.being_traced():
            notes.runs_replicas = True
        with lazy_sync.reading_all_copies(strategy):
            return run(*args, **kwargs)

    def at_once(next_creator: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        if not tf.inside_function():
            return create(next_creator, **options)
        value = options["initial_value"]
        options["initial_value"] = value = value() if callable(value) else value
        try:
            value = _computed(value) if tf.is_symbolic_tensor(value) else value
        except _lifting.UnliftableError:  # it depends on the batch, or on another variable
            return create(next_creator, **options)
        with tf.init_scope():
            return create(next_creator, **{**options, "initial_value": value})

    extended.call_for_each_replica, extended._create_variable = noted, at_once


def _computed(tensor: tf.Tensor) -> tf.Tensor:
    """The value of a tensor of a trace, which needs none of that trace's inputs."""

    def lifted() -> tf.Tensor:
        return _lifting.lift_to_graph([tensor], _default_graph())[tensor]

    with plain_init_scope():
        return tf.compat.v1.wrap_function(lifted, [])()


def default_with_scope(
    ours: Callable[[], contextlib.AbstractContextManager[object]],
) -> tf.distribute.Strategy:
    """A twin of the default strategy, whose `scope()` enters `ours()` and nothing else."""
    with no_strategy():
        default = tf.distribute.get_strategy()
    twin = object.__new__(type(default))
    vars(twin).update(vars(default))
    twin.scope = lambda: _JointScope(contextlib.nullcontext(twin), ours)
    return twin


def group_key(strategy: tf.distribute.Strategy, restarts: int = 0) -> int:
    """A key for collectives over the strategy's devices, which its own never take.

    Each number of `restarts` has a key of its own, and the 15 keys after that are free too.
    """
    base = int(strategy._collective_key_base)
    if not restarts:
        return base + 500
    return _RESTARTED + (restarts * 1024 + base // 1000 % 1024) * 16


def key_of_line(key: int, devices: Sequence[int]) -> int:
    """A key for collectives over some of the devices that have `key`, equal on all workers."""
    return (1 << 30) + zlib.crc32(repr((key, *devices)).encode()) % (1 << 30)


def is_in_replica() -> bool:
    """Whether this is the user's own `strategy.run`, which is plain tf.distribute."""
    return bool(tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context())


@contextlib.contextmanager
def no_strategy() -> Iterator[None]:
    """Put the default strategy in force, whatever is open on this thread and graph."""
    graph = _default_graph()
    modes, creators = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack = []
    graph._variable_creator_stack = [
        entry
        for entry in creators
        if not str(getattr(entry[1], "__module__", "")).startswith("tensorflow.python.distribute")
    ]
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = modes, creators


@contextlib.contextmanager
def plain_init_scope() -> Iterator[None]:
    """Leave any trace, strategy and variable creator, to make variables at once."""
    with tf.init_scope(), no_strategy():
        _default_graph()._variable_creator_stack = []
        yield


@contextlib.contextmanager
def creating_variables(create: Callable[..., tf.Variable]) -> Iterator[None]:
    """Send new variables to `create`, including those that Keras makes in an `init_scope`."""
    with tf.init_scope():
        outer = _default_graph()
    with outer._variable_creator_scope(create), tf.variable_creator_scope(create):
        yield
