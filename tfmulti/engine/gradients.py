"""`tape.gradient` returns, on every replica, what it would have returned on one device."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfmulti.compat import variables
from tfmulti.devices.slices import cast
from tfmulti.engine import replica as replicas
from tfmulti.engine.replica import Replica


def gradient(
    original: Callable[..., Any],
    tape: tf.GradientTape,
    target: Any,
    sources: Any,
    output_gradients: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Start the backward pass from this replica's share, and sum the variables' gradients.

    Weighting the finished gradients would be wrong wherever the pass crosses replicas, as it
    does in batch norm, and would make float16 overflow sooner than on one device.
    """
    replica = replicas.current()
    # Inside a backward pass, a tape belongs to a custom gradient and has its share already.
    if replica is None or replica.in_backward or target is None:
        return original(tape, target, sources, output_gradients, *args, **kwargs)

    flat_sources = tf.nest.flatten(sources)
    chosen = [i for i, s in enumerate(flat_sources) if isinstance(s, tf.Variable | keras.Variable)]
    targets = tf.nest.flatten(target)
    given = [None] * len(targets) if output_gradients is None else tf.nest.flatten(output_gradients)
    seeds = [_seed(replica, *pair, bool(chosen)) for pair in zip(targets, given, strict=True)]
    replica.in_backward = True
    try:
        result = original(tape, targets, sources, seeds, *args, **kwargs)
    finally:
        replica.in_backward = False

    flat = tf.nest.flatten(result)
    for i, total in zip(chosen, add(replica, [flat[i] for i in chosen]), strict=True):
        flat[i] = total
        replica.reduced.add(id(variables.storage(flat_sources[i])))
    return tf.nest.pack_sequence_as(result, flat)


def _seed(replica: Replica, target: Any, given: Any, for_variables: bool) -> Any:
    """The gradient that this replica's part of `target` starts from."""
    target = tf.convert_to_tensor(target)
    start = tf.ones_like(target) if given is None else tf.convert_to_tensor(given, target.dtype)
    if not target.dtype.is_floating:
        return start
    if target.shape.rank == 0:
        kind = "the loss" if for_variables else "the scalar differentiated by its inputs"
        summed = replica.note(kind, target)
        factor = replica.share.real if summed else replica.share.weight
    else:
        # One value for each row, which the tape sums. A row's gradient by its own input is the
        # same on a copy, and is left so, since the norm of zeros has no finite gradient.
        factor = replica.share.real if for_variables else 1.0
    if isinstance(factor, float) and factor == 1:
        return start
    return start * cast(factor, target.dtype)


def add(replica: Replica, gradients: Sequence[Any]) -> list[Any]:
    """Sum gradients over the replicas. Sparse ones stay sparse, and None stays None."""
    sums = list(gradients)
    dense = [i for i, g in enumerate(sums) if isinstance(g, tf.Tensor)]
    for i, total in zip(dense, replica.add("gradients", [sums[i] for i in dense]), strict=True):
        sums[i] = total
    for i, sparse in enumerate(sums):
        if isinstance(sparse, tf.IndexedSlices) and not replica.run.whole:
            values = replica.meet_all("gradients", sparse.values)
            indices = replica.meet_all("gradients", sparse.indices)
            sums[i] = tf.IndexedSlices(values, indices, sparse.dense_shape)
    for tensor in tf.nest.flatten(sums, expand_composites=True):
        replica.agreed[id(tensor)] = tensor
    return sums
