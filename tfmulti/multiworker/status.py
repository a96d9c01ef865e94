"""What a heartbeat says of a worker, and which states of the workers can never resolve."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Failure(NamedTuple):
    """An exception that has ended a call on one worker."""

    call: int
    name: str
    error: str


class Status(NamedTuple):
    """All workers make the same calls and meet in one order, so their counts can be compared."""

    waiting: bool = False
    leaving: int = 0  # 1 once the others are done, 2 now
    barriers: int = 0
    saves: int = 0  # since the last barrier
    in_step: bool = False  # whether the last barrier is a step, and not a message
    calls: int = 0  # begun so far
    unfinished: Sequence[int] = ()
    failures: Sequence[Failure] = ()  # of calls that some worker has yet to leave
    unsaved: Sequence[tuple[int, int, int, str]] = ()  # barriers, saves, errno and its text

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Status":
        beat = cls(*fields)
        return beat._replace(failures=[Failure(*each) for each in beat.failures])

    def has_left(self, call: int) -> bool:
        return self.calls >= call and call not in self.unfinished


def abandoned(beats: Sequence[Status]) -> tuple[int, Failure] | None:
    """A worker whose call has failed while another waits inside that call."""
    awaited = {call for beat in beats if beat.waiting for call in beat.unfinished}
    failed = ((worker, each) for worker, beat in enumerate(beats) for each in beat.failures)
    return next(((worker, each) for worker, each in failed if each.call in awaited), None)


def crossed(beats: Sequence[Status]) -> tuple[int, int] | None:
    """A worker that waits in a step, and one that waits for a message in its place."""
    waiting = [(worker, beat) for worker, beat in enumerate(beats) if beat.waiting]
    steps = {beat.barriers: worker for worker, beat in waiting if beat.in_step}
    others = ((w, beat) for w, beat in waiting if not beat.in_step and beat.barriers in steps)
    return next(((steps[beat.barriers], worker) for worker, beat in others), None)
