"""What happens around the callbacks of a scope's model: backups, signals and the other workers."""

import functools
from typing import cast

import keras
from keras.callbacks import CallbackList

from tfmulti.aliases import Logs, Original
from tfmulti.checkpoint import backup, preemption
from tfmulti.compat import saving
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.multiworker import agreement
from tfmulti.training import drift, traffic
from tfmulti.training.hooks.logs import if_read


def set_model(original: Original[None], callbacks: CallbackList, model: keras.Model) -> None:
    if isinstance(model, keras.Model) and groups.owner(model):
        extend(callbacks)
        backup.arrange(callbacks, model)
    original(callbacks, model)


def extend(callbacks: CallbackList) -> None:
    """Give a list the methods below. Those of the user's own subclass still come first."""
    if not isinstance(callbacks, _InScope):
        callbacks.__class__ = _extended(cast(type, type(callbacks)))


@functools.cache
def _extended(kind: type) -> type:
    return _InScope if kind is CallbackList else type(kind.__name__, (kind, _InScope), {})


class _InScope(CallbackList):
    _decides_by_batch = False  # some worker has a callback that may stop or change the rate there

    def on_train_begin(self, logs: Logs = None) -> None:
        with preemption.beginning(self):
            super().on_train_begin(logs)
        if group := self._group_of_workers():
            self._decides_by_batch = agreement.acts_on_batches(self)
            agreement.begin(group, self.model, "fit")  # a callback may have loaded weights

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if watch := preemption.watch_of(self):
            watch.begin_epoch(epoch)
        super().on_epoch_begin(epoch, logs)
        self._decide("on_epoch_begin")

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        logs = if_read(logs, self, "on_train_batch_end")
        if watch := preemption.watch_of(self):
            watch.progress.end_step(logs)
        super().on_train_batch_end(batch, logs)
        if watch:
            backup.amend(self, "on_train_batch_end", "on_batch_end")
            watch.check(after_step=True)
        if self._decides_by_batch:
            self._decide("on_train_batch_end")

    def on_test_begin(self, logs: Logs = None) -> None:
        if watch := preemption.watch_of(self):
            watch.progress.begin_validation()
        super().on_test_begin(logs)

    def on_test_batch_end(self, batch: int, logs: Logs = None) -> None:
        super().on_test_batch_end(batch, if_read(logs, self, "on_test_batch_end"))
        if (watch := preemption.watch_of(self)) and watch.signal(after_step=True):
            # Validation is cut short and not left: its callbacks may have swapped the weights.
            self.model.stop_evaluating = True

    def on_predict_batch_end(self, batch: int, logs: Logs = None) -> None:
        super().on_predict_batch_end(batch, if_read(logs, self, "on_predict_batch_end"))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if group := self._group():
            drift.after_epoch(group, self.model)
        if watch := preemption.watch_of(self):
            watch.check()
            watch.progress.end_epoch(logs)
        super().on_epoch_end(epoch, logs)
        if watch:
            backup.amend(self, "on_epoch_end")
        self._decide("on_epoch_end")

    def on_train_end(self, logs: Logs = None) -> None:
        if watch := preemption.watch_of(self):
            watch.progress.ended = True
            watch.check()
        if group := self._group():
            traffic.time_for_listeners(group, self)
        super().on_train_end(logs)
        if watch:  # the backup is deleted by now, and the script has yet to save the model
            watch.check()
        self._decide("on_train_end")

    def _group(self) -> Group | None:
        model = saving.model_of(self)
        return groups.owner(model) if model else None

    def _group_of_workers(self) -> Group | None:
        group = self._group()
        return group if group and group.workers > 1 else None

    def _decide(self, moment: str) -> None:
        if self._group_of_workers():
            agreement.decide(self.model, moment)
