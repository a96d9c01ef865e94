"""What TensorFlow does not say publicly about its devices."""

import tensorflow as tf

from tfmulti.compat.patching import hooks


def runtime_started() -> bool:
    """Whether TensorFlow has fixed its devices. Asking does not fix them."""
    # Every public way to find out either starts the runtime or changes a setting.
    context = hooks.find("tensorflow.python.eager.context:context")()
    if not hasattr(context, "_context_handle"):
        raise hooks.changed("Context._context_handle")
    return context._context_handle is not None


def split_free_blocks(share: float) -> None:
    """Let no allocation on a GPU take more than `share` of its memory beyond what it asks for."""
    context = hooks.find("tensorflow.python.eager.context:context")()
    context._config = context._config or tf.compat.v1.ConfigProto()
    options = context._config.gpu_options.experimental
    options.internal_fragmentation_fraction = options.internal_fragmentation_fraction or share
