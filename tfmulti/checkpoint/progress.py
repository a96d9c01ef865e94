"""How far a `fit` with a backup has got, and how it gets there again."""

import tempfile
from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf

from tfmulti.aliases import Logs, Nest
from tfmulti.checkpoint.state import Running, State
from tfmulti.compat import saving as compat
from tfmulti.devices import mirroring
from tfmulti.devices.group import Group
from tfmulti.input.batches import Batch
from tfmulti.input.epochs import Epochs
from tfmulti.log import logger
from tfmulti.training import trainer


class Progress:
    """Follows the callbacks of one `fit`, so that a backup can be taken between any two steps."""

    def __init__(
        self,
        group: Group,
        model: keras.Model,
        backups: Sequence[keras.callbacks.BackupAndRestore],
        data: Epochs,
    ) -> None:
        self.group, self.model, self.backups, self._data = group, model, backups, data
        self.within_epoch = self.has_trained = self.ended = False
        self.on_replay: Callable[[], None] = lambda: None
        self.folder = tempfile.TemporaryDirectory(prefix="tfmulti-")  # for a copy of the backup
        self._epoch = 0
        self._logs: Mapping[str, Nest] | None = None
        self._before_validation: Running | None = None
        self._resumed: tuple[State, str] | None = None
        data.expect_backups()

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for backup in self.backups:
            compat.note_epoch(backup, epoch)

    def end_step(self, logs: Logs) -> None:
        self._data.count_step()
        self._logs, self._before_validation = logs, None
        self.within_epoch = self.has_trained = True

    def begin_validation(self) -> None:
        """Keep the metrics and seeds, which validation changes. A resumed run validates again."""
        self._before_validation = Running.of(self.model)

    def end_epoch(self, logs: Logs) -> None:
        if logs is not None and self._logs and not self.has_trained:  # resumed after its last step
            validation = dict(logs)
            logs.clear()
            logs.update({**self._logs, **validation})
        self._epoch += 1
        self._logs = self._before_validation = None
        self.within_epoch, self.has_trained = False, True

    def state(self) -> State:
        """What a backup holds now."""
        position = self._data.position(within_epoch=self.within_epoch)
        running = self._before_validation or Running.of(self.model)
        logs = (
            compat.plain_logs(self._logs or self.model.get_metrics_result())
            if position.step
            else {}
        )
        return State(self._epoch, position, running, logs, self.ended)

    def where(self) -> str:
        """The place in training, in words."""
        step = self._data.position(within_epoch=self.within_epoch).step
        return describe(self._epoch, step)

    def resume(self, state: State, weights: str) -> None:
        """Go on from `state`, whose `weights` were loaded and stay readable."""
        self._epoch, self._resumed = state.epoch, (state, weights)
        self._data.resume(state.data, self)

    def replayed(self) -> None:
        self.on_replay()

    def arrived(self, step: int, sample: Callable[[], Batch | Nest]) -> None:
        """Load what did not exist when training began, or what the epoch's start has changed."""
        if not self._resumed:
            return
        (state, weights), self._resumed, model = self._resumed, None, self.model
        # Metrics, and the optimizers of a `train_step` of the user's, are built by the first step.
        unbuilt = [each for each in mirroring.optimizers_of(model) if not each.built]
        if not step and not unbuilt:
            return
        # A schedule must act once on an epoch: before the backup if that is inside it, or else now.
        kept = [] if step else [(each, each.numpy()) for each in _built_state(model)]
        if (unbuilt or not state.running.fits_metrics(model)) and (batch := sample()) is not None:
            _build(self.group, model, batch)
        model.load_weights(weights)
        for variable, value in kept:
            variable.assign(value)
        state.running.set_seeds(self.group, model)
        model.reset_metrics()
        if step:
            self._logs, self.within_epoch = state.logs, True
            if state.running.fits_metrics(model):
                state.running.set_metrics(model)
            elif state.running.metrics and not self.group.worker:
                logger.warning(
                    "The metrics have changed since the backup, so this epoch's cover only the "
                    "steps from here on."
                )


def describe(epoch: int, step: int) -> str:
    """A place in training, where `epoch` epochs and then `step` steps are done."""
    return f"after step {step} of epoch {epoch + 1}" if step else f"after epoch {epoch}"


def _built_state(model: keras.Model) -> list[keras.Variable]:
    built = (each for each in mirroring.optimizers_of(model) if each.built)
    return [*model.weights, *(variable for each in built for variable in each.variables)]


def _build(group: Group, model: keras.Model, batch: Batch | Nest) -> None:
    """Make the variables that the first step would, from a `Batch` or the spec of one.

    The step is traced and not run, unless it is eager. The caller then undoes what it did.
    """
    if model.run_eagerly or tf.config.functions_run_eagerly():
        if isinstance(batch, Batch):
            model.train_function(iter([batch]))
    elif group.replicas > 1:
        function = model.train_function
        if not isinstance(function, trainer.Mirrored):
            function = trainer.Mirrored(group, model, "train")
        function.program.summary(batch)
    else:
        transform = batch.transform if isinstance(batch, Batch) else None
        element = batch.form.fill(batch.parts[0]) if isinstance(batch, Batch) else batch

        def step(element: Nest) -> None:
            model.train_step(transform(element, 0) if transform else element)

        tf.function(step).get_concrete_function(element)
