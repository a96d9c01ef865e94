"""Time training in a few consecutive windows, whose spread shows the noise."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import cast

import keras
import psutil
import tensorflow as tf

from tfmulti.aliases import Logs
from tfmulti.compat.patching import patches
from tfmulti.diagnosis.child import tell
from tfmulti.input import stopwatch
from tfmulti.input.stopwatch import Stopwatch, Totals

_WARM_UP = 3  # calls that trace, or that drain what was prefetched meanwhile


class Windows:
    """Each of `repeats` windows has at least so many steps and seconds."""

    def __init__(self, steps: int, repeats: int, seconds: float = 0.2) -> None:
        self._steps, self._repeats, self._seconds = steps, repeats, seconds
        self.calls = 0
        self.full: list[Totals] = []
        self.open = Totals()

    @property
    def is_done(self) -> bool:
        return len(self.full) >= self._repeats

    def add(self, lap: Totals) -> bool:
        """Returns whether this call of a step counts, or is still part of the start."""
        self.calls += 1
        if self.calls <= _WARM_UP or lap.first_times:
            return False
        self.open.add(lap)
        if self.open.batches >= self._steps and self.open.seconds >= self._seconds:
            self.full.append(self.open)
            self.open = Totals()
            tell(alive=True)
        return True


class _Stopper(keras.callbacks.Callback):
    def __init__(self, windows: Windows, batch_size: int) -> None:
        super().__init__()
        self._windows, self._batch_size, self._watch = windows, batch_size, Stopwatch()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        steps = self.model.steps_per_execution
        lap = self._watch.end()
        self._windows.add(
            dataclasses.replace(lap, batches=steps, examples=steps * self._batch_size)
        )
        self.model.stop_training = self._windows.is_done


def of_fit(
    model: keras.Model, data: tf.data.Dataset, batch_size: int, windows: Windows, **options: object
) -> list[float]:
    """Train until the windows are full or the data ends. Returns each one's examples a second."""
    stopper = _Stopper(windows, batch_size)
    usual_fit()(model, data, callbacks=[stopper], shuffle=False, verbose=0, **options)
    return [window.examples_per_second for window in windows.full]


def usual_fit() -> Callable[..., object]:
    """bench replaces `keras.Model.fit`, which inherits this one."""
    return cast(Callable[..., object], patches.current("Trainer.fit"))


class OtherPrograms:
    """The share of the CPU that other programs have had since this was made."""

    def __init__(self) -> None:
        self._began, self._before = stopwatch.now(), _others_seconds()

    def share(self) -> float:
        return (_others_seconds() - self._before) / (stopwatch.now() - self._began)


def _others_seconds() -> float:
    """The time that other programs have had of an average core."""
    own, machine = psutil.Process(), psutil.cpu_times()
    seconds = machine.user + machine.nice + machine.system - sum(own.cpu_times()[:4])
    for loader in own.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            seconds -= sum(loader.cpu_times()[:4])
    return seconds / (psutil.cpu_count() or 1)
