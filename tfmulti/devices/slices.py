"""How a batch's examples are divided among devices, and put together again."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tfmulti.aliases import Tensor

# A Python int, or a scalar tensor while a function is traced.
Number: TypeAlias = Any


def divide(examples: Number, parts: int, index: int) -> tuple[Number, Number]:
    """The start and length of part `index`. The first parts take one more than the rest."""
    each, extra = examples // parts, examples % parts
    if isinstance(examples, int):
        return index * each + min(index, extra), each + 1 if index < extra else each
    return index * each + tf.minimum(index, extra), each + tf.cast(index < extra, each.dtype)


def counts(examples: int, parts: int) -> tuple[int, ...]:
    """The lengths of all the parts."""
    return tuple(divide(examples, parts, index)[1] for index in range(parts))


def has_examples(value: Any) -> bool:
    """Whether `value` is a tensor of any kind with a first axis."""
    return bool(tf.is_tensor(value) and value.shape.rank != 0)


def example_count(batch: Tensor) -> Number:
    """The length of a dense, ragged or sparse tensor."""
    if batch.shape.rank and batch.shape[0] is not None:
        return batch.shape[0]
    if isinstance(batch, tf.RaggedTensor):
        return tf.cast(batch.nrows(), tf.int32)
    return tf.shape(batch)[0]


def take_examples(batch: Tensor, start: Number, count: Number) -> Tensor:
    """`batch[start : start + count]`, for sparse tensors too."""
    if not isinstance(batch, tf.SparseTensor):
        return batch[start : start + count]
    rest = batch.dense_shape[1:]
    begin = tf.concat([[tf.cast(start, tf.int64)], tf.zeros_like(rest)], 0)
    part = tf.sparse.slice(batch, begin, tf.concat([[tf.cast(count, tf.int64)], rest], 0))
    part.set_shape([count if isinstance(count, int) else None, *batch.shape[1:]])
    return part


def concat(slices: Sequence[Tensor]) -> Tensor:
    """Concatenate dense, ragged or sparse slices."""
    if len(slices) == 1:
        return slices[0]
    if isinstance(slices[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(slices), expand_nonconcat_dims=True)
    return tf.concat(slices, 0)
