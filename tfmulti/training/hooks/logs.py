"""Leave a step's results on the devices unless a callback looks at them.

Keras copies every log to the host after each batch, and the next step starts only after that.
"""

import keras

from tfmulti.aliases import Logs, Original
from tfmulti.compat import saving
from tfmulti.devices import group as groups

_Callback = keras.callbacks.Callback


def batch_end(
    original: Original[None], callbacks: keras.callbacks.CallbackList, batch: int, logs: Logs = None
) -> None:
    """Around a `CallbackList`'s `on_train_batch_end` and its two siblings."""
    model = saving.model_of(callbacks)
    ours = model is not None and groups.owner(model) is not None
    unread = ours and not any(_reads(each, original.__name__) for each in callbacks.callbacks)
    original(callbacks, batch, None if unread else logs)


def _reads(callback: keras.callbacks.Callback, hook: str) -> bool:
    if type(callback) is keras.callbacks.ProgbarLogger:
        return bool(callback.verbose == 1 and hook != "on_predict_batch_end")
    return any(
        getattr(getattr(callback, name, None), "__func__", None) is not getattr(_Callback, name)
        for name in (hook, "on_batch_end")
    )
