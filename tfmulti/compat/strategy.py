"""What tf.distribute does not offer in public."""

import contextlib
import itertools
import logging
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import tensorflow as tf

from tfmulti.compat.state.mirrored import take_over

_default_graph = tf.compat.v1.get_default_graph

# Two strategies with the same keys mix up their collectives. A user's own starts at 0.
_key_bases = itertools.count(1000, 1000)
_RESTARTED = 1 << 27  # above all other keys, including those of `multiworker.transport`


def mirrored(devices: Sequence[str], all_reduce: str) -> tf.distribute.Strategy:
    """A `MirroredStrategy` that can live beside others, reducing as `all_reduce` says."""

    class MirroredStrategy(tf.distribute.MirroredStrategy):
        _collective_key_base = next(_key_bases)

    copying = tf.distribute.ReductionToOneDevice() if all_reduce == "one_device" else None
    with quiet():
        strategy = MirroredStrategy(devices, copying)
    if all_reduce == "ring":
        # The constructor takes no options, and picks NCCL for whole GPUs.
        strategy.extended._communication_options = tf.distribute.experimental.CommunicationOptions(
            implementation=tf.distribute.experimental.CommunicationImplementation.RING
        )
    take_over(strategy)
    return strategy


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
