"""Checkpoints and exports are written atomically, and only by the chief."""

import contextlib
import contextvars
import ctypes
import functools
import glob
import hashlib
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import psutil

from tfmulti import lifetimes
from tfmulti.aliases import Logs, Original, T
from tfmulti.checkpoint import local_copy
from tfmulti.compat import saving as compat
from tfmulti.devices import group as groups
from tfmulti.errors import Error
from tfmulti.hardware.clusters.cluster import is_chief
from tfmulti.multiworker import peers

_HERE, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE
# The path that the running export writes, and the one that it was asked for.
_exporting: contextvars.ContextVar[tuple[str, str] | None] = contextvars.ContextVar(
    "export", default=None
)
_scratch = functools.cache(lifetimes.scratch_folder)


class SaveError(Error, OSError):
    """The chief could not write. A script that catches `OSError` there also catches this."""


@contextlib.contextmanager
def atomic(path: str, *, inside: bool = False) -> Iterator[str]:
    """Yield another path to write. What is there when the block ends well replaces `path`.

    It is beside `path`, or `inside` it if that is a folder which cannot be renamed.
    """
    if compat.files.is_remote_path(path):  # a bucket shows an object only once it is complete
        with tempfile.TemporaryDirectory() as folder:
            yield (staged := os.path.join(folder, os.path.basename(path)))
            compat.files.copy(staged, path)
        return
    given, target = Path(path), Path(path).resolve()  # a link stays a link
    with _staging(target / target.name if inside else target) as staging:
        yield str(staging / given.name)
        # The last file to arrive is the one that names the others, as a sharded save's index does.
        written = sorted(
            filter(Path.is_file, staging.rglob("*")), key=lambda p: p.suffix == ".json"
        )
        for file in written:
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())  # a full disk may show only here
        if _swap_folder(staging / given.name, target):
            return
        for file in written:
            first, *rest = file.relative_to(staging).parts
            place = (target if first == given.name else given.parent / first).joinpath(*rest)
            place.parent.mkdir(parents=True, exist_ok=True)
            if place.is_file():
                shutil.copymode(place, file)
            os.replace(file, place)


def _swap_folder(staged: Path, target: Path) -> bool:
    """Put a folder in place in one step. False if that would lose files, or needs Linux."""
    if not staged.is_dir() or len(os.listdir(staged.parent)) > 1:
        return False
    if not target.exists():
        os.rename(staged, target)
        return True
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if not rename or not target.is_dir() or not _names(target) <= _names(staged):
        return False
    if target.resolve() in (Path.cwd(), *Path.cwd().parents):
        return False
    shutil.copymode(target, staged)
    return bool(rename(_HERE, bytes(staged), _HERE, bytes(target), _EXCHANGE) == 0)


