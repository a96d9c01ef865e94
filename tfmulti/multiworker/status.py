"""What a heartbeat says of a worker, and which states of the workers can never resolve."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple


class Leaving(enum.IntEnum):
    """Whether a worker's process is about to end."""

    NO = 0
    WHEN_DONE = 1  # once the others no longer need it
    NOW = 2


class Failure(NamedTuple):
    """An exception that has ended a call on one worker."""

    call: int
    name: str
    error: str


class Status(NamedTuple):
    """What one heartbeat says of a worker.

    All workers make the same calls and reach the same barriers in one order, so their counts can
    be compared. A barrier is a step, or an exchange of messages between the programs.
    """

    waiting: bool = False
    leaving: int = Leaving.NO
    barriers: int = 0
    in_step: bool = False  # whether the last barrier is a step, and not a message
    calls: int = 0  # begun so far
    unfinished: Sequence[int] = ()
    failures: Sequence[Failure] = ()  # of calls that some worker has yet to leave
    failed_steps: int = 0  # on any worker, as far as the last barrier has told
    ended: bool = False  # the program has, though the process may stay for the others
    restores: int = 0  # of a `tf.train.Checkpoint`, since the last exchange
    stalled_at: int | None = None  # the notes that it has heard, while it waits for a further one

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Status":
        status = cls(*fields)
        return status._replace(failures=[Failure(*failure) for failure in status.failures])

    def is_past(self, barriers: int) -> bool:
        """Whether the program has left the stretch that follows so many barriers."""
        return self.ended or self.barriers > barriers

    def has_left(self, call: int) -> bool:
        return self.calls >= call and call not in self.unfinished


def abandoned(statuses: Sequence[Status]) -> tuple[int, Failure] | None:
    """A worker whose call has failed while another waits inside that call."""
    awaited = {call for status in statuses if status.waiting for call in status.unfinished}
    failed = (
        (worker, failure) for worker, status in enumerate(statuses) for failure in status.failures
    )
    return next(((worker, each) for worker, each in failed if each.call in awaited), None)


def crossed(statuses: Sequence[Status]) -> tuple[int, int] | None:
    """A worker that waits in a step, and one that waits for a message in its place."""
    waiting = [(worker, status) for worker, status in enumerate(statuses) if status.waiting]
    steps = {status.barriers: worker for worker, status in waiting if status.in_step}
    others = (
        (w, status) for w, status in waiting if not status.in_step and status.barriers in steps
    )
    return next(((steps[status.barriers], worker) for worker, status in others), None)
