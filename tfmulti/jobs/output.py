"""Output that is lost, and stops nothing, while it cannot be written, as on a full disk."""

import contextlib
import errno
import io
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class Lossy(io.RawIOBase):
    """Writes to a descriptor that it does not own. Once there is room again, it marks the gap."""

    def __init__(self, descriptor: int) -> None:
        self.cause = ""  # of the last loss
        self._descriptor = descriptor
        self._lost = 0  # bytes since the last that were written

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, data: "ReadableBuffer") -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            if self._lost:
                gap = f"\n[tfmulti: {self._lost} bytes were lost here: {self.cause}]\n".encode()
                while gap:
                    gap = gap[os.write(self.fileno(), gap) :]
                self._lost = 0
            while rest:
                rest = rest[os.write(self.fileno(), rest) :]
        except OSError as error:
            self._lost, self.cause = self._lost + len(rest), error.strerror or str(error)
        return len(whole)


class JobLog(Lossy):
    """A job writes to the pipe `entry`, so a full disk never makes its `print` fail."""

    def __init__(self, path: Path) -> None:
        super().__init__(-1)
        self._path = path
        try:
            self.fileno()
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
        self.exit, self.entry = os.pipe()
        self._copier = threading.Thread(target=self._copy, daemon=True)
        self._copier.start()

    def fileno(self) -> int:
        if self._descriptor < 0:  # a disk can be too full even for a new name
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        return self._descriptor

    def finish(self) -> None:
        """Copy the last lines of a job that has ended."""
        os.close(self.entry)
        self._copier.join(5)  # a process that has escaped the job's end may hold the pipe open

    def _copy(self) -> None:
        while chunk := os.read(self.exit, 1 << 16):
            self.write(chunk)
        os.close(self.exit)
        with contextlib.suppress(OSError):
            os.close(self._descriptor)


@contextlib.contextmanager
def lossy_streams() -> Iterator[Lossy]:
    """Make standard output and standard error lossy. Yields the first."""
    # The number of a stream that was closed at the start may by now be the journal's.
    out, err = Lossy(1 if sys.stdout else -1), Lossy(2 if sys.stderr else -1)
    with (
        contextlib.redirect_stdout(_as_text(out, sys.stdout)),
        contextlib.redirect_stderr(_as_text(err, sys.stderr)),
    ):
        yield out


def _as_text(raw: Lossy, like: TextIO | None) -> TextIO:
    encoding = like.encoding if like else "utf-8"
    buffered = io.BufferedWriter(raw)
    return io.TextIOWrapper(buffered, encoding, "backslashreplace", line_buffering=True)
