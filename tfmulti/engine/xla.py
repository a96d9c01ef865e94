"""Which of a step's ops XLA compiles. It takes the stretches between the replicas' meetings."""

import contextlib
from typing import Any, Literal

import tensorflow as tf

from tfmulti.engine import replica as replicas
from tfmulti.engine.group import Group

Reach = Literal["all", "updates"] | None


def reach(group: Group, *, on_one_card: bool, possible: bool = True) -> Reach:
    """How much to compile, given whether one card would compile this step and whether it can."""
    if group.settings.xla is False or not possible:
        return None
    if group.settings.xla is True or on_one_card:
        return "all"
    # Logical CPUs each repeat the update on the same cores. Fused, it is one pass over a weight
    # and not a dozen; XLA's CPU code for the layers is slower than TensorFlow's.
    return "updates" if "CPU" in group.devices[0] else None


def marking(how_far: Reach) -> contextlib.AbstractContextManager[Any]:
    """Mark each op traced here as in or out. Collectives and on-device maps are always out."""

    def is_compiled(_: Any) -> bool:
        replica = replicas.computing()
        return replica is not None and (replica.in_model if how_far == "all" else replica.updating)

    return tf.xla.experimental.jit_scope(is_compiled) if how_far else contextlib.nullcontext()
