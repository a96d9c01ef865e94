"""Time a script's own loop of `tfmulti.step` calls, and then the same calls on replayed batches."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar
from unittest import mock

import tensorflow as tf

from tfmulti.diagnosis.bench.fit_timing import WARM_UP, WINDOW_SECONDS, others_seconds
from tfmulti.diagnosis.child import tell
from tfmulti.diagnosis.monitor import clock
from tfmulti.diagnosis.monitor.step_timer import MOST_SIZES, examples_in
from tfmulti.errors import Error
from tfmulti.training.step import Step

Result = TypeVar("Result")
Kind = tuple[Step, int]  # a step, and the size of its batch


@dataclasses.dataclass
class _Window:
    """Consecutive calls of the loop."""

    calls: list[Kind] = dataclasses.field(default_factory=list)
    examples: int = 0  # that were trained on
    steps: int = 0
    seconds: float = 0.0


class Stopwatch:
    """A watcher of steps. The first step that takes a gradient is the one whose examples count."""

    def __init__(
        self, steps: int, repeats: int, batch_sizes: Sequence[int], end: Callable[[], NoReturn]
    ) -> None:
        """`end` is called once the loop has run long enough."""
        self._steps, self._repeats, self._batch_sizes, self._end = steps, repeats, batch_sizes, end
        self._training: Kind | None = None
        self._replays: dict[Kind, Callable[[], object]] = {}
        self._windows = [_Window()]
        self._calls = 0
        self._ended = self._began = self._others = 0.0

    @property
    def has_trained(self) -> bool:
        return self._training is not None

    def fetching(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def run(self, step: Step, batch: object, call: Callable[[], Result]) -> Result:
        kind = (step, examples_in(batch))
        if self._training is None:
            taken: list[bool] = []
            noting = _noting(tf.GradientTape.gradient, taken)
            with mock.patch.object(tf.GradientTape, "gradient", noting):
                result = call()
            if not taken:
                return result
            self._training = kind
            self._began, self._others = clock.now(), others_seconds()
        else:
            result = call()
        self._count(kind, call)
        return result

    def measure(self) -> None:
        """Tell the parent the result."""
        windows = [window for window in self._windows if window.steps]
        if self._training is None or not windows:
            raise Error(
                f"The script's loop ended after {self._calls} steps, which is too few to time. "
                "Give it more epochs."
            )
        windows, size = windows[: self._repeats], self._training[1]
        tell(batch_size=size, batch_sizes=sorted({size, *self._batch_sizes}), loop=True)
        for other in sorted(set(self._batch_sizes) - {size}):
            reason = "a hand-written loop sets its own batch size"
            tell(skipped={"batch_size": other, "reason": reason})
        point = {
            "real": [window.examples / window.seconds for window in windows],
            "replayed": [window.examples / self._replay(window) for window in windows],
            "others": (others_seconds() - self._others) / (clock.now() - self._began),
        }
        tell(point={"batch_size": size, **point})

    def _count(self, kind: Kind, call: Callable[[], object]) -> None:
        sizes = [known for known in self._replays if known[0] is kind[0]]
        is_new = kind not in sizes and len(sizes) < MOST_SIZES  # so it may have traced
        if is_new:
            self._replays[kind] = call
        self._calls += 1
        window = self._windows[-1]
        is_timed = self._calls > WARM_UP and not is_new
        trains = is_timed and self._training is not None and kind[0] is self._training[0]
        if is_timed:
            nearest = min(sizes, key=lambda known: abs(known[1] - kind[1]))
            window.calls.append(nearest)
            window.steps += trains
            window.examples += kind[1] * trains
        tf.test.experimental.sync_devices()
        window.seconds += (clock.now() - self._ended) * is_timed
        if window.steps >= self._steps and window.seconds >= WINDOW_SECONDS:
            tell(alive=True)
            if len(self._windows) == self._repeats:
                self._end()
            self._windows.append(_Window())
        self._ended = clock.now()

    def _replay(self, window: _Window) -> float:
        began = clock.now()
        for kind in window.calls:
            self._replays[kind]()
            tf.test.experimental.sync_devices()
        seconds = clock.now() - began
        tell(alive=True)
        return seconds


def _noting(function: Callable[..., Result], calls: list[bool]) -> Callable[..., Result]:
    def noted(*args: object, **kwargs: object) -> Result:
        calls.append(True)
        return function(*args, **kwargs)

    return tf.autograph.experimental.do_not_convert(noted)  # type: ignore[no-any-return]
