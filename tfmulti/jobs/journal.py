"""A queue's folder: one log for each job, and a journal of the jobs that succeeded."""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import filelock

from tfmulti.errors import RequestError
from tfmulti.jobs.job_list import Job
from tfmulti.log import logger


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
        if resume:
            self._load()

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def _load(self) -> None:
        self._file.seek(0)
        content = self._file.read()
        if not content:
            logger.warning("%s records no earlier run, so every job runs.", self._folder)
        for line in content.splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a crash can cut a line
                entry = json.loads(line)
                if entry["status"] == 0:
                    self.succeeded[entry["key"]] = str(entry["log"])
        if content and not content.endswith(b"\n"):
            self._file.write(b"\n")

    def open_log(self, job: Job) -> BinaryIO:
        """The log of the attempt before this one is kept too."""
        if self._stale:  # not sooner, so that a queue stopped while it waits forgets nothing
            self._file.truncate(0)
            self._stale = False
        path = self._folder / log_name(job)
        with contextlib.suppress(FileNotFoundError):
            path.replace(path.with_suffix(".previous"))
        return path.open("wb")

    def record(self, job: Job, status: int, seconds: float) -> None:
        entry = {
            "key": job.key,
            "line": job.line,
            "command": job.command,
            "status": status,
            "seconds": round(seconds, 3),
            "log": log_name(job),
        }
        try:
            self._file.write(json.dumps(entry).encode() + b"\n")
        except OSError as error:  # no reason to stop the jobs that are running
            logger.warning("Line %d is not in the journal: %s.", job.line, error.strerror)


def log_name(job: Job) -> str:
    """With the key in it, so that after an edit no job takes over another's log."""
    return f"{job.line:04}-{job.key[:6]}.log"
