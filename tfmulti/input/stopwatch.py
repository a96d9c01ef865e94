"""Divide a loop's time into its steps, their wait for input, and what lies between them."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterator

now = time.perf_counter  # the clock behind every verdict on speed, which a test replaces

# A batch that is ready still takes this long to hand over, and a pipeline this long to start.
_HANDOVER, _START = 0.0005, 0.02
_MOST_SIZES = 8  # of batches, after which a step is not expected to trace for another


@dataclasses.dataclass
class Totals:
    """One call of a step, or the sums over several."""

    batches: float = 0
    examples: float = 0
    waited: float = 0.0
    stepping: float = 0.0  # seconds in the step, with the wait
    between: float = 0.0  # seconds from one call of it to the next
    first_times: int = 0  # batches of a new size, for which the step may have traced

    def add(self, other: "Totals") -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value

    @property
    def seconds(self) -> float:
        return self.stepping + self.between

    @property
    def examples_per_second(self) -> float:
        return self.examples / self.seconds if self.seconds else 0.0

    @property
    def input_wait(self) -> float:
        return min(self.waited / self.seconds, 1.0) if self.seconds else 0.0


class Stopwatch:
    """Call `begin` and `end` around each step. Its batches are fetched in it or before it."""

    def __init__(self) -> None:
        self._lap = Totals()
        self._began: float | None = None
        self._ended: float | None = None
        self._is_fetching = False
        self._sizes: dict[object, set[int]] = collections.defaultdict(set)

    def restart(self) -> None:
        """A new pass over the data begins. The time since the last step belongs to none."""
        self._lap, self._began, self._ended = Totals(), None, None

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """Around the wait for a batch. One inside another counts once."""
        is_outer, self._is_fetching, began = not self._is_fetching, True, now()
        try:
            yield
        finally:
            if is_outer:
                self._is_fetching, seconds = False, now() - began
                allowed = _HANDOVER if self._ended or self._lap.batches else _START
                self._lap.waited += max(seconds - allowed, 0.0)
                self._lap.stepping += seconds if self._began is None else 0.0

    def count(self, examples: int, step: object = None) -> None:
        """The running call has a batch of this size. `step` tells a loop's steps apart."""
        self._lap.batches += 1
        self._lap.examples += examples
        sizes = self._sizes[step]
        if examples not in sizes and len(sizes) < _MOST_SIZES:
            sizes.add(examples)
            self._lap.first_times += 1

    def largest(self, step: object = None) -> int:
        """The size of the step's largest batch."""
        return max(self._sizes[step], default=0)

    def begin(self) -> None:
        self._began = now()

    def end(self) -> Totals:
        """The call that has just ended."""
        lap, ended = self._lap, now()
        lap.stepping += ended - (self._began or ended)
        lap.between = max(ended - (self._ended or ended) - lap.stepping, 0.0)
        self._lap, self._began, self._ended = Totals(), None, ended
        return lap
