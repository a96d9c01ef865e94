"""The signals by which a scheduler says that it is about to end the job."""

import dataclasses
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

Handler = Callable[[int, FrameType | None], object] | int

_NOTICES = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@dataclasses.dataclass
class _Held:
    """A process has one handler for each signal, so all its `Notices` share this."""

    process: int = 0
    holders: set["Notices"] = dataclasses.field(default_factory=set)
    usual: dict[int, Handler] = dataclasses.field(default_factory=dict)
    received: dict[int, FrameType | None] = dataclasses.field(default_factory=dict)


_held = _Held()


class Notices:
    """Holds those signals back, from `hold` to `release`, so that a step is never cut short."""

    @property
    def is_holding(self) -> bool:
        return self in _held.holders

    @property
    def first(self) -> int:
        """The number of the first signal that came, or 0."""
        return next(iter(list(_held.received)), 0) if self.is_holding else 0

    def hold(self) -> None:
        """Take over from the handlers that are set now. Only the main thread can."""
        if threading.current_thread() is not threading.main_thread():
            return
        _held.process = os.getpid()
        _held.holders.add(self)
        for number in _NOTICES:
            usual = signal.getsignal(number)
            # None is a handler that was set from C, which Python could not put back.
            if usual is not None and usual not in (signal.SIG_IGN, _note):
                _held.usual[number] = usual
                signal.signal(number, _note)

    def answer(self) -> None:
        """Run the user's own handlers for the signals that came, and forget those signals."""
        if not self.is_holding or os.getpid() != _held.process:
            return
        received, _held.received = _held.received, {}
        try:
            for number, frame in received.items():
                if callable(usual := _held.usual[number]):
                    usual(number, frame)
        finally:
            _held.received.clear()

    def release(self) -> None:
        """The last holder puts the handlers back, and passes on what was not answered."""
        if _held.holders == {self}:
            _let_go()
        _held.holders.discard(self)


def _let_go() -> None:
    _held.holders.clear()
    for number, usual in _held.usual.items():
        if signal.getsignal(number) == _note:
            signal.signal(number, usual)
    received, _held.received = _held.received, {}
    for number in received:
        signal.raise_signal(number)


def _note(number: int, frame: FrameType | None) -> None:
    _held.received.setdefault(number, frame)
    if os.getpid() != _held.process:  # a loader's forked process, which its pool ends this way
        _let_go()
