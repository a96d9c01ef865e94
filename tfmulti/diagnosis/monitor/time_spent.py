"""Account for all the time of a `fit`: in its steps, around them, and in starting up."""

import collections
import dataclasses
import statistics
from collections.abc import Sequence

import keras

from tfmulti.input import stopwatch
from tfmulti.input.stopwatch import Totals

_SAVERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore)


class Laps:
    """The calls of one step, with those that may have traced kept apart."""

    def __init__(self) -> None:
        self.steady, self.tracing = Totals(), Totals()
        # A batch's seconds without the wait for it, in the last steady calls.
        self.busy: collections.deque[float] = collections.deque(maxlen=1000)

    def add(self, lap: Totals) -> None:
        (self.tracing if lap.first_times else self.steady).add(lap)
        if not lap.first_times:
            self.busy.append((lap.stepping - lap.waited) / lap.batches)

    @property
    def usual(self) -> Totals:
        return self.steady if self.steady.batches else self.tracing


@dataclasses.dataclass(frozen=True)
class Spent:
    """Seconds, of which none is counted twice."""

    waiting: float
    working: float
    startup: float = 0.0  # tracing, compiling and the like, which a longer run does not repeat
    validation: float = 0.0
    checkpoints: float = 0.0
    callbacks: float = 0.0
    between_epochs: float = 0.0
    rest: float = 0.0  # the loop around the steps
    slowest_callback: str | None = None

    @property
    def lasting(self) -> float:
        """All but the start-up."""
        around = self.validation + self.checkpoints + self.callbacks + self.between_epochs
        return self.waiting + self.working + around + self.rest

    @classmethod
    def in_steps(cls, laps: Laps) -> "Spent":
        """A step that traced counts as a usual one, and its further time as start-up."""
        usual, steady, tracing = laps.usual, laps.steady, laps.tracing
        whole = steady.stepping + tracing.stepping
        seconds = min(usual.stepping * (steady.batches + tracing.batches) / usual.batches, whole)
        waiting = seconds * min(usual.waited / usual.stepping, 1.0) if usual.stepping else 0.0
        return cls(waiting, seconds - waiting, startup=whole - seconds)


class Timesheet:
    """The time of one `fit` outside its training steps."""

    def __init__(self) -> None:
        self._began = stopwatch.now()
        self._in_callbacks = 0.0
        self._in_savers = 0.0
        self._hooks: collections.Counter[str] = collections.Counter()
        self._validations: list[float] = []
        self._marks: list[float] = []  # the starts of the first validation's batches, and its end
        self._validating: float | None = None
        self._edges: list[float] = []  # for each epoch, before its first step and after its last
        self._idle_since: float | None = None

    def callback(self, callback: object, hook: str, seconds: float) -> None:
        self._in_callbacks += seconds
        if isinstance(callback, _SAVERS):
            self._in_savers += seconds
        else:
            self._hooks[f"{type(callback).__name__}.{hook}"] += seconds  # type: ignore[assignment]

    def leave_out(self, seconds: float) -> None:
        """This much time has just gone into the monitor's own timings."""
        self._began += seconds

    def begin_epoch(self) -> None:
        self._edges.append(0.0)
        self._idle_since = self._now()

    def begin_step(self, *, is_first: bool) -> None:
        if is_first:
            self._close_edge()
        self._idle_since = None

    def end_step(self) -> None:
        self._idle_since = self._now()

    def end_epoch(self) -> None:
        self._close_edge()

    def begin_validation(self) -> None:
        self._validating = self._now()

    def begin_validation_step(self) -> None:
        if not self._validations:
            self._marks.append(self._now())

    def end_validation(self) -> None:
        if self._validating is not None:
            self.begin_validation_step()
            self._validations.append(self._now() - self._validating)
            if self._idle_since is not None:
                self._idle_since += self._validations[-1]
            self._validating = None

    def spent(self, laps: Laps) -> Spent:
        """Up to now, with these training steps."""
        steps = Spent.in_steps(laps)
        batches = [end - start for start, end in zip(self._marks, self._marks[1:], strict=False)]
        usual = statistics.median(batches) * len(batches) if len(batches) > 2 else 0.0
        validation = _warmed(self._validations, usual, steps.startup)
        edges = _warmed(self._edges, 0.0, steps.startup)
        around = sum(self._validations) + sum(self._edges)
        stepping = laps.steady.stepping + laps.tracing.stepping
        return dataclasses.replace(
            steps,
            startup=steps.startup + around - validation - edges,
            validation=validation,
            checkpoints=self._in_savers,
            callbacks=max(self._in_callbacks - self._in_savers, 0.0),
            between_epochs=edges,
            rest=max(self._now() - self._began - stepping - around, 0.0),
            slowest_callback=next((name for name, _ in self._hooks.most_common(1)), None),
        )

    def _now(self) -> float:
        """A clock that stands still during callbacks."""
        return stopwatch.now() - self._in_callbacks

    def _close_edge(self) -> None:
        if self._edges and self._idle_since is not None:
            self._edges[-1] += self._now() - self._idle_since
        self._idle_since = None


def _warmed(repeats: Sequence[float], usual: float, most: float) -> float:
    """The sum of `repeats`, less what the first took for tracing and the like.

    That is its excess over the later ones. With none, it is its excess over `usual`, up to `most`:
    nothing takes longer to start than the training step.
    """
    first, *later = repeats or [0.0]
    return sum(later) + min(first, max(later) if later else max(usual, first - most))
