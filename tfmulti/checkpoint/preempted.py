"""`tfmulti.preempted()`: a scheduler's signal, for a loop of the user's own."""

import atexit
import contextlib
import signal

import tensorflow as tf

from tfmulti.checkpoint.signals import Notices
from tfmulti.errors import Error
from tfmulti.hardware.clusters import cluster as clusters
from tfmulti.log import logger
from tfmulti.multiworker import peers


class _Watch:
    """This process's watch for a signal, from the first question until Python ends."""

    def __init__(self) -> None:
        self.notices = Notices()
        self.agreed = 0

    def signal(self) -> int:
        """The signal that any worker has received, or 0. All get the same answer."""
        self._hold()
        if not self.agreed:
            self.agreed = self._of_any_worker()
            if self.agreed and clusters.is_chief():
                logger.info("Got %s, so preempted() is true.", signal.Signals(self.agreed).name)
        return self.agreed

    def _hold(self) -> None:
        was_holding = self.notices.is_holding
        self.notices.hold()  # each time, since the program may have set a handler
        if not self.notices.is_holding:
            raise Error(
                "Only the main thread can watch for signals. Call tfmulti.preempted() there once, "
                "before this thread does."
            )
        if not was_holding:
            atexit.register(self._answer)

    def _of_any_worker(self) -> int:
        own = self.notices.first
        if not peers.is_connected():  # a worker tells the others once its first scope is open
            return 0 if own and clusters.is_worker() else own
        number = peers.stopping().signal(own)
        if number:  # a launcher may end all workers once one has exited, while the chief saves
            peers.program().watch.leave_together(always=True)
        return number

    def _answer(self) -> None:
        """The user's handlers run last, since one that exits would cost the checkpoint."""
        with contextlib.suppress(SystemExit):
            self.notices.answer()


_watch = _Watch()


def preempted() -> bool:
    """Whether a scheduler has announced the end of the job, with SIGTERM or SIGUSR1.

    From the first call on, these signals no longer end the process: the loop must save and stop.
    With several workers it turns true on all of them at the same call, whichever got the signal,
    so all must call it at the same places. It then stays true. Until a signal comes, it
    neither waits nor communicates.

    Example:
        >>> import tfmulti
        >>> steps = 0
        >>> while steps < 3 and not tfmulti.preempted():
        ...     steps += 1
        >>> steps
        3
    """
    if tf.inside_function():
        raise Error(
            "tfmulti.preempted() was called in a step or a tf.function, whose Python runs only "
            "once. Call it in the loop around that function."
        )
    return bool(_watch.signal())
