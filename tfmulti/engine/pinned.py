"""Surroundings for a trial: draws that do not depend on the split, and no trace left behind."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import tensorflow as tf

from tfmulti.compat import draws, variables
from tfmulti.devices import mirroring
from tfmulti.engine import replica as replicas

# "by_row": a row draws the same numbers on any device. "alike": all rows draw the same numbers,
# which suits code that reorders rows at random. "free": the real streams.
Mode = Literal["by_row", "alike", "free"]


class Write(NamedTuple):
    variable: Any
    before: tf.Tensor
    after: list[tf.Tensor]  # on each device


class Effects:
    """What one run did."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self.drew = False
        self.written: dict[int, Write] = {}  # by the variable's id

    def is_ours(self) -> bool:
        """False on other threads, such as one that runs the user's generator meanwhile."""
        return replicas.computing() is not None or threading.current_thread() is self._thread


@contextlib.contextmanager
def pinning(mode: Mode, effects: Effects) -> Iterator[None]:
    """Replace the random draws of whatever is run or traced, and compute in full float32."""

    def replace(kind: str, drawn: tf.Tensor, arguments: dict[str, Any]) -> Any:
        # Initial weights must be the ones that one device gets.
        if mirroring.is_creating() or not effects.is_ours():
            return drawn
        effects.drew = True
        if mode == "free":
            return drawn
        return tf.ensure_shape(_pinned(kind, drawn, arguments, mode), drawn.shape)

    reduced = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        with draws.replacing_draws(replace):
            yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(reduced)


@contextlib.contextmanager
def without_trace(mode: Mode) -> Iterator[Effects]:
    """Run with pinned draws, then put every variable back and report what it had become."""
    effects = Effects()
    before: dict[int, tuple[tf.Variable, tf.Tensor]] = {}

    def notice(variable: tf.Variable) -> None:
        for copy in variables.copies(variable):
            if id(copy) not in before and effects.is_ours():
                with tf.init_scope():
                    before[id(copy)] = (copy, tf.identity(copy.read_value()))

    try:
        with draws.before_writes(notice), pinning(mode, effects):
            yield effects
    finally:
        for copy, value in before.values():
            whole = variables.container(copy)
            after = [tf.identity(each.read_value()) for each in variables.copies(whole)]
            effects.written.setdefault(id(whole), Write(whole, value, after))
        for copy, value in before.values():
            copy.assign(value)


def _pinned(kind: str, drawn: tf.Tensor, arguments: dict[str, Any], mode: Mode) -> tf.Tensor:
    if kind == "shuffle":
        return tf.convert_to_tensor(arguments["value"])
    unit = _unit(tf.shape(drawn), mode) if drawn.shape.rank else tf.constant(0.6, tf.float64)
    if kind == "normal":
        return tf.cast(4 * unit - 2, drawn.dtype)
    if kind == "positive":
        return tf.cast(unit + 0.5, drawn.dtype)
    if kind == "choice":
        return tf.cast(unit * tf.cast(tf.shape(arguments["logits"])[-1], unit.dtype), drawn.dtype)
    if kind == "integer":
        low, high = (tf.cast(arguments[name], unit.dtype) for name in ("minval", "maxval"))
        return tf.cast(tf.floor(low + unit * (high - low)), drawn.dtype)
    return tf.cast(unit * 0.99, drawn.dtype)  # still below 1 in half precision


def _unit(shape: tf.Tensor, mode: Mode) -> tf.Tensor:
    """Numbers in [0, 1) that depend only on the row of the batch and the place in the row."""
    rows = tf.zeros(shape[0], tf.int32)
    if mode == "by_row":
        replica = replicas.current()
        if replica is None:  # a loss or metric that has all the rows
            rows = tf.range(shape[0])
        else:
            own = tf.cast(tf.equal(shape[0], replica.share.size), tf.int32)
            first = replica.share.offset * tf.cast(replica.share.real, tf.int32)
            rows = own * (first + tf.range(shape[0]))
    places = tf.range(tf.reduce_prod(shape[1:]))
    angle = tf.cast(rows[:, None], tf.float64) * 12.9898 + tf.cast(places + 1, tf.float64) * 78.233
    return tf.reshape(tf.math.floormod(tf.sin(angle) * 43758.5453, 1.0), shape)
