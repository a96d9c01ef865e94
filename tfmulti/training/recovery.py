"""Keep a group's collectives and variables usable after a step has failed."""

import contextlib
import weakref
from collections.abc import Iterator

import tensorflow as tf

from tfmulti.compat.strategy import group_key
from tfmulti.devices import mirroring
from tfmulti.devices.group import Group
from tfmulti.devices.rescue import rescuing
from tfmulti.multiworker import peers

_INSTANCE = 2**31 - 1  # the key of the empty all-reduce, above those of a step's

# For each strategy, the key under which all of its devices have met.
_joined: weakref.WeakKeyDictionary[tf.distribute.Strategy, int] = weakref.WeakKeyDictionary()


def collectives_key(group: Group) -> int:
    """The key for the group's next step.

    A failed step aborts NCCL. Across workers TensorFlow would start it again with the id that it
    has for the key, and NCCL never gets past an id that it has seen. So a failure changes the key.
    """
    is_spread = group.workers > 1 and group.all_reduce == "nccl"
    return group_key(group.strategy, peers.program().watch.failed_steps if is_spread else 0)


@contextlib.contextmanager
def stepping(group: Group, *, communicates: bool) -> Iterator[None]:
    """Around a step on several devices. If it fails, the next one can still run."""
    mirroring.finish_equalizing()
    if communicates and _joined.get(group.strategy) != (key := collectives_key(group)):
        _join(group, key)
        _joined[group.strategy] = key
    with rescuing():
        yield


def _join(group: Group, key: int) -> None:
    """Let all devices meet in an all-reduce that needs no memory, and so cannot fail.

    TensorFlow cancels a key for good if a step fails when only some of them have used it.
    """

    def meet(device: str) -> tf.Tensor:
        with tf.device(device):
            return tf.raw_ops.CollectiveReduceV2(
                input=tf.zeros([0]),
                group_size=group.replicas,
                group_key=key,
                instance_key=_INSTANCE,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                communication_hint="ring",
            )

    # A `tf.function` would make each device wait for the one before it to finish.
    tf.compat.v1.wrap_function(lambda: list(map(meet, group.devices)), [])()
