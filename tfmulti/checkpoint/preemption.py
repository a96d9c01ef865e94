"""On SIGTERM or SIGUSR1, all workers stop after the same step, back up and exit.

This applies only where a model of a scope trains with a `BackupAndRestore`.
"""

import contextlib
import dataclasses
import math
import signal
import time
from collections.abc import Iterator
from typing import NoReturn

import keras
from keras.callbacks import CallbackList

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
# `preempted` never asks, and so may answer a call late. The end of a `fit` has no later call.
_SECONDS, _MOST_STEPS = 0.1, 20


class FitWatch:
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
        if after_step:
            self._steps += 1
            if self._steps < self._interval:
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

    def begin_epoch(self, epoch: int) -> None:
        self.progress.begin_epoch(epoch)
        if self.progress.has_trained:
            self.check()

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
    watch: FitWatch | None = None  # set once training begins with a backup


@contextlib.contextmanager
def fitting(model: keras.Model, initial_epoch: int) -> Iterator[None]:
    """Around `fit`. The signals get their handlers back, however it ends."""
    state = model_state.of(model)
    if state.find(_Fitting):
        yield
        return
    running = state.put(_Fitting(initial_epoch))
    try:
        yield
        if running.watch:
            backups.finish(running.watch.progress.backups)
    finally:
        state.remove(_Fitting)
        if watch := running.watch:
            backups.untrack(watch.progress)
            watch.notices.release()


@contextlib.contextmanager
def beginning(callbacks: CallbackList) -> Iterator[None]:
    """Around `on_train_begin`. If the callbacks hold a backup, a watch begins."""
    model, running = compat.model_of(callbacks), _fitting(callbacks)
    group = groups.owner(model) if running else None
    listed = backups.listed_in(callbacks)
    data = epochs.of_training(model) if group and listed else None
    if not running or not group or not data or running.watch:
        yield
        return
    compat.call_in_order(callbacks)
    progress = Progress(group, model, listed, data, running.initial_epoch)
    watch = running.watch = FitWatch(callbacks, progress)
    progress.on_replay = watch.check_while_resuming
    backups.track(progress)
    watch.notices.hold()
    yield
    watch.notices.hold()  # a callback may have set a handler
    progress.load_before_epoch(callbacks.params.get("epochs", 0))


def watch_of(callbacks: CallbackList) -> FitWatch | None:
    """The watch of the running `fit`, if these are its callbacks."""
    running = _fitting(callbacks)
    watch = running.watch if running else None
    return watch if watch and watch.callbacks is callbacks else None


def _fitting(callbacks: CallbackList) -> _Fitting | None:
    model = compat.model_of(callbacks)
    return None if model is None else model_state.of(model).find(_Fitting)
