"""Leave a step's results on the devices unless a callback looks at them.

Keras copies every log to the host after each batch, and the next step starts only after that.
"""

import keras

from tfmulti.aliases import Logs

_Callback = keras.callbacks.Callback


def if_read(logs: Logs, callbacks: keras.callbacks.CallbackList, hook: str) -> Logs:
    """The logs to give `on_train_batch_end` or one of its two siblings."""
    return logs if any(_reads(callback, hook) for callback in callbacks.callbacks) else None


def _reads(callback: keras.callbacks.Callback, hook: str) -> bool:
    if type(callback) is keras.callbacks.ProgbarLogger:
        return bool(callback.verbose == 1 and hook != "on_predict_batch_end")
    return any(
        getattr(getattr(callback, name, None), "__func__", None) is not getattr(_Callback, name)
        for name in (hook, "on_batch_end")
    )
