"""On SIGTERM or SIGUSR1, all workers stop after the same step, back up and exit.

These are the hooks around `fit` and its callbacks. They act only where a model of a scope trains
with a `BackupAndRestore`, and they also keep its `Progress` up to date.
"""

import math
import signal
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import keras

from tfmulti.checkpoint import backup as backups
from tfmulti.checkpoint.progress import Progress
from tfmulti.checkpoint.signals import Notices
from tfmulti.compat import saving as compat
from tfmulti.devices import group as groups
from tfmulti.input import epochs
from tfmulti.log import logger
from tfmulti.multiworker import peers

Original = Callable[..., Any]

# Workers ask each other for signals this often, since asking after every quick step would slow it.
_SECONDS, _MOST_STEPS = 0.1, 20


class _Watch:
    """One `fit`'s watch for a signal."""

    def __init__(self, callbacks: keras.callbacks.CallbackList, progress: Progress) -> None:
        self.callbacks, self.progress = callbacks, progress
        self.notices = Notices()
        self._agreed = 0
        self._steps = self._interval = 1
        self._asked_at = time.monotonic()

    def signal(self, *, after_step: bool = False) -> int:
        """The signal that any worker has received, or 0. All get the same answer.

        An epoch that a callback has stopped is finished first, which takes no further step.
        """
        if self._agreed:
            return self._agreed
        model = self.progress.model
        stops = bool(model.stop_training) and self.progress.within_epoch
        if self.progress.group.workers == 1:
            self._agreed = 0 if stops else self.notices.first
            return self._agreed
        self._steps += after_step
        if after_step and self._steps < self._interval:
            return 0
        now = time.monotonic()
        fitting = math.ceil(self._steps * _SECONDS / max(now - self._asked_at, 1e-6))
        own = [self.notices.first, stops, min(max(fitting, 1), _MOST_STEPS)]
        numbers, stopping, intervals = zip(
            *peers.program().exchange("a step's end", own), strict=True
        )
        self._steps, self._asked_at, self._interval = 0, now, intervals[0]
        self._agreed = 0 if any(stopping) else next(filter(None, numbers), 0)
        return self._agreed

    def check(self, *, after_step: bool = False) -> None:
        """Back up and exit, if there was a signal."""
        if number := self.signal(after_step=after_step):
            self._back_up(number)
            self._exit(number)

    def check_while_resuming(self) -> None:
        """Likewise while the backup is still the latest state."""
        if number := self.signal(after_step=True):
            self._exit(number)

    def _back_up(self, number: int) -> None:
        progress = self.progress
        for backup in progress.backups:
            backups.write(backup)
        if not progress.group.worker:
            logger.warning(
                "Stopped by %s %s. Run the program again to resume from %s.",
                signal.Signals(number).name,
                progress.where(),
                progress.backups[0].backup_dir,
            )

    def _exit(self, number: int) -> NoReturn:
        # A launcher may end all workers once one has exited, so none does before the chief is done.
        peers.from_chief(self.progress.group, "the backup before a pre-emption", None)
        self.notices.answer()
        raise SystemExit(128 + number)


# The models that are inside `fit`. The entry is a watch once training begins with a backup.
_fitting: weakref.WeakKeyDictionary[keras.Model, _Watch | None] = weakref.WeakKeyDictionary()


def fit(original: Original, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    """However `fit` ends, the signals get their handlers back."""
    if model in _fitting:
        return original(model, *args, **kwargs)
    _fitting[model] = None
    try:
        return original(model, *args, **kwargs)
    finally:
        if watch := _fitting.pop(model):
            backups.untrack(watch.progress)
            watch.notices.release()


def train_begin(original: Original, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    model = compat.model_of(callbacks)
    group = groups.owner(model) if model is not None and model in _fitting else None
    listed = [each for each in callbacks.callbacks if isinstance(each, backups.Backup)]
    data = epochs.of_training(model) if group and listed else None
    if not group or not data or _fitting[model]:
        original(callbacks, *args, **kwargs)
        return
    compat.call_in_order(callbacks)
    progress = Progress(group, model, listed, data)
    watch = _fitting[model] = _Watch(callbacks, progress)
    progress.on_replay = watch.check_while_resuming
    backups.track(progress)
    watch.notices.hold()
    original(callbacks, *args, **kwargs)
    watch.notices.hold()  # a callback may have set a handler


def epoch_begin(original: Original, callbacks: Any, epoch: int, *args: Any, **kwargs: Any) -> None:
    if watch := _watch(callbacks):
        watch.progress.begin_epoch(epoch)
        if watch.progress.has_trained:
            watch.check()
    original(callbacks, epoch, *args, **kwargs)


def batch_end(original: Original, callbacks: Any, batch: int, logs: Any = None) -> None:
    if watch := _watch(callbacks):
        watch.progress.end_step(logs)
    original(callbacks, batch, logs)
    if watch:
        watch.check(after_step=True)


def test_begin(original: Original, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    if watch := _watch(callbacks):
        watch.progress.begin_validation()
    original(callbacks, *args, **kwargs)


def test_batch_end(original: Original, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    """Validation is cut short and not left, since its callbacks may have swapped the weights."""
    original(callbacks, *args, **kwargs)
    if (watch := _watch(callbacks)) and watch.signal(after_step=True):
        watch.progress.model.stop_evaluating = True


def epoch_end(original: Original, callbacks: Any, epoch: int, logs: Any = None) -> None:
    if watch := _watch(callbacks):
        watch.check()
        watch.progress.end_epoch(logs)
    original(callbacks, epoch, logs)


def train_end(original: Original, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    """The callbacks delete the backup, and the script has not yet saved the model."""
    if watch := _watch(callbacks):
        watch.progress.ended = True
        watch.check()
    original(callbacks, *args, **kwargs)
    if watch:
        watch.check()


def _watch(callbacks: Any) -> _Watch | None:
    model = compat.model_of(callbacks)
    watch = _fitting.get(model) if model is not None else None
    return watch if watch and watch.callbacks is callbacks else None
