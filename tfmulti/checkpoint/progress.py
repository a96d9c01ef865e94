"""How far a `fit` with a backup has got, and how it gets there again."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import tensorflow as tf

from tfmulti.aliases import Array, Logs, Nest
from tfmulti.checkpoint import inventory
from tfmulti.checkpoint.loading import Loader
from tfmulti.checkpoint.state import Running, State
from tfmulti.compat import saving as compat
from tfmulti.compat.state import variables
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
        initial_epoch: int,
    ) -> None:
        self.group, self.model, self.backups, self.data = group, model, backups, data
        self.initial_epoch = initial_epoch
        self.within_epoch = self.has_trained = self.ended = False
        self.on_replay: Callable[[], None] = lambda: None
        self.folder = tempfile.TemporaryDirectory(prefix="tfmulti-")  # for a copy of the backup
        self._epoch = 0
        self._logs: Mapping[str, Nest] | None = None
        self._before_validation: Running | None = None
        self._unvalidated: Mapping[str, tf.Tensor] = {}  # the variables that it may change
        self._resumed: tuple[State, Loader] | None = None
        self._is_loaded = True  # false while the backup has variables that the step has yet to show
        self._function = model.train_function  # a `Monitor` is about to wrap it
        if isinstance(self._function, trainer.LoopFunction):
            self._function.watch()
        data.expect_backups()

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for backup in self.backups:
            compat.note_epoch(backup, epoch)

    def end_step(self, logs: Logs) -> None:
        self.data.count_step()
        self._logs, self._before_validation, self._unvalidated = logs, None, {}
        self.within_epoch = self.has_trained = True

    def begin_validation(self) -> None:
        """Keep what validation changes. A resumed run validates again."""
        if self.within_epoch and self._before_validation is None:
            self._before_validation = Running.of(self.model)
            self._unvalidated = inventory.changeable(self._variables())

    def end_epoch(self, logs: Logs) -> None:
        if logs is not None and self._logs and not self.has_trained:  # resumed after its last step
            validation = dict(logs)
            logs.clear()
            logs.update({**self._logs, **validation})
        self._epoch += 1
        self._logs, self._before_validation, self._unvalidated = None, None, {}
        self.within_epoch, self.has_trained = False, True

    def state(self) -> State:
        """What a backup holds now."""
        position = self.data.position(within_epoch=self.within_epoch)
        running = self._before_validation or Running.of(self.model)
        logs = (
            compat.plain_logs(self._logs or self.model.get_metrics_result())
            if position.step
            else {}
        )
        bookmark = self.data.passes.bookmark(position, is_stream=bool(self.data.steps_per_epoch))
        return State(self._epoch, position, running, logs, self.ended, bookmark)

    def values(self) -> Iterator[tuple[str, Array]]:
        """The variables that a backup holds now, one at a time."""
        for name, variable in self._variables().items():
            kept = self._unvalidated.get(name)
            yield name, inventory.value(variable if kept is None else kept)

    def where(self) -> str:
        """The place in training, in words."""
        step = self.data.position(within_epoch=self.within_epoch).step
        return describe(self._epoch, step)

    def resume(self, state: State, loader: Loader, *, is_loaded: bool) -> None:
        """Go on from `state`. The `loader` has begun, and its file stays readable."""
        self._epoch, self._resumed, self._is_loaded = state.epoch, (state, loader), is_loaded
        self.data.passes.offered = state.bookmark
        self.data.resume(state.data, self, has_seeds=state.running.fits_maps(self.model))

    def load_before_epoch(self, epochs: int) -> None:
        """The callbacks of an epoch's start may change any variable, so a backup from before them
        must be loaded by then. So must one that leaves no epoch to run.
        """
        if self._resumed and not self._is_loaded:
            state = self._resumed[0]
            if not state.data.step or state.ended or state.epoch >= epochs:
                self.data.begin_early()

    def replayed(self) -> None:
        self.on_replay()

    def arrived(self, step: int, sample: Callable[[], Batch | Nest]) -> None:
        """Load what did not exist when training began, or what the epoch's start has changed."""
        if not self._resumed:
            return
        (state, loader), self._resumed, model = self._resumed, None, self.model
        if not step and self._is_loaded:
            return
        # Metrics, and the optimizers of a `train_step` of the user's, are built by the first step.
        is_ready = self._is_loaded and state.running.fits_metrics(model)
        if not is_ready and (batch := sample()) is not None:
            self._prepare(batch)
        loader.complete(() if self._is_loaded else self._handles())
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

    def _step(self) -> trainer.LoopFunction | None:
        functions = (self.model.train_function, self._function)
        return next(
            (function for function in functions if isinstance(function, trainer.LoopFunction)), None
        )

    def _handles(self) -> list[tf.Tensor]:
        seeds = {id(copy.handle) for seed in self.data.seeds for copy in variables.copies(seed)}
        handles = step.handles() if (step := self._step()) else []
        return [handle for handle in handles if id(handle) not in seeds]

    def _variables(self) -> dict[str, inventory.Held]:
        return inventory.of(self.model, self._handles())

    def _prepare(self, batch: Batch | Nest) -> None:
        """Make the variables that the first step would, from a `Batch` or the spec of one.

        The step is traced and not run, unless it is eager. The caller then undoes what it did.
        """
        step = self._step()
        if step is None:  # the model makes its own train function
            trainer.Alone(self.model, "train", self._function).prepare(batch)
        elif not step.is_eager:
            step.prepare(batch)
        elif isinstance(batch, Batch):
            step(iter([batch]))


def describe(epoch: int, step: int) -> str:
    """A place in training, where `epoch` epochs and then `step` steps are done."""
    return f"after step {step} of epoch {epoch + 1}" if step else f"after epoch {epoch}"
