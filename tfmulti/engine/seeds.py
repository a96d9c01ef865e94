"""Each replica's own random stream, derived from the user's seed. The first keeps the user's."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfmulti.engine import replica as replicas

# Odd and far from small numbers, so that replica 1 of seed 7 is not replica 0 of seed 8.
_STRIDE = 0x9E3779B1
_LIMIT = 2**31 - 1


def _offset() -> int:
    replica = replicas.current()
    return replica.index * _STRIDE % _LIMIT if replica else 0


def next_seed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A Keras `SeedGenerator`'s next seed. The copies of its state stay equal."""
    seed = original(*args, **kwargs)
    offset = _offset()
    return seed + tf.constant([offset, 0], seed.dtype) if offset else seed


def op_seed(original: Callable[..., Any], op_seed: int | None) -> Any:
    """The pair of seeds for a stateful `tf.random` op."""
    first, second = original(op_seed)
    offset = _offset()
    return ((first + offset) % _LIMIT, second) if offset and first is not None else (first, second)
