"""How a batch's rows are divided among replicas."""

import dataclasses
from typing import Any

import tensorflow as tf

Number = Any  # a Python number when the trace knows the batch's size, else a scalar tensor


@dataclasses.dataclass(frozen=True)
class Share:
    """A replica's rows. With no rows of its own it runs on a copy of one, and counts for 0."""

    size: Number  # rows that it runs on, at least 1
    offset: Number  # of its first row in the batch
    total: Number  # rows in the batch
    real: Number  # 1.0, or 0.0 for the copy
    weight: Number  # its own rows over `total`


def divide(rows: Number, parts: int, index: int) -> tuple[Number, Number]:
    """The start and length of part `index`. The first parts take one row more than the rest."""
    each, extra = rows // parts, rows % parts
    if isinstance(rows, int):
        return index * each + min(index, extra), each + (index < extra)
    return index * each + tf.minimum(index, extra), each + tf.cast(index < extra, each.dtype)


def window(rows: Number, parts: int, index: int) -> tuple[Number, Number]:
    """Like `divide`, but an empty part is the first row: no layer may see zero rows."""
    start, count = divide(rows, parts, index)
    if isinstance(rows, int):
        return (start, count) if count else (0, 1)
    return start * tf.minimum(count, 1), tf.maximum(count, 1)


def share(rows: Number, start: Number, total: Number, parts: int, index: int) -> Share:
    """Part `index` of a worker's `rows`, which begin at `start` in a batch of `total`."""
    offset, count = divide(rows, parts, index)
    if isinstance(rows, int):
        return Share(max(count, 1), start + offset, total, float(count > 0), count / total)
    own = tf.cast(count, tf.float64)
    weight = own / tf.cast(total, tf.float64)
    return Share(tf.maximum(count, 1), start + offset, total, tf.minimum(own, 1.0), weight)


def cast(number: Number, dtype: tf.DType) -> tf.Tensor:
    """`tf.cast`, which would take a Python float through float32 on its way to float64."""
    exact = isinstance(number, float) and dtype == tf.float64
    return tf.constant(number, dtype) if exact else tf.cast(number, dtype)


def has_rows(value: Any) -> bool:
    """Whether `value` is a tensor of any kind with a first axis."""
    return bool(tf.is_tensor(value) and value.shape.rank != 0)


def row_count(rows: Any) -> Number:
    """The length of a dense, ragged or sparse tensor."""
    if rows.shape.rank and rows.shape[0] is not None:
        return rows.shape[0]
    if isinstance(rows, tf.RaggedTensor):
        return tf.cast(rows.nrows(), tf.int32)
    return tf.shape(rows)[0]


def take_rows(rows: Any, start: Number, count: Number) -> Any:
    """`rows[start : start + count]`, for sparse tensors too."""
    if not isinstance(rows, tf.SparseTensor):
        return rows[start : start + count]
    rest = rows.dense_shape[1:]
    begin = tf.concat([[tf.cast(start, tf.int64)], tf.zeros_like(rest)], 0)
    part = tf.sparse.slice(rows, begin, tf.concat([[tf.cast(count, tf.int64)], rest], 0))
    part.set_shape([count if isinstance(count, int) else None, *rows.shape[1:]])
    return part
