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
    options = _gpu_options()
    options.internal_fragmentation_fraction = options.internal_fragmentation_fraction or share


def fail_at_once() -> None:
    """On a full GPU each op of a step would wait 10 seconds for memory, one after another."""
    _gpu_options().disallow_retry_on_allocation_failure = True


def _gpu_options() -> tf.compat.v1.GPUOptions.Experimental:
    context = hooks.find("tensorflow.python.eager.context:context")()
    context._config = context._config or tf.compat.v1.ConfigProto()
    return context._config.gpu_options.experimental
