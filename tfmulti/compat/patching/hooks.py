"""Put a function around one of Keras's or TensorFlow's, or say that it is not there."""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from tfmulti.errors import Error

SUPPORTED = "TensorFlow 2.19 to 2.22 with Keras 3.10 to 3.16"

# Called as `around(original, *args, **kwargs)`.
Around = Callable[..., object]


def changed(what: str) -> Error:
    """The error for a private name that this TensorFlow or Keras has moved or reshaped."""
    return Error(
        f"tfmulti relies on {what}, which is missing or different in TensorFlow {tf.__version__} "
        f"with Keras {keras.__version__}. It supports {SUPPORTED}.\n"
        "Type: pip install 'tensorflow>=2.19,<2.23' 'keras>=3.10,<3.17'"
    )


def find(path: str) -> Any:
    """Import `package.module` or `package.module:Class.attribute`."""
    module, _, names = path.partition(":")
    try:
        found = importlib.import_module(module)
        return functools.reduce(getattr, filter(None, names.split(".")), found)
    except (ImportError, AttributeError) as error:
        raise changed(path) from error


def wrap(
    owner: type | ModuleType, name: str, around: Around, parameters: Sequence[str] = ()
) -> None:
    """Route calls of `owner.name` through `around`. The original must take `parameters`."""
    original = getattr(owner, name, None)
    if not callable(original) or (
        parameters and not set(parameters) <= set(inspect.signature(original).parameters)
    ):
        raise changed(f"{owner.__name__}.{name}({', '.join(parameters)})")

    library = is_library(original)

    @functools.wraps(original)
    def hooked(*args: object, **kwargs: object) -> object:
        return around(original if library else as_called(original), *args, **kwargs)

    # AutoGraph calls a function with this attribute as it is, and stays on for what it calls.
    vars(hooked)["autograph_info__"] = None
    setattr(owner, name, hooked)


def is_library(code: object) -> bool:
    """Whether a function or class is Keras's or TensorFlow's, and not the user's."""
    return str(getattr(code, "__module__", "")).startswith(("keras.", "tensorflow."))


def as_called(function: Callable[..., object]) -> object:
    """`function` as AutoGraph would run it from here: converted only where conversion is on."""
    autograph = find("tensorflow:__internal__.autograph")
    return autograph.tf_convert(function, autograph.control_status_ctx(), convert_by_default=False)
