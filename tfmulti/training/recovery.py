"""Keep a group's collectives and variables usable after a step has failed."""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Iterator

import tensorflow as tf

from tfmulti.compat.strategy import group_key, key_of_line
from tfmulti.devices import mirroring
from tfmulti.devices.grid import Axis, Grid
from tfmulti.devices.group import Group
from tfmulti.devices.rescue import rescuing
from tfmulti.multiworker import peers

# Collectives of one size share a key, so two threads must not run steps that have some at once.
collectives = threading.Lock()

_everyone = functools.cache(Axis.of_all)

_INSTANCE = 2**31 - 1  # the key of the empty all-reduce, above those of a step's

# For each strategy, the keys under which its devices have met, each with the axis of a mesh.
_joined: weakref.WeakKeyDictionary[tf.distribute.Strategy, set[tuple[int, Axis]]]
_joined = weakref.WeakKeyDictionary()


def collectives_key(group: Group) -> int:
    """The key for the group's next step.

    A failed step aborts NCCL. Across workers TensorFlow would start it again with the id that it
    has for the key, and NCCL never gets past an id that it has seen. So a failure changes the key.
    """
    is_spread = group.workers > 1 and group.all_reduce == "nccl"
    return group_key(group.strategy, peers.program().watch.failed_steps if is_spread else 0)


@contextlib.contextmanager
def stepping(group: Group, grid: Grid | None, *, communicates: bool) -> Iterator[None]:
    """Around a step on several devices. If it fails, the next one can still run."""
    mirroring.finish_equalizing()
    if communicates:
        key, joined = collectives_key(group), _joined.setdefault(group.strategy, set())
        for axis in (_everyone(group.replicas), *(grid.axes if grid else ())):
            if (key, axis) not in joined:
                _join(group, key, axis)
                joined.add((key, axis))
    with rescuing():
        yield


def _join(group: Group, key: int, axis: Axis) -> None:
    """Let each line meet in an all-reduce that needs no memory, and so cannot fail.

    TensorFlow cancels a key for good if a step fails when only some of them have used it.
    """

    def meet(number: int, device: str) -> tf.Tensor:
        with tf.device(device):
            return tf.raw_ops.CollectiveReduceV2(
                input=tf.zeros([0]),
                group_size=axis.size,
                group_key=key if axis.has_all else key_of_line(key, axis.line(number)),
                instance_key=_INSTANCE,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                communication_hint="ring",
            )

    # A `tf.function` would make each device wait for the one before it to finish.
    numbers = itertools.count(group.worker * len(group.devices))
    tf.compat.v1.wrap_function(lambda: list(map(meet, numbers, group.devices)), [])()
