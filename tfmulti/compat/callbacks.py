"""What a callback or a benchmark cannot ask of Keras in public."""

import inspect
from typing import Any

import keras
import tensorflow as tf

from tfmulti.compat.hooks import find

# Only Keras's adapters know every kind of data that `fit` takes.
_adapter = find("keras.src.trainers.data_adapters:get_data_adapter")
_ArrayAdapter = find("keras.src.trainers.data_adapters.array_data_adapter:ArrayDataAdapter")
# The split that `fit` makes for `validation_split`.
_split = find("keras.src.trainers.data_adapters.array_slicing:train_validation_split")


def move_to_front(callback: keras.callbacks.Callback) -> None:
    """From `set_model`: run before the other callbacks, so that loggers see what this one adds.

    Keras gives a callback no handle on its list, so that is found among the callers.
    """
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), keras.callbacks.CallbackList):
        frame = frame.f_back
    listed = frame.f_locals["self"].callbacks if frame else []
    if callback in listed:
        listed.insert(0, listed.pop(listed.index(callback)))


def as_dataset(x: Any, validation_split: float = 0.0, **arguments: Any) -> tuple[Any, bool]:
    """The batches that `fit` would make of its arguments, and whether those were arrays."""
    if validation_split:
        whole = (x, arguments.get("y"), arguments.get("sample_weight"))
        x, arguments["y"], arguments["sample_weight"] = _split(whole, validation_split)[0]
    with tf.device("CPU:0"):
        adapter = _adapter(x, **arguments)
        return adapter.get_tf_dataset(), isinstance(adapter, _ArrayAdapter)
