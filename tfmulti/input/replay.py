"""Get to a place in the data by going through it as the first run did, without training."""

import itertools
import logging
import sys
from collections.abc import Callable, Iterator

import keras

from tfmulti.compat import epochs as compat
from tfmulti.devices.group import Group
from tfmulti.input.batches import Batch
from tfmulti.input.dataset_passes import Passes
from tfmulti.input.position import Position
from tfmulti.log import logger
from tfmulti.multiworker import peers

_SECONDS_BETWEEN_LINES = 10  # of the progress bar, where it goes to a file


def up_to(
    position: Position,
    group: Group,
    epochs: compat.EpochCounter,
    passes: Passes,
    after_step: Callable[[], None],
    each_batch: Callable[[Batch], None] | None,
) -> Iterator[compat.Step]:
    """Returns the remaining steps of the epoch that `position` is in.

    With `each_batch`, no batch is left out.
    """
    replay = _Replay(position, group, epochs, passes, after_step, each_batch)
    for _ in range(position.finished):
        with epochs.catch_stop_iteration():
            replay.finished_epoch()
    steps = epochs.steps()
    for done in range(0, position.step, epochs.steps_per_execution):
        for *_, iterator in itertools.islice(steps, 1):
            replay.read(iterator, min(epochs.steps_per_execution, position.step - done))
    replay.end()
    if passes.has_strayed(position) and not group.worker:
        logger.warning(
            "The replayed input differs from the first run's, in its order or its random "
            "draws. In another order, this pass over the data repeats some examples and misses "
            "others. Call keras.utils.set_random_seed, or read the data with tfmulti.dataset."
        )
    return steps


class _Replay:
    """Reads every batch, but for those of finished passes that are shown to change nothing."""

    def __init__(
        self,
        position: Position,
        group: Group,
        epochs: compat.EpochCounter,
        passes: Passes,
        after_step: Callable[[], None],
        each_batch: Callable[[Batch], None] | None,
    ) -> None:
        self._position, self._epochs, self._passes = position, epochs, passes
        self._after_step, self._each_batch = after_step, each_batch
        traits = passes.traits
        separate = bool(compat.holds_arrays(epochs) or (traits and traits.has_separate_passes))
        own = [separate, passes.batching[1] is not None, not (traits and traits.caches)]
        everyone = peers.program().exchange("a replay", own) if group.workers > 1 else [own]
        separate, self._is_sized, uncached = map(all, zip(*everyone, strict=True))
        # Where a pass may end inside an epoch, only its length tells where the next one begins.
        can_count = self._is_sized and position.passes is not None
        self._skips = separate and not each_batch and (can_count or not epochs.steps_per_epoch)
        self._reads_first_pass = not (self._is_sized and uncached)
        self._last_read = 0  # the number of a pass
        self._done = 0  # batches, read or skipped
        self._bar: keras.utils.Progbar | None = None
        if not group.worker and (position.finished or position.step):
            self._announce()

    def finished_epoch(self) -> None:
        for *_, iterator in self._epochs.steps():
            if not self._can_skip():
                if not self.read(iterator, self._epochs.steps_per_execution):
                    raise StopIteration
            elif self._is_sized or self._passes.spares < self._position.spares:
                self._done += self._epochs.steps_per_execution
            else:  # as the end of the data did in the first run, so that Keras starts no spare
                raise StopIteration

    def read(self, iterator: compat.PassIterator, batches: int) -> int:
        read = 0
        for batch in itertools.islice(iterator, batches):
            read += 1
            if self._each_batch:
                self._each_batch(batch)
        self._passes.count(read)
        self._last_read = self._passes.started
        if self._bar and (self._bar.target is None or self._done < self._bar.target):
            self._bar.update(self._done)
        self._done += read
        self._after_step()
        return read

    def end(self) -> None:
        if self._bar:
            self._bar.target = self._done or None
            self._bar.update(self._done, finalize=True)

    def _can_skip(self) -> bool:
        number = self._passes.started
        is_finished = not self._epochs.steps_per_epoch or number <= (self._position.passes or 0)
        is_needed = self._last_read != number or (number == 1 and self._reads_first_pass)
        return self._skips and is_finished and not is_needed

    def _announce(self) -> None:
        logger.info("Replaying the input up to that point, without training.")
        if logger.isEnabledFor(logging.INFO):
            length, position = self._epochs.num_batches, self._position
            total = length and position.finished * length + position.step
            interval = 0.05 if sys.stdout.isatty() else _SECONDS_BETWEEN_LINES
            self._bar = keras.utils.Progbar(total, interval=interval, unit_name="batch")
