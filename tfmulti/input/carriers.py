"""Let int32 tensors travel ahead as uint32, since TensorFlow keeps int32 ones on the host.

That pays under XLA. Outside it most int32 kernels work on the host, and would read them back.
"""

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from tfmulti.aliases import Nest, Tensor
from tfmulti.devices.group import HOST
from tfmulti.input.batches import Batch, Form


class _Carrying(Form):
    """A form that is filled with uint32 tensors in some places, and gives int32 ones there."""

    def __init__(self, form: Form, carried: tuple[bool, ...]) -> None:
        vars(self).update(vars(form))
        self._carried = carried
        self.key = (*form.key, carried)

    def fill(self, tensors: Sequence[Tensor]) -> Nest:
        return super().fill(_as(tf.int32, tensors, self._carried))


_carrying = functools.lru_cache(16)(_Carrying)


def carried(batch: Batch) -> Batch:
    """An equal batch with no int32 examples in its tensors, which are dense and in one piece."""
    pairs = zip(batch.parts[0], batch.divided, strict=True)
    chosen = tuple(divided and tensor.dtype == tf.int32 for tensor, divided in pairs)
    if batch.transform or not any(chosen):  # a map would return them to the host
        return batch
    with tf.device(HOST):
        tensors = _as(tf.uint32, batch.parts[0], chosen)
    return dataclasses.replace(batch, form=_carrying(batch.form, chosen), parts=[tensors])


def _as(dtype: tf.DType, tensors: Sequence[Tensor], chosen: Sequence[bool]) -> list[Tensor]:
    """The same bits, which copies nothing."""
    pairs = zip(tensors, chosen, strict=True)
    return [tf.bitcast(tensor, dtype) if is_chosen else tensor for tensor, is_chosen in pairs]
