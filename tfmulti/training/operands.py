"""A batch's tensors as a partitioned step takes them: each in its devices' slices, or whole."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from tfmulti.aliases import Tensor
from tfmulti.devices.group import Group
from tfmulti.input import distribution
from tfmulti.input.batches import Batch
from tfmulti.training import signatures
from tfmulti.training.signatures import Operand

# What batches must share to share a trace: their form, and their tensors' types and ranks.
Kind: TypeAlias = tuple[object, ...]


@dataclasses.dataclass(frozen=True)
class Operands:
    """Each column is one tensor of the batch: whole, or as the slices of this worker's devices."""

    batch: Batch
    columns: list[Sequence[Tensor]]
    counts: tuple[int, ...]  # the examples of each device of all workers
    is_part: bool  # a column of one dense tensor has only this worker's examples

    @property
    def kind(self) -> Kind:
        types = ((type(first), first.dtype, first.shape.rank) for first, *_ in self.columns)
        return (self.batch.form.key, self.batch.transform, *types)

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for batches that run in exactly the same way."""
        shapes = (tuple(tensor.shape) for column in self.columns for tensor in column)
        return (self.kind, self.counts, self.is_part, self.batch.zipped, *shapes)

    def tensors(self) -> list[tf.Tensor]:
        return list(tf.nest.flatten(self.columns, expand_composites=True))

    def described(self, counts: tuple[int, ...]) -> list[Operand]:
        """For a step whose devices take so many examples each."""
        found = []
        for column, divided in zip(self.columns, self.batch.divided, strict=True):
            spec = tf.type_spec_from_value(column[0])
            if divided and all(counts):
                is_cut = len(column) > 1 or (self.is_part and isinstance(spec, tf.TensorSpec))
                found.append(
                    Operand(signatures.with_length(spec, self.batch.total), counts, is_cut)
                )
            else:
                own = signatures.even(spec, len(counts)) if self.batch.zipped else ()
                found.append(Operand(spec, own))
        return found


def whole(group: Group, batch: Batch) -> Operands:
    """Every worker gets all examples."""
    columns: list[Sequence[Tensor]] = [[t] for t in distribution.all_gather(group, batch)]
    return Operands(batch, columns, batch.device_counts(group), is_part=False)


def sliced(group: Group, batch: Batch) -> Operands:
    """Dense examples stay with their devices. The workers send each other the rest."""
    counts, pairs = (
        batch.device_counts(group),
        list(zip(batch.parts[0], batch.divided, strict=True)),
    )
    can_split = all(counts)  # no kernel may get zero examples
    if len(batch.parts) == 1 == group.workers:
        may_cut = group.has_gpus and can_split
        columns = [
            _cut_on_its_gpu(t, counts) if may_cut and divided else [t] for t, divided in pairs
        ]
        return Operands(batch, columns, counts, is_part=False)
    stay = [divided and can_split and isinstance(t, tf.Tensor) for t, divided in pairs]
    wanted = [divided and not stays for divided, stays in zip(batch.divided, stay, strict=True)]
    gathered = distribution.all_gather(group, batch, wanted) if any(wanted) else batch.parts[0]
    parts = batch.by_device(group) if any(stay) else ()
    columns = [
        [part[i] for part in parts] if stays else [gathered[i]] for i, stays in enumerate(stay)
    ]
    return Operands(batch, columns, counts, is_part=group.workers > 1)


def _cut_on_its_gpu(tensor: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
    """Cut a tensor that is on a GPU there. The step would copy it to the host to cut it."""
    if not isinstance(tensor, tf.Tensor) or "GPU" not in tensor.backing_device:
        return [tensor]
    with tf.device(tensor.backing_device):
        return list(tf.split(tensor, counts))
