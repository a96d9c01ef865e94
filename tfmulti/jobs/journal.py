"""A queue's folder: one log for each job, and a journal of the jobs that succeeded."""

import contextlib
import ctypes
import errno
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from tfmulti.errors import RequestError
from tfmulti.jobs.job_list import Job
from tfmulti.jobs.output import DISK_FULL, JobLog
from tfmulti.log import logger

_KEEP_SIZE = 1  # fallocate's FALLOC_FL_KEEP_SIZE
# Inside a JSON string every quote is escaped, so no command can look like these.
_ENTRY_START = re.compile(rb'(?=\{"key": ")')
_UP_TO_STATUS = re.compile(rb'.*"status": 0(?=,|$)')


def default_folder(path: str, jobs: Sequence[Job]) -> Path:
    """Beside the file. A list that came through a pipe is known by its content."""
    if path != "-" and os.path.isfile(path) and not path.startswith(("/dev/fd/", "/dev/stdin")):
        return Path(f"{path}.logs")
    digest = hashlib.sha256(" ".join(job.key for job in jobs).encode()).hexdigest()
    return Path(f"queue-{digest[:8]}.logs")


class Journal:
    """Only one queue at a time can have a folder."""

    def __init__(self, folder: Path, *, resume: bool) -> None:
        self._folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = (folder / "journal.jsonl").open("a+b", buffering=0)
        except OSError as error:
            raise RequestError(
                f"Cannot keep logs in {folder}: {error.strerror}. Pass --logs with another folder."
            ) from None
        if not filelock.lock_descriptor(self._file.fileno(), blocking=False):
            self._file.close()
            raise RequestError(
                f"Another queue is running with its logs in {folder}. "
                "To run the same jobs a second time beside it, pass --logs with another folder."
            )
        self.succeeded: dict[str, str] = {}  # the name of the log, by the job's key
        self._stale = not resume
        self._unwritten = b""
        self._room = 0  # bytes to set aside before the first job starts
        self._cause = ""  # of the last write that failed
        if resume:
            self._load()

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *exception: object) -> None:
        self.flush()
        if missing := self._unwritten.lstrip(b"\n").count(b"\n"):
            logger.warning(
                "The journal lacks the last %d of the jobs that ended (%s), so --resume may run "
                "those again.",
                missing,
                self._cause,
            )
        with contextlib.suppress(OSError), self._file:
            self._file.truncate(self._file.seek(0, os.SEEK_END))  # gives back the room left over

    def _load(self) -> None:
        self._file.seek(0)
        content = self._file.read()
        if not content:
            logger.warning("%s records no earlier run, so every job runs.", self._folder)
        self.succeeded = dict(_successes(content))
        if content and not content.endswith(b"\n"):
            self._unwritten = b"\n"

    def expect(self, jobs: Sequence[Job]) -> None:
        """These may run. Their entries get their room on the disk before a job can fill it."""
        self._room = sum(len(_entry(job, -255, 1e9 + 0.001)) for job in jobs) + 1

    def open_log(self, job: Job) -> JobLog:
        """The log of the attempt before this one is kept too."""
        if self._stale:  # not sooner, so that a queue stopped while it waits forgets nothing
            self._file.truncate(0)
            self._stale = False
        if self._room:
            _set_aside(self._file.fileno(), self._room)
            self._room = 0
        path = self._folder / log_name(job)
        try:
            path.replace(path.with_suffix(".previous"))
        except OSError as error:
            if error.errno not in (errno.ENOENT, *DISK_FULL):
                raise
        return JobLog(path)

    def record(self, job: Job, status: int, seconds: float) -> None:
        self._unwritten += _entry(job, status, seconds)
        if not self.flush():
            logger.warning("Line %d is not in the journal yet: %s.", job.line, self._cause)

    def flush(self) -> bool:
        """Go on from where the last write stopped. False if the disk takes no more for now."""
        try:
            while self._unwritten:
                self._unwritten = self._unwritten[self._file.write(self._unwritten) :]
        except OSError as error:  # no reason to stop the jobs that are running
            self._cause = error.strerror or str(error)
        return not self._unwritten


def _entry(job: Job, status: int, seconds: float) -> bytes:
    entry = {
        "key": job.key,
        "line": job.line,
        "command": job.command,
        "status": status,
        "seconds": round(seconds, 3),
        "log": log_name(job),
    }
    return json.dumps(entry).encode() + b"\n"


def _successes(content: bytes) -> Iterator[tuple[str, str]]:
    """Keys and logs. A crash or a full disk can cut an entry, and the next may share its line."""
    for line in content.splitlines():
        for text in _ENTRY_START.split(line):
            cut = None if text.rstrip().endswith(b"}") else _UP_TO_STATUS.match(text)
            with contextlib.suppress(ValueError, KeyError, TypeError):
                entry = json.loads(cut[0] + b"}" if cut else text)
                if entry["status"] == 0:
                    name = entry.get("log") or log_name(Job(entry["line"], "", entry["key"]))
                    yield str(entry["key"]), str(name)


def _set_aside(descriptor: int, size: int) -> None:
    """Allocate blocks past the file's end, where the file system can. `os` cannot keep the size."""
    if sys.platform == "linux":
        end = os.fstat(descriptor).st_size
        ctypes.CDLL(None).fallocate(descriptor, _KEEP_SIZE, ctypes.c_long(end), ctypes.c_long(size))


def log_name(job: Job) -> str:
    """With the key in it, so that after an edit no job takes over another's log."""
    return f"{job.line:04}-{job.key[:6]}.log"
