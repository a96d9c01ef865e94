"""Sums and concatenations over replicas. Called once for all of this worker's replicas."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfmulti.compat import strategy as compat
from tfmulti.devices.group import HOST, Group
from tfmulti.errors import Error

# Large enough to fill the links, small enough that reducing starts during the backward pass.
BUCKET_BYTES = 32 << 20

# Both NCCL and the ring carry these; other numbers travel as the widest of their kind.
_CARRIED = (tf.float16, tf.float32, tf.float64, tf.int64)


def add(group: Group, values: Sequence[Sequence[tf.Tensor]]) -> list[list[tf.Tensor]]:
    """Sum `values[replica][i]` over all replicas, and give each local replica the sums."""
    # Eager collectives start a pool of threads for each call, so one machine does without.
    if group.workers == 1 and (not group.collective or tf.executing_eagerly()):
        with tf.device(group.devices[0]):
            return [[tf.add_n(column) for column in zip(*values, strict=True)]] * len(values)

    sums: list[list[Any]] = [[None] * len(values[0]) for _ in values]
    dtypes = [_carrier(tensor.dtype) for tensor in values[0]]
    for dtype in dict.fromkeys(dtypes):  # a bucket holds one dtype
        chosen = [i for i, each in enumerate(dtypes) if each == dtype]
        columns = [compat.per_replica(_sent(group, [row[i] for row in values])) for i in chosen]
        size = _bucket_bytes(group, [values[0][i].shape for i in chosen], dtype)
        options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=size)
        reduced = group.strategy.extended.batch_reduce_to("SUM", [(c, c) for c in columns], options)
        for i, column in zip(chosen, reduced, strict=True):
            copies = group.strategy.experimental_local_results(column)
            for row, copy in zip(sums, _received(group, copies, values[0][i]), strict=True):
                row[i] = copy
    return sums


def join(group: Group, values: Sequence[Any], *, on_host: bool = False) -> list[Any]:
    """Concatenate all replicas' rows in order, and give each local replica the result."""
    if group.workers > 1:
        return _join_workers(group, values)
    if on_host or not group.prefetch:
        with tf.device(HOST if on_host else group.devices[0]):
            return [concat(values)] * len(values)
    joined = []
    for device in group.devices:
        with tf.device(device):
            joined.append(concat(values))
    return joined


def concat(values: Sequence[Any]) -> Any:
    """Dense, ragged or sparse rows, one after another."""
    if isinstance(values[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(values), expand_nonconcat_dims=True)
    return tf.concat(values, 0)


def _join_workers(group: Group, values: Sequence[Any]) -> list[Any]:
    like = values[0]
    if not isinstance(like, tf.Tensor) or like.dtype in (tf.string, tf.variant):
        raise Error(
            f"Only dense numbers can be gathered across machines, and this is {like!r}. "
            "Return a dense numeric tensor, or run this call on one machine."
        )
    if tf.executing_eagerly():  # TensorFlow would trace a function for each call
        return list(_joining(group, like.dtype, like.shape.rank)(*values))
    joined = _received(group, compat.all_gather(group.strategy, _sent(group, values)), like)
    if group.prefetch and len(values) > 1:
        # TensorFlow lines a machine's cards up by their links, and not by their numbers.
        first = group.worker * len(values)
        owners = [tf.fill(tf.shape(v)[:1], float(first + i)) for i, v in enumerate(values)]
        places = compat.all_gather(group.strategy, _sent(group, owners))
        for i, device in enumerate(group.devices):
            with tf.device(device):
                joined[i] = tf.gather(joined[i], tf.argsort(places[i], stable=True))
    for tensor in joined:
        tensor.set_shape(tf.TensorShape([None]).concatenate(like.shape[1:]))
    return joined


@functools.cache
def _joining(group: Group, dtype: tf.DType, rank: int) -> Any:
    join = tf.function(lambda *values: _join_workers(group, values), autograph=False)
    return join.get_concrete_function(*[tf.TensorSpec([None] * rank, dtype)] * len(group.devices))


def _carrier(dtype: tf.DType) -> tf.DType:
    return dtype if dtype in _CARRIED else tf.float32 if dtype.is_floating else tf.int64


def _sent(group: Group, values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    sent = []
    for device, value in zip(group.devices, values, strict=True):
        with tf.device(device):
            sent.append(tf.identity(tf.cast(value, _carrier(value.dtype))))
    return sent


def _received(group: Group, values: Sequence[tf.Tensor], like: tf.Tensor) -> list[tf.Tensor]:
    received = []
    for device, value in zip(group.devices, itertools.cycle(values)):
        with tf.device(device):
            received.append(tf.cast(value, like.dtype))
    return received


def _bucket_bytes(group: Group, shapes: Sequence[tf.TensorShape], dtype: tf.DType) -> int:
    if not group.settings.num_packs:
        return BUCKET_BYTES
    total = sum(shape.num_elements() or 0 for shape in shapes) * dtype.size
    return max(1, math.ceil(total / group.settings.num_packs))
