"""`tfmulti.broadcast()`."""

import pickle

from tfmulti.aliases import T
from tfmulti.errors import Error
from tfmulti.hardware.clusters import cluster as clusters
from tfmulti.multiworker import peers
from tfmulti.runtime import deferred
from tfmulti.runtime.scope import open_group

_PURPOSE = "tfmulti.broadcast()"


def broadcast(value: T) -> T:
    """The chief's `value`, on every worker. All must call it, and all wait for it.

    In a job of one process it returns its argument. A worker that has opened no scope yet joins
    the others here, as an empty `with tfmulti.scope():` would.

    Args:
        value: Anything that `pickle` takes. What the other workers pass is ignored.

    Raises:
        tfmulti.Error: The chief's value cannot be pickled, or a worker has made another call.

    Example:
        >>> import time
        >>> import tfmulti
        >>> folder = tfmulti.broadcast(time.strftime("run-%H%M%S"))
    """
    if not peers.is_connected():
        if not clusters.is_worker():
            return value
        _join()
    others, data, refusal = peers.program(), b"", None
    try:
        # Whoever may send this may also run code through TensorFlow's port.
        data = b"" if others.worker else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # an object's own `__reduce__` may raise anything
        refusal = f"{type(value).__name__} cannot be pickled: {error}"
    if refusal := others.exchange(_PURPOSE, refusal)[0]:
        raise Error(f"The chief's {refusal}. Pass {_PURPOSE} plain values, such as an id.")
    data = others.share(_PURPOSE, data)
    return pickle.loads(data) if others.worker else value


def _join() -> None:
    deferred.start()
    if not peers.is_connected():
        open_group()
