"""Run one command on claimed GPUs, standing between it and its caller as little as can be."""

import contextlib
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace

from tfmulti.config.settings import Settings
from tfmulti.errors import Error
from tfmulti.hardware import survey
from tfmulti.hardware.reservation import reserve
from tfmulti.jobs import signals
from tfmulti.jobs.handover import as_flag, popen_options
from tfmulti.jobs.process_trees import Process, Trees
from tfmulti.log import logger

_SI_KERNEL = 0x80  # Linux's `si_code` for a signal that a terminal sent


def run(command: Sequence[str], settings: Settings) -> int:
    """Returns the command's exit code, or the negative of the signal that ended it."""
    if sys.platform != "linux":
        raise Error("`tfmulti run` needs Linux. On Windows, use WSL.")
    if settings.devices is None and settings.num_gpus is None:
        settings = replace(settings, num_gpus=1)
    reservation = reserve(settings, survey.survey, shlex.join(command), as_flag)
    try:
        reservation.warn()
        options = popen_options(reservation)
        for lock in options["pass_fds"]:
            os.set_inheritable(lock, True)
        relay = _Relay()
        with Trees() as trees, relay.noting():
            try:
                # Descriptors that the caller opened for the command, such as `<(...)`, stay open.
                process = trees.start(
                    command,
                    close_fds=False,
                    start_new_session=not relay.terminal,
                    env=options["env"],
                )
            except OSError as error:
                logger.error("Cannot run %r: %s.", command[0], error.strerror)
                return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does
            status = relay.wait(process)
            if status >= 0 and not relay.stopping:
                trees.forget(process)  # what it left in the background, it meant to leave
            trees.end([process])
            return status
    finally:
        reservation.release()


class _Relay:
    """Passes this process's signals on to the command, each once.

    On a terminal the command stays in our process group, so that input and job control work, and
    gets Ctrl-C directly. Elsewhere it has its own, so a signal to our group reaches it only by us.
    """

    def __init__(self) -> None:
        self.terminal = _has_terminal()
        self.stopping = False
        self._stops = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
        wanted = {*self._stops, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}
        self._signals = signals.heeded(wanted)
        self._pending: list[int] = []

    def noting(self) -> contextlib.AbstractContextManager[None]:
        """Keep the signals that come before `wait`, or after it."""
        return signals.handling(self._signals, self._pending.append)

    def wait(self, process: Process) -> int:
        awaited = {*self._signals, signal.SIGCHLD}
        # Only now, since a child inherits blocked signals. A handler cannot tell who sent one.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        try:
            while process.poll() is None:
                while self._pending:
                    self._pass_on(self._pending.pop(0), process)
                info = signal.sigtimedwait(awaited, 0.5)
                if info is None or info.si_signo not in self._signals:
                    continue
                typed = info.si_code == _SI_KERNEL and info.si_signo != signal.SIGHUP
                if typed and self.terminal:
                    self.stopping = True
                else:
                    self._pass_on(info.si_signo, process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return process.wait()

    def _pass_on(self, number: int, process: Process) -> None:
        self.stopping |= number in self._stops
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if number in self._stops and not self.terminal:
                os.killpg(process.pid, number)
            else:
                process.send_signal(number)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True
