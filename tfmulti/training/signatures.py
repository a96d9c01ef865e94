"""Describe a batch to the tracer and to the partitioner, as loosely as earlier batches demand."""

import dataclasses
from collections.abc import Hashable, Sequence

import tensorflow as tf

from tfmulti.devices import slices
from tfmulti.partition.signature import Argument, Dimension, Signature, Varying


@dataclasses.dataclass(frozen=True)
class Operand:
    """One tensor of a global batch."""

    spec: tf.TypeSpec
    counts: tuple[int, ...] = ()  # the devices' examples, if its first axis is a batch to split
    by_device: bool = False  # it comes already cut


@dataclasses.dataclass(frozen=True)
class Binding:
    """A signature, and the numbers that one call with it passes after the tensors."""

    signature: Signature
    varying: list[int]
    counts: list[tuple[int, ...]]


def with_length(spec: tf.TypeSpec, length: int | None) -> tf.TypeSpec:
    """`spec` with another first axis."""
    shape = [length, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def covering(specs: Sequence[tf.TypeSpec], *, any_length: bool = True) -> tf.TypeSpec:
    """The narrowest spec that takes all of `specs`."""
    spec = specs[0].most_specific_common_supertype(specs[1:]) or specs[0]
    return with_length(spec, None) if any_length and spec.shape.rank else spec


class Signatures:
    """For one trace. Sizes that it leaves open share a symbol as long as they have been equal."""

    def __init__(self, specs: Sequence[tf.TypeSpec], captures: Sequence[Argument]) -> None:
        self._specs, self._captures = specs, tuple(captures)
        self._numbers: dict[tuple[int, int], int] = {}  # by operand and axis

    def of(self, operands: Sequence[Operand], *, exact: bool) -> Binding:
        """With `exact`, no size varies. XLA compiles for each shape anyway."""
        classes: dict[tuple[int, Hashable], int] = {}  # the number of each varying size

        def dimension(index: int, axis: int) -> Dimension | None:
            operand = operands[index]
            size: int | None = operand.spec.shape[axis]
            if exact or not size or self._specs[index].shape[axis] is not None:
                return size
            # Batches of one length share a symbol. Other equal sizes do if they always have.
            is_batch = axis == 0 and operand.counts
            key = (size, operand.counts) if is_batch else (size, self._numbers.get((index, axis)))
            self._numbers[index, axis] = classes.setdefault(key, len(classes))
            return Varying(classes[key])

        arguments: list[Argument] = []
        batches: dict[Dimension, tuple[int, ...]] = {}
        for index, operand in enumerate(operands):
            shape = tuple(dimension(index, axis) for axis in range(operand.spec.shape.rank))
            if operand.counts and shape[0] is not None:
                batches[shape[0]] = operand.counts
            arguments += _arguments(operand, shape)
        fixed = tuple((size, n if isinstance(size, int) else None) for size, n in batches.items())
        counts = [n for size, n in batches.items() if not isinstance(size, int)]
        signature = Signature((*arguments, *self._captures), fixed)
        return Binding(signature, [size for size, _ in classes], counts)


def _arguments(operand: Operand, shape: tuple[Dimension | None, ...]) -> list[Argument]:
    """Ragged and sparse tensors come whole, in pieces of which one shows the batch's length."""
    spec = operand.spec
    if spec.dtype == tf.resource:  # the shape that counts is that of what it holds
        return [Argument(None)]
    if isinstance(spec, tf.SparseTensorSpec):
        return [
            Argument((None, len(shape))),
            Argument((None,)),
            Argument((len(shape),), entries=shape),
        ]
    if isinstance(spec, tf.RaggedTensorSpec):
        first = shape[0]
        splits = (
            dataclasses.replace(first, plus=1)
            if isinstance(first, Varying)
            else first and first + 1
        )
        values = Argument((None, *shape[spec.ragged_rank + 1 :]))
        return [values, Argument((splits or None,)), *[Argument((None,))] * (spec.ragged_rank - 1)]
    return [Argument(shape, bool(operand.counts), operand.by_device)]


def even(spec: tf.TypeSpec, devices: int) -> tuple[int, ...]:
    """The counts for a tensor that is a batch of its own, or none if it is too short to split."""
    length = spec.shape[0] if spec.shape.rank else 0
    return slices.counts(length, devices) if length and length >= devices else ()
