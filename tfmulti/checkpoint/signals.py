"""The signals by which a scheduler says that it is about to end the job."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

Handler = Callable[[int, FrameType | None], object] | int

_NOTICES = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Notices:
    """Holds those signals back, from `hold` to `release`, so that a step is never cut short."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._usual: dict[int, Handler] = {}
        self._received: dict[int, FrameType | None] = {}

    @property
    def first(self) -> int:
        """The number of the first signal that came, or 0."""
        return next(iter(list(self._received)), 0)

    def hold(self) -> None:
        """Take over from the handlers that are set now. Only the main thread can."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in _NOTICES:
            usual = signal.getsignal(number)
            # None is a handler that was set from C, which Python could not put back.
            if usual is not None and usual not in (signal.SIG_IGN, self._note):
                self._usual[number] = usual
                signal.signal(number, self._note)

    def answer(self) -> None:
        """Run the user's own handlers for the signals that came, and forget those signals."""
        received, self._received = self._received, {}
        try:
            for number, frame in received.items():
                if callable(usual := self._usual[number]):
                    usual(number, frame)
        finally:
            self._received.clear()

    def release(self) -> None:
        """Put the handlers back, and pass on any signal that was not answered."""
        for number, usual in self._usual.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, usual)
        received, self._received = self._received, {}
        for number in received:
            signal.raise_signal(number)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received.setdefault(number, frame)
        if os.getpid() != self._process:  # a loader's forked process, which its pool ends this way
            self.release()
