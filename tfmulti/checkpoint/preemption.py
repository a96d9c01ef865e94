"""On SIGTERM or SIGUSR1, all workers stop after the same step, back up and exit.

These are the hooks around `fit` and its callbacks. They act only where a model of a scope trains
with a `BackupAndRestore`, and they also keep its `Progress` up to date.
"""

import dataclasses
import math
import signal
import time
from typing import NoReturn, cast

import keras
from keras.callbacks import CallbackList

from tfmulti.aliases import Logs, Original, T
from tfmulti.checkpoint import backup as backups
from tfmulti.checkpoint.progress import Progress
from tfmulti.checkpoint.signals import Notices
from tfmulti.compat import saving as compat
from tfmulti.devices import group as groups
from tfmulti.devices import model_state
from tfmulti.input import epochs
from tfmulti.log import logger
from tfmulti.multiworker import peers

# Workers ask each other for signals this often, since asking after every quick step would slow it.
_SECONDS, _MOST_STEPS = 0.1, 20


class _Watch:
    """One `fit`'s watch for a signal."""

    def __init__(self, callbacks: CallbackList, progress: Progress) -> None:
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
        """Exit if there was a signal. The backup that is being resumed is still the latest."""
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


@dataclasses.dataclass
class _Fitting:
    """The part of a model's state that exists while the model is inside `fit`."""

    initial_epoch: int
    watch: _Watch | None = None  # set once training begins with a backup


def fit(original: Original[T], model: keras.Model, *args: object, **kwargs: object) -> T:
    """Give the signals their handlers back, however `fit` ends."""
    state = model_state.of(model)
    if state.find(_Fitting):
        return original(model, *args, **kwargs)
    fitting = state.put(_Fitting(int(cast(int, kwargs.get("initial_epoch", 0)))))
    try:
        history = original(model, *args, **kwargs)
        if fitting.watch:
            backups.finish(fitting.watch.progress.backups)
        return history
    finally:
        state.remove(_Fitting)
        if watch := fitting.watch:
            backups.untrack(watch.progress)
            watch.notices.release()


def train_begin(
    original: Original[None], callbacks: CallbackList, *args: object, **kwargs: object
) -> None:
    model, fitting = compat.model_of(callbacks), _fitting(callbacks)
    group = groups.owner(model) if fitting else None
    listed = [each for each in callbacks.callbacks if isinstance(each, backups.Backup)]
    data = epochs.of_training(model) if group and listed else None
    if not fitting or not group or not data or fitting.watch:
        original(callbacks, *args, **kwargs)
        return
    compat.call_in_order(callbacks)
    progress = Progress(group, model, listed, data, fitting.initial_epoch)
    watch = fitting.watch = _Watch(callbacks, progress)
    progress.on_replay = watch.check_while_resuming
    backups.track(progress)
    watch.notices.hold()
    original(callbacks, *args, **kwargs)
    watch.notices.hold()  # a callback may have set a handler
    progress.load_before_epoch(callbacks.params.get("epochs", 0))


def epoch_begin(
    original: Original[None], callbacks: CallbackList, epoch: int, *args: object, **kwargs: object
) -> None:
    if watch := _watch(callbacks):
        watch.progress.begin_epoch(epoch)
        if watch.progress.has_trained:
            watch.check()
    original(callbacks, epoch, *args, **kwargs)


def batch_end(
    original: Original[None], callbacks: CallbackList, batch: int, logs: Logs = None
) -> None:
    if watch := _watch(callbacks):
        watch.progress.end_step(logs)
    original(callbacks, batch, logs)
    if watch:
        backups.amend(callbacks, "on_train_batch_end", "on_batch_end")
        watch.check(after_step=True)


def test_begin(
    original: Original[None], callbacks: CallbackList, *args: object, **kwargs: object
) -> None:
    if watch := _watch(callbacks):
        watch.progress.begin_validation()
    original(callbacks, *args, **kwargs)


def test_batch_end(
    original: Original[None], callbacks: CallbackList, *args: object, **kwargs: object
) -> None:
    """Validation is cut short and not left, since its callbacks may have swapped the weights."""
    original(callbacks, *args, **kwargs)
    if (watch := _watch(callbacks)) and watch.signal(after_step=True):
        watch.progress.model.stop_evaluating = True


def epoch_end(
    original: Original[None], callbacks: CallbackList, epoch: int, logs: Logs = None
) -> None:
    if watch := _watch(callbacks):
        watch.check()
        watch.progress.end_epoch(logs)
    original(callbacks, epoch, logs)
    if watch:
        backups.amend(callbacks, "on_epoch_end")


def train_end(
    original: Original[None], callbacks: CallbackList, *args: object, **kwargs: object
) -> None:
    """Check again afterwards: the backup is then deleted, and the model is not yet saved."""
    if watch := _watch(callbacks):
        watch.progress.ended = True
        watch.check()
    original(callbacks, *args, **kwargs)
    if watch:
        watch.check()


def _fitting(callbacks: CallbackList) -> _Fitting | None:
    model = compat.model_of(callbacks)
    return None if model is None else model_state.of(model).find(_Fitting)


def _watch(callbacks: CallbackList) -> _Watch | None:
    fitting = _fitting(callbacks)
    watch = fitting.watch if fitting else None
    return watch if watch and watch.callbacks is callbacks else None
