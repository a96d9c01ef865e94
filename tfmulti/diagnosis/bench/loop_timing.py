"""Time a script's own loop of `tfmulti.step` calls, and then the same calls on replayed batches."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

import tensorflow as tf

from tfmulti.compat.graph import reading
from tfmulti.diagnosis.bench.windows import OtherPrograms, Windows
from tfmulti.diagnosis.child import tell
from tfmulti.errors import Error
from tfmulti.input.batches import examples_in
from tfmulti.input.stopwatch import Stopwatch
from tfmulti.runtime import scope
from tfmulti.training.watchers import Watched, Watcher

Result = TypeVar("Result")
_Replay = Callable[[], object]


@dataclasses.dataclass(frozen=True)
class _Training:
    """The first step that takes a gradient. Its examples are the ones that count."""

    step: Watched
    batch_size: int
    others: OtherPrograms


class LoopTimer(Watcher):
    def __init__(
        self, windows: Windows, batch_sizes: Sequence[int], end: Callable[[], NoReturn]
    ) -> None:
        """`end` is called once the loop has run long enough."""
        self._windows, self._batch_sizes, self._end = windows, batch_sizes, end
        self._watch = Stopwatch()
        self._training: _Training | None = None
        self._firsts: dict[Watched, dict[int, _Replay]] = collections.defaultdict(dict)  # by size
        self._replays: dict[int, list[_Replay]] = collections.defaultdict(list)  # by window

    @property
    def has_trained(self) -> bool:
        return self._training is not None

    def before_scope(self) -> None:
        """A script with no scope gets one, and its steps then move the layers that they call."""
        tell(unscoped=True)
        with scope.scope():
            pass

    def run(self, step: Watched, batch: object, call: Callable[[], Result]) -> Result:
        result, size = call(), examples_in(batch)
        if self._training is None:
            if not _takes_gradients(step):
                return result
            self._training = _Training(step, size, OtherPrograms())
        tf.test.experimental.sync_devices()
        self._watch.count(size, step)
        lap, firsts, window = self._watch.end(), self._firsts[step], len(self._windows.full)
        if lap.first_times:
            firsts[size] = call
        if step is not self._training.step:
            lap.batches = lap.examples = 0
        if self._windows.add(lap):
            self._replays[window].append(firsts[min(firsts, key=lambda known: abs(known - size))])
        if self._windows.is_done:
            self._end()
        return result

    def measure(self) -> None:
        """Tell the parent the result."""
        windows = [window for window in (*self._windows.full, self._windows.open) if window.batches]
        if self._training is None or not windows:
            raise Error(
                f"The script's loop ended after {self._windows.calls} steps, which is too few to "
                "time. Give it more epochs."
            )
        size = self._training.batch_size
        tell(batch_size=size, batch_sizes=sorted({size, *self._batch_sizes}), loop=True)
        for other in sorted(set(self._batch_sizes) - {size}):
            reason = "a hand-written loop sets its own batch size"
            tell(skipped={"batch_size": other, "reason": reason})
        point = {
            "real": [window.examples_per_second for window in windows],
            "replayed": [window.examples / self._replay(i) for i, window in enumerate(windows)],
            "others": self._training.others.share(),
        }
        tell(point={"batch_size": size, **point})

    def _replay(self, window: int) -> float:
        self._watch.begin()
        for call in self._replays[window]:
            call()
            tf.test.experimental.sync_devices()
        seconds = self._watch.end().stepping
        tell(alive=True)
        return seconds


def _takes_gradients(step: Watched) -> bool:
    """A step that runs eagerly has no trace to tell by, and counts."""
    ops = (op for trace in step.functions for op in reading.operations(trace.graph))
    return not step.functions or any(map(reading.is_backward, ops))
