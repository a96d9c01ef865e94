"""Which of a step's ops XLA compiles. It takes the stretches between the replicas' meetings."""

import contextlib
from typing import Any

import tensorflow as tf

from tfmulti.devices.group import Group
from tfmulti.engine import replica as replicas


def is_wanted(group: Group, *, on_one_card: bool) -> bool:
    """As the scope says, or else wherever one card would compile."""
    return on_one_card if group.settings.xla == "auto" else group.settings.xla


def marking() -> contextlib.AbstractContextManager[Any]:
    """Mark each op traced here as in or out. Collectives and on-device maps are out."""

    def is_compiled(_: Any) -> bool:
        replica = replicas.computing()
        return replica is not None and replica.in_model

    return tf.xla.experimental.jit_scope(is_compiled)  # type: ignore[no-any-return]
