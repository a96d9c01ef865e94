"""The private parts of `tf.train.Checkpoint` and `tf.train.CheckpointManager`."""

import collections
import copy
import shutil
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tfmulti.compat import iterators
from tfmulti.compat.patching.hooks import find
from tfmulti.compat.state import variables

_list_objects = find("tensorflow.python.checkpoint.util:list_objects")
_OnRead = find("tensorflow.python.distribute.values:SyncOnReadVariable")


def holds_iterator(checkpoint: tf.train.Checkpoint) -> bool:
    """Whether a `tf.data` iterator is among the objects that it saves."""
    held = _list_objects(checkpoint._saver._graph_view)
    return any(isinstance(saved, tf.data.Iterator) for saved in held)


def file_holds_iterator(path: str) -> bool:
    return any(name.endswith("ITERATOR_STATE") for name, _ in tf.train.list_variables(path))


def sums_over_workers(checkpoint: tf.train.Checkpoint) -> bool:
    """Whether reading its variables takes a collective, as for a metric of a `strategy.run`."""
    held = _list_objects(checkpoint._saver._graph_view)
    stored = ((saved, variables.storage(saved)) for saved in held)
    # TensorFlow sums a bare variable's copies in any case, and Keras reads it as any other code.
    return any(
        isinstance(value, _OnRead) and (each is value or getattr(value, "_is_spread", True))
        for each, value in stored
    )


def synchronous(options: tf.train.CheckpointOptions | None) -> tf.train.CheckpointOptions | None:
    """These options, such that a save returns only once its files are complete."""
    if options is None:
        return None
    options = copy.copy(options)
    options.experimental_enable_async_checkpoint = options.enable_async = False
    return options


def is_due(manager: tf.train.CheckpointManager, *, check_interval: bool) -> bool:
    """Whether `manager.save` would write now, as far as its `checkpoint_interval` goes."""
    if manager.checkpoint_interval is None or manager._last_checkpoint_step is None:
        return True
    steps = int(manager._step_counter.numpy()) - int(manager._last_checkpoint_step)
    return bool(steps and (not check_interval or steps >= manager.checkpoint_interval))


def manager_state(manager: tf.train.CheckpointManager) -> dict[str, Any]:
    """What a manager knows of its folder, as JSON."""
    return {"latest": manager._latest_checkpoint, "kept": dict(manager._maybe_delete)}


def set_manager_state(manager: tf.train.CheckpointManager, state: Mapping[str, Any]) -> None:
    manager._latest_checkpoint = state["latest"]
    manager._maybe_delete = collections.OrderedDict(state["kept"])


def start_interval(manager: tf.train.CheckpointManager) -> None:
    """Count `checkpoint_interval` from this step on, as a save does."""
    if manager.checkpoint_interval is not None:
        manager._last_checkpoint_step = manager._step_counter.numpy()


def remove_when_restored(folder: str, status: object) -> None:
    """Variables that are made later read the files then, for as long as any restore is pending."""
    weakref.finalize(vars(status)["_checkpoint"], shutil.rmtree, folder, ignore_errors=True)


def save_with(
    iterator: tf.data.Iterator, describe: Callable[[], str], resume: Callable[[str], None]
) -> None:
    """Make this iterator's checkpoint ignore stateful functions, and hold `describe()` instead.

    A restore gives that text to `resume`, unless it is empty.
    """
    resource = iterator._iterator_resource

    def serialize() -> dict[str, tf.Tensor]:
        before, text = None, describe()
        while before != text:  # a prefetching thread may have begun the next pass meanwhile
            state = tf.raw_ops.SerializeIterator(
                resource_handle=resource, external_state_policy=iterators.IGNORE_EXTERNAL_STATE
            )
            before, text = text, describe()
        return {"_STATE": state, **({"_TFMULTI": tf.constant(text)} if text else {})}

    def restore(tensors: Mapping[str, tf.Tensor]) -> object:
        if "_TFMULTI" in tensors:
            resume(tensors["_TFMULTI"].numpy().decode())
        return [
            tf.raw_ops.DeserializeIterator(resource_handle=resource, serialized=tensors["_STATE"])
        ]

    vars(iterator).update(_serialize_to_tensors=serialize, _restore_from_tensors=restore)
