"""Make one global batch of the parts that the workers hold."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from tfmulti.aliases import Tensor
from tfmulti.devices.group import HOST, Group
from tfmulti.devices.slices import example_count, has_examples
from tfmulti.input import batches
from tfmulti.input.batches import Batch
from tfmulti.multiworker.peers import Peers, are_equal

Shapes: TypeAlias = list[list[int | None]]


def shapes(batch: Batch) -> Shapes:
    """The shape of each tensor. Of a ragged or sparse one, only the length counts."""
    return [
        [int(example_count(t)), *(t.shape[1:] if isinstance(t, tf.Tensor) else ())]
        if has_examples(t)
        else []
        for t in batch.parts[0]
    ]


def side_by_side(
    group: Group,
    workers: Peers,
    own: Batch,
    seen: Sequence[Shapes | None],
    chosen: Sequence[bool] | None,
    padding: Sequence[Tensor] | None,
) -> Batch:
    """This worker's examples of the batch that all workers' parts form.

    `seen` has the shapes of each worker's part, or None if it has none. Only the `chosen` tensors
    are parts, which by default are all but the scalars.
    """
    chosen = chosen or [bool(shape) for shape in next(filter(None, seen), ())]
    if not any(chosen):
        return own
    cut = [
        [s for s, is_part in zip(theirs or (), chosen, strict=False) if is_part] for theirs in seen
    ]
    lengths = [{shape[0] or 0 for shape in theirs} for theirs in cut]
    widths = [[shape[1:] for shape in theirs] for theirs in cut]
    if all(len(length) == 1 for length in lengths) and are_equal(widths):
        counts = batches.spread([min(length) for length in lengths], len(group.devices))
        return dataclasses.replace(own, total=sum(counts), counts=counts, divided=tuple(chosen))
    # A worker has run out, or has padded its examples to another length.
    owners = [owner for owner, each in enumerate(lengths) if any(each)]
    tensors = own.parts[0] if seen[group.worker] else []
    return own.holding(joined(workers, tensors, owners, chosen, padding)).for_worker(group)


def joined(
    workers: Peers,
    tensors: Sequence[Tensor],
    owners: Sequence[int],
    chosen: Sequence[bool] | None = None,
    padding: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """The tensors of these workers, one after another. Those not `chosen` are the first's."""
    shared = [workers.share_tensors("a whole batch", tensors, owner) for owner in owners]
    with tf.device(HOST):
        return [
            batches.join(each, padding[i] if padding else None)
            if has_examples(each[0]) and (chosen is None or chosen[i])
            else each[0]
            for i, each in enumerate(zip(*shared, strict=True))
        ]