def _names(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*")}


@contextlib.contextmanager
def _staging(target: Path) -> Iterator[Path]:
    """A hidden folder on the target's disk. Those that killed processes left there go first."""
    host = hashlib.blake2b(socket.gethostname().encode(), digest_size=4).hexdigest()
    for left in glob.glob(os.path.join(glob.escape(str(target.parent)), ".saving-*-*-*")):
        _, its_host, process, _ = os.path.basename(left).split("-", 3)
        ended = its_host == host and process.isdigit() and not psutil.pid_exists(int(process))
        # A job that starts again in another container has another host name.
        if ended or (its_host != host and os.path.lexists(os.path.join(left, target.name))):
            shutil.rmtree(left, ignore_errors=True)
    try:
        folder = tempfile.mkdtemp(prefix=f".saving-{host}-{os.getpid()}-", dir=target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def leaves_to_chief(model: keras.Model | None) -> bool:
    """Whether another process writes this model's files."""
    group = groups.owner(model) if model else None
    return bool(group and group.worker)


def save(
    original: Original[T], model: keras.Model, filepath: object, *args: object, **kwargs: object
) -> T | None:
    """Around each function of Keras that writes a model or its weights: write atomically."""

    def safely(model: keras.Model, path: str, *args: object, **kwargs: object) -> None:
        if "://" in path:  # Keras uploads these in one piece
            original(model, path, *args, **kwargs)
            return
        if not kwargs.get("zipped", True):
            os.makedirs(Path(path).resolve().parent, exist_ok=True)
        with atomic(path) as staged:
            original(model, staged, *args, **kwargs)

    ours = isinstance(model, keras.Model) and groups.is_assigned(model)
    if not ours or not isinstance(filepath, str | os.PathLike):
        return original(model, filepath, *args, **kwargs)
    _by_chief(safely, model, os.fspath(filepath), *args, **kwargs)
    if leaves_to_chief(model):
        local_copy.keep(os.fspath(filepath), lambda path: original(model, path, *args, **kwargs))
    return None


def export(
    original: Original[T], model: keras.Model, filepath: object, *args: object, **kwargs: object
) -> T | None:
    """Around `model.export`, in any format: write atomically, on the chief."""
    return _by_chief(functools.partial(_export, original), model, filepath, *args, **kwargs)


def _export(
    original: Original[T], model: keras.Model, filepath: object, *args: object, **kwargs: object
) -> T:
    path = os.fspath(filepath) if isinstance(filepath, str | os.PathLike) else None
    if not groups.is_assigned(model) or not path or "://" in path:
        return original(model, filepath, *args, **kwargs)
    place = Path(path).absolute()
    place = place if place.name not in ("", "..") else place.resolve()
    os.makedirs(place.resolve().parent, exist_ok=True)
    # A folder such as a mounted volume is on another disk than its parent, or the only writable.
    is_apart = place.is_dir() and (
        os.path.ismount(place.resolve()) or not os.access(place.resolve().parent, os.W_OK)
    )
    with (
        atomic(str(place), inside=is_apart) as staged,
        lifetimes.holding(_exporting, (staged, path)),
    ):
        return original(model, staged, *args, **kwargs)


def _by_chief(
    original: Callable[..., T], model: keras.Model, *args: object, **kwargs: object
) -> T | None:
    """The chief writes, and the others return once it has."""
    group, failure = groups.owner(model), None
    try:
        return None if leaves_to_chief(model) else original(model, *args, **kwargs)
    except Exception as error:
        failure = error
        raise
    finally:
        if group and group.workers > 1:
            _share_outcome(failure)


def _share_outcome(failure: Exception | None) -> None:
    """If the chief's disk has failed, the others raise that too."""
    if is_chief():
        outcome = [failure.errno, str(failure)] if isinstance(failure, OSError) else None
        peers.notes().post("Model.save", "", outcome)
    elif (note := peers.notes().follow("Model.save", "")) and note.value:
        code, text = note.value
        error = SaveError(f"The save failed on {peers.program().watch.names([0])}: {text}")
        error.errno = code
        raise error


def checkpoint(
    original: Original[None],
    callback: keras.callbacks.ModelCheckpoint,
    epoch: int,
    batch: int | None,
    logs: Logs,
) -> None:
    """`ModelCheckpoint` keeps its score on every worker, and makes no folder but the chief's."""
    model = callback.model
    if not leaves_to_chief(model):
        original(callback, epoch, batch, logs)
        return
    path = compat.due(callback, epoch, batch, logs)
    if path and not local_copy.is_shared(callback.filepath):
        with local_copy.of_checkpoint(callback.filepath):
            (model.save_weights if callback.save_weights_only else model.save)(path, overwrite=True)


def csv(
    original: Original[None], callback: keras.callbacks.CSVLogger, *args: object, **kwargs: object
) -> None:
    """Only the chief's `CSVLogger` writes. The others still run, since a subclass may do more."""
    name = callback.filename
    callback.filename = os.devnull if leaves_to_chief(compat.model_of(callback)) else name
    try:
        original(callback, *args, **kwargs)
    finally:
        callback.filename = name


def tensorboard(
    original: Original[None], callback: keras.callbacks.TensorBoard, model: keras.Model
) -> None:
    """The other workers' `TensorBoard` callbacks write into a folder that is thrown away."""
    if leaves_to_chief(model):
        callback.log_dir = str(_scratch())
    original(callback, model)


def print_message(
    original: Original[None], message: object, *args: object, **kwargs: object
) -> None:
    """Only the chief shows Keras's progress bars and messages. An export's name its real path."""
    if paths := _exporting.get():
        message = str(message).replace(*paths)
    if not peers.is_connected() or is_chief():
        original(message, *args, **kwargs)


def ask_to_overwrite(original: Original[bool], *args: object, **kwargs: object) -> bool:
    """Only the chief asks, since only it writes."""
    return original(*args, **kwargs) if is_chief() else True
