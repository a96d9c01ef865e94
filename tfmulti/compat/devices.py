"""What TensorFlow does not say publicly about its devices."""

from tfmulti.compat import hooks


def runtime_started() -> bool:
    """Whether TensorFlow has fixed its devices. Asking does not fix them."""
    # Every public way to find out either starts the runtime or changes a setting.
    context = hooks.find("tensorflow.python.eager.context:context")()
    if not hasattr(context, "_context_handle"):
        raise hooks.changed("Context._context_handle")
    return context._context_handle is not None
