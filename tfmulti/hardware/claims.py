"""Claims on GPUs: file locks in a folder that every user of the machine shares.

Anyone can plant anything in that folder. So links are never followed, lock files are never
written, and the only files that are written are ones created a moment before.
"""

import contextlib
import json
import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import filelock

from tfmulti.errors import RequestError
from tfmulti.hardware.gpus import Process

# Not under TMPDIR, which differs from user to user and from job to job.
DEFAULT_FOLDER = "/tmp/tfmulti-claims"
INHERITED = "TFMULTI_CLAIMED"  # the UUIDs that `run` or `queue` holds for this process
_GATE_TIMEOUT = 30.0


@dataclass
class Claim:
    """A lock on one GPU. The system frees it when the last process that has it open ends."""

    descriptor: int | None

    def release(self) -> None:
        """Free the GPU, even if child processes still have the lock open."""
        if self.descriptor is not None:
            filelock.unlock_descriptor(self.descriptor)
        self.close()

    def close(self) -> None:
        """Leave the claim to the other processes that have it open."""
        if self.descriptor is not None:
            os.close(self.descriptor)
        self.descriptor = None


def inherited() -> set[str]:
    return set(filter(None, os.environ.get(INHERITED, "").split(",")))


class Ledger:
    """The claims, while no other process can look at them or add one. Get it from `ledger()`."""

    def __init__(self, folder: int, path: str) -> None:
        self._folder = folder
        self._path = path

    def holder(self, uuid: str) -> Process | None:
        """Who claims the GPU. Raises PermissionError if its lock file is not to be trusted."""
        if claim := self._lock(uuid):
            claim.release()
            return None
        notes = [
            self._read_note(name)
            for name in os.listdir(self._folder)
            if name.startswith(f"{_stem(uuid)}.") and name.endswith(".holder")
        ]
        return max(notes, key=lambda note: note[0], default=(0, Process(None)))[1]

    def take(self, uuid: str, command: str) -> Claim | None:
        """Claim the GPU, or return None if another job has."""
        claim = self._lock(uuid)
        if claim:
            # One note for each user, since nobody may replace another's file here.
            name = f"{_stem(uuid)}.{os.geteuid()}.holder"
            note = {"time": time.time_ns(), "pid": os.getpid(), "command": command[:200]}
            with contextlib.suppress(FileNotFoundError, PermissionError, IsADirectoryError):
                os.unlink(name, dir_fd=self._folder)
            with contextlib.suppress(OSError), open(self._create(name, 0o644), "w") as file:
                json.dump(note, file)  # a claim without its note holds all the same
        return claim

    def _lock(self, uuid: str) -> Claim | None:
        name = f"{_stem(uuid)}.lock"
        try:
            descriptor = self._open_lock(name)
        except OSError as error:
            raise PermissionError(
                f"{os.path.join(self._path, name)} cannot be locked ({error.strerror}). "
                "Have it removed, or set TFMULTI_LOCK_DIR to a folder that all users can write"
            ) from None
        if filelock.lock_descriptor(descriptor, blocking=False):
            return Claim(descriptor)
        os.close(descriptor)
        return None

    def _open_lock(self, name: str) -> int:
        try:
            if stat.S_ISREG(os.lstat(name, dir_fd=self._folder).st_mode):
                try:
                    return self._open(name, os.O_RDWR)  # NFS locks need write access
                except PermissionError:
                    return self._open(name, os.O_RDONLY)
            os.unlink(name, dir_fd=self._folder)  # a link goes, and its target is untouched
        except FileNotFoundError:
            pass
        return self._create(name, 0o666)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self._folder)

    def _create(self, name: str, mode: int) -> int:
        descriptor = self._open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, mode)  # whatever this user's umask is
        return descriptor

    def _read_note(self, name: str) -> tuple[int, Process]:
        import pwd  # Windows has none, and never gets here

        try:
            with open(self._open(name, os.O_RDONLY), "rb") as file:
                owner = os.fstat(file.fileno()).st_uid
                note = json.loads(file.read(4096))
            user = f"uid {owner}"
            with contextlib.suppress(KeyError):
                user = pwd.getpwuid(owner).pw_name
            return int(note["time"]), Process(int(note["pid"]), user, str(note["command"]))
        except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
            return 0, Process(None)


def _stem(uuid: str) -> str:
    return re.sub(r"[^0-9A-Za-z-]", "_", uuid)


@contextlib.contextmanager
def ledger() -> Iterator[Ledger]:
    """Lock the whole folder, so that choosing and claiming are one step. Hold it briefly."""
    if sys.platform == "win32":
        raise RequestError("Claims on GPUs need Linux. On Windows, use WSL.")
    chosen = os.environ.get("TFMULTI_LOCK_DIR")
    path = os.path.expanduser(chosen) if chosen else DEFAULT_FOLDER
    try:
        folder = _open_folder(path, follow=bool(chosen))
    except OSError as error:
        raise RequestError(
            f"Cannot keep claims on GPUs in {path}: {error.strerror}.\n"
            "Set TFMULTI_LOCK_DIR to a folder that every user of this machine can write."
        ) from None
    gate = Claim(folder)
    try:
        deadline = time.monotonic() + _GATE_TIMEOUT
        while not filelock.lock_descriptor(folder, blocking=False):
            if time.monotonic() > deadline:
                raise RequestError(
                    f"Another process has kept {path} locked for {_GATE_TIMEOUT:.0f} s. "
                    f"It may be suspended: `fuser -v {path}` names it."
                )
            time.sleep(0.005)
        yield Ledger(folder, path)
    finally:
        gate.release()


def _open_folder(path: str, follow: bool, mode: int = 0o1777) -> int:
    """A new folder is like /tmp: everyone may add files, and remove only their own."""
    flags = os.O_RDONLY | os.O_DIRECTORY
    parent = os.path.dirname(os.path.abspath(path))
    if not os.path.lexists(parent):
        os.close(_open_folder(parent, follow, 0o755))
    try:
        os.mkdir(path)
    except FileExistsError:
        return os.open(path, flags if follow else flags | os.O_NOFOLLOW)
    folder = os.open(path, flags | os.O_NOFOLLOW)
    os.fchmod(folder, mode)
    return folder
