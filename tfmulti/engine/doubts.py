"""Which models need a trial, and which cannot be mirrored at all."""

import inspect
from typing import Any

import keras
import numpy as np

from tfmulti.compat import parts
from tfmulti.compat.hooks import is_library
from tfmulti.engine import rowwise
from tfmulti.errors import Error

# Keras's layers keep rows apart, except those that run the user's code or may read a batch as
# one example.
_DOUBTED_LAYERS = ("Lambda", "TFSMLayer", "JaxLayer", "FlaxLayer", "TorchModuleWrapper")
_PLAIN_PREPROCESSING = ("CenterCrop", "Normalization", "Rescaling", "Resizing", "Random")
_ELEMENTWISE_OPS = ("Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Negative", "Cast")


def refuse_stateful(model: keras.Model) -> None:
    """A stateful RNN ties row i of each batch to row i of the next, in one variable."""
    for layer in parts.layers(model):
        if getattr(layer, "stateful", False):
            raise Error(
                f"The layer {layer.name} is stateful: it keeps a state for each row of the batch, "
                "which devices that each see a part of the batch cannot share. Pass the state in "
                "as initial_state, or train this model on one device with num_gpus=1."
            )


def is_doubted(model: keras.Model, kind: str) -> bool:
    """Whether the "train", "test" or "predict" step runs anything not known to keep rows apart."""
    methods = [f"{kind}_step"]
    if kind != "predict":
        methods += ["compute_loss", "compute_metrics", "get_metrics_result"]
        for part in parts.compiled_with(model):
            # A metric of the user's own class is always given all rows.
            whole = isinstance(part, keras.Metric) and not is_library(type(part))
            if not whole and not rowwise.is_known(part):
                return True
    if not all(is_library(getattr(model, name)) for name in methods):
        return True
    return not all(map(_is_plain, parts.operations(model)))


def _is_plain(operation: Any) -> bool:
    cls = type(operation)
    if isinstance(operation, keras.Model):
        return is_library(operation.call)
    if not is_library(cls):
        return False
    if not isinstance(operation, keras.Layer):
        return cls.__name__ in _ELEMENTWISE_OPS
    if ".preprocessing." in cls.__module__ and not cls.__name__.startswith(_PLAIN_PREPROCESSING):
        return False
    if cls.__name__ in _DOUBTED_LAYERS or operation.activity_regularizer is not None:
        return False
    axis = getattr(operation, "axis", None)
    if axis is not None and 0 in np.ravel(axis):
        return False
    return all(is_library(v) for v in vars(operation).values() if inspect.isroutine(v))
