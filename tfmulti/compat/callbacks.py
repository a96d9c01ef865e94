"""What a callback or a benchmark cannot ask of Keras in public."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfmulti.aliases import Data, Nest
from tfmulti.compat.patching import patches
from tfmulti.compat.patching.hooks import find

# Only Keras's adapters know every kind of data that `fit` takes.
_adapter = find("keras.src.trainers.data_adapters:get_data_adapter")
_ArrayAdapter = find("keras.src.trainers.data_adapters.array_data_adapter:ArrayDataAdapter")
# The split that `fit` makes for `validation_split`.
_split = find("keras.src.trainers.data_adapters.array_slicing:train_validation_split")
_Iterator = find("tensorflow.python.data.ops.iterator_ops:OwnedIterator")


@dataclasses.dataclass(frozen=True)
class Timer:
    """Who is told of the time that a list's callbacks take."""

    now: Callable[[], float]
    took: Callable[[object, str, float], None]  # a callback, its hook's name, and the seconds
    finished: Callable[[str], None]  # all have run this hook


class _TimedList(list[keras.callbacks.Callback]):
    """The callbacks of a `CallbackList`, each of whose hooks is a `for` loop over them."""

    def __init__(self, callbacks: Iterable[keras.callbacks.Callback]) -> None:
        super().__init__(callbacks)
        self.timers: dict[int, Timer] = {}

    def __iter__(self) -> Iterator[keras.callbacks.Callback]:
        frame = inspect.currentframe()
        hook = frame.f_back.f_code.co_name.lstrip("_") if frame and frame.f_back else ""
        return self._timed(hook) if hook.startswith("on_") else super().__iter__()

    def _timed(self, hook: str) -> Iterator[keras.callbacks.Callback]:
        timers = list(self.timers.values())
        for callback in super().__iter__():
            began = timers[0].now()
            yield callback
            seconds = timers[0].now() - began
            for timer in timers:
                timer.took(callback, hook, seconds)
        for timer in timers:
            timer.finished(hook)


def lead(callback: keras.callbacks.Callback, timer: Timer) -> bool:
    """From `set_model`: run first, so that loggers see what this callback adds, and time the rest.

    Keras gives a callback no handle on its list, so that is found among the callers. Returns
    whether it was.
    """
    holder = _caller(lambda own, _: isinstance(own, keras.callbacks.CallbackList)).get("self")
    if holder is None or callback not in holder.callbacks:
        return False
    timed = _TimedList([callback, *(other for other in holder.callbacks if other is not callback)])
    timed.timers = {**getattr(holder.callbacks, "timers", {}), id(callback): timer}
    holder.callbacks = timed
    return True


def data_of_fit(model: keras.Model) -> object:
    """From a callback: the `x` of the model's running `fit`."""
    return _caller(lambda own, name: own is model and name == "fit").get("x")


def _caller(matches: Callable[[object, str], bool]) -> dict[str, Any]:
    """The local names of the nearest method for which `matches(self, its name)`."""
    frame = inspect.currentframe()
    while frame and not matches(frame.f_locals.get("self"), frame.f_code.co_name):
        frame = frame.f_back
    return frame.f_locals if frame else {}


@contextlib.contextmanager
def around_fetches(around: Callable[[], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    """For a while, enter `around()` whenever Python takes an element from a dataset."""
    usual = _Iterator._next_internal

    def fetch(iterator: tf.data.Iterator) -> Nest:
        with around() if tf.executing_eagerly() else contextlib.nullcontext():
            return usual(iterator)

    vars(fetch)["autograph_info__"] = None
    with patches.replaced("OwnedIterator._next_internal", fetch):
        yield


def as_dataset(
    x: Data, validation_split: float = 0.0, **arguments: object
) -> tuple[tf.data.Dataset, bool]:
    """The batches that `fit` would make of its arguments, and whether those were arrays."""
    if validation_split:
        whole = (x, arguments.get("y"), arguments.get("sample_weight"))
        x, arguments["y"], arguments["sample_weight"] = _split(whole, validation_split)[0]
    with tf.device("CPU:0"):
        adapter = _adapter(x, **arguments)
        return adapter.get_tf_dataset(), isinstance(adapter, _ArrayAdapter)
