"""The whole optimizer runs on each device's own copy, from the same global gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfmulti.compat import variables
from tfmulti.compat.strategy import fresh_ground, no_strategy
from tfmulti.devices import mirroring
from tfmulti.devices.group import Group
from tfmulti.engine import gradients
from tfmulti.engine import replica as replicas
from tfmulti.engine.dependence import may_differ
from tfmulti.engine.replica import Replica


def build(group: Group, optimizer: Any, weights: Sequence[Any]) -> None:
    """Give the optimizer its slots, with a copy on every device."""
    with replicas.acting_as(None), fresh_ground(), tf.device(None), group.strategy.scope():
        variables.build(optimizer, weights)


def apply(
    original: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    """Clipping, accumulation, averaging and the overflow check all see what one device sees."""
    replica = replicas.current()
    if replica is None or not len(grads):
        return original(optimizer, grads, trainable_variables)

    named = trainable_variables is not None
    weights = list(trainable_variables) if named else variables.trained_by(optimizer)
    if len(weights) != len(grads):
        return original(optimizer, grads, trainable_variables)  # for Keras's own message
    for weight in weights:
        if variables.strategy_of(weight) is not replica.group.strategy:
            raise replica.refuse(
                f"The variable {_name(weight)} was made outside tfmulti.scope(), so the devices "
                "have no copies of it to train. Create it inside the block."
            )
    mirroring.adopt_optimizer(replica.group, optimizer)
    if not optimizer.built:
        build(replica.group, optimizer, weights)
        replica.run.built_optimizer = True

    grads = _agreed(replica, list(grads), weights)
    if replica.run.trial:
        pairs = zip(weights, grads, strict=True)
        replica.gradients += [(_name(weight), g) for weight, g in pairs if g is not None]
        return None
    with (
        replicas.acting_as(None),
        no_strategy(),
        variables.one_copy(optimizer, weights, replica.local) as pick,
    ):
        return original(optimizer, grads, [pick(w) for w in weights] if named else None)


def _name(weight: Any) -> str:
    return str(getattr(weight, "path", weight.name))


def _agreed(replica: Replica, grads: list[Any], weights: list[Any]) -> list[Any]:
    """Make sure that all replicas apply the same gradients, whatever the step did to them."""
    if replica.nested:  # replicas cannot meet here, and the trial has seen that they agree
        return grads
    checked: set[int] = set()
    own = [i for i, g in enumerate(grads) if g is not None and may_differ(replica, g, checked)]

    def part(i: int) -> Any:
        # Noise added to a summed gradient must be drawn once, so the first replica's counts.
        # A gradient that no tape summed is this replica's alone, and counts for its share.
        summed = id(variables.storage(weights[i])) in replica.reduced
        factor = float(replica.index == 0) if summed else replica.share.weight
        grad = grads[i]
        if isinstance(grad, tf.IndexedSlices):
            values = replicas.scaled(grad.values, factor)
            return tf.IndexedSlices(values, grad.indices, grad.dense_shape)
        return replicas.scaled(tf.convert_to_tensor(grad), factor)

    for i, total in zip(own, gradients.add(replica, [part(i) for i in own]), strict=True):
        grads[i] = total
    return grads
