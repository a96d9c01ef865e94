"""`tf.train.Checkpoint` on several workers: the chief writes, and all restore what it restores.

These are the hooks around TensorFlow's functions. None is a barrier, so the chief may call any of
them alone. The others follow its notes, and need not see its folder.
"""

import contextlib
import contextvars
import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from tfmulti import lifetimes
from tfmulti.aliases import Original, T
from tfmulti.checkpoint import tf_files
from tfmulti.compat import checkpoints as compat
from tfmulti.compat.patching import patches
from tfmulti.compat.strategy import no_strategy
from tfmulti.devices import group as groups
from tfmulti.errors import Error
from tfmulti.hardware.clusters.cluster import is_chief
from tfmulti.log import logger
from tfmulti.multiworker import agreement, peers

_Path: TypeAlias = "str | os.PathLike[str]"
_Options: TypeAlias = "tf.train.CheckpointOptions | None"

_is_nested = contextvars.ContextVar("inside a hook", default=False)


def install() -> None:
    patches.install(
        {
            "Checkpoint._maybe_create_save_counter": new_counter,
            "Checkpoint.write": write,
            "Checkpoint.save": save,
            "Checkpoint.read": read,
            "CheckpointManager.save": manager_save,
            "CheckpointManager.restore_or_initialize": manager_reads,
            "tf.train.latest_checkpoint": latest_checkpoint,
        }
    )
    for name in ("CheckpointManager.latest_checkpoint", "CheckpointManager.checkpoints"):
        usual = patches.property_of(name)
        patches.replace(name, property(functools.partial(manager_reads, usual.__get__)))


def _nested() -> contextlib.AbstractContextManager[None]:
    """TensorFlow's functions call each other, and only the outermost posts a note."""
    return lifetimes.holding(_is_nested, True)


def _is_plain() -> bool:
    return _is_nested.get() or not tf.executing_eagerly() or not peers.is_connected()


def new_counter(original: Original[None], checkpoint: tf.train.Checkpoint) -> None:
    """In a scope's block the counter of saves would be mirrored, which takes all workers."""
    with no_strategy():
        original(checkpoint)


def write(
    original: Original[T],
    checkpoint: tf.train.Checkpoint,
    file_prefix: _Path,
    options: _Options = None,
) -> object:
    if tf.inside_function() and not is_chief():
        return tf.identity(file_prefix if tf.is_tensor(file_prefix) else os.fspath(file_prefix))
    if _is_plain():
        return original(checkpoint, file_prefix, options)
    run = functools.partial(original, checkpoint, file_prefix, compat.synchronous(options))
    name = _text(file_prefix)
    saved = _by_chief("Checkpoint.write", name, checkpoint, lambda: {"path": _text(run())})
    return saved["path"] if saved else name


def save(
    original: Original[str],
    checkpoint: tf.train.Checkpoint,
    file_prefix: _Path,
    options: _Options = None,
) -> str:
    if _is_plain():
        return original(checkpoint, file_prefix, options)

    def run() -> dict[str, Any]:
        path = original(checkpoint, file_prefix, compat.synchronous(options))
        return {"path": path, "saves": int(checkpoint.save_counter)}

    saved = _by_chief("Checkpoint.save", _text(file_prefix), checkpoint, run)
    return saved["path"] if saved else f"{_text(file_prefix)}-{int(checkpoint.save_counter) + 1}"


def manager_save(
    original: Original[str | None],
    manager: tf.train.CheckpointManager,
    checkpoint_number: object = None,
    check_interval: bool = True,
    options: _Options = None,
) -> str | None:
    if _is_plain():
        return original(manager, checkpoint_number, check_interval, options)
    if not compat.is_due(manager, check_interval=check_interval):
        return None

    def run() -> dict[str, Any]:
        peers.notes().let_others_catch_up()
        path = original(manager, checkpoint_number, check_interval, compat.synchronous(options))
        saves = int(manager.checkpoint.save_counter)
        return {"path": path, "saves": saves, **compat.manager_state(manager)}

    if not is_chief():
        compat.start_interval(manager)
    saved = _by_chief("CheckpointManager.save", manager.directory, manager.checkpoint, run)
    if saved and not is_chief():
        compat.set_manager_state(manager, saved)
    return saved["path"] if saved else None


def _by_chief(
    call: str, name: str, checkpoint: tf.train.Checkpoint, run: Callable[[], dict[str, Any]]
) -> dict[str, Any] | None:
    """What `run` returns on the chief, or None if the chief has not made this call."""
    if not is_chief():
        return _follow_save(call, name, checkpoint)
    try:
        with _nested():
            saved = run()
    except Exception as error:
        text = getattr(error, "message", str(error))
        peers.notes().post(call, name, {"error": type(error).__name__, "text": text})
        raise
    if _has_own_iterators(checkpoint):
        saved["digest"] = tf_files.digest(saved["path"])
    peers.notes().post(call, name, saved)
    return saved


def _follow_save(call: str, name: str, checkpoint: tf.train.Checkpoint) -> dict[str, Any] | None:
    if compat.sums_over_workers(checkpoint):  # the chief's reads wait for this worker's
        with tempfile.TemporaryDirectory(prefix="tfmulti-") as folder, _nested():
            _ = checkpoint.save_counter
            checkpoint.write(os.path.join(folder, "unused"))
    note = peers.notes().follow(call, name)
    if note is None:
        _warn_of_lone_save(call)
        return None
    saved: dict[str, Any] = note.value
    if "error" in saved:
        text = f"The save failed on {peers.program().watch.names([0])}: {saved['text']}"
        kind = getattr(tf.errors, saved["error"], None)
        raise kind(None, None, text) if kind else Error(text)
    if "saves" in saved:
        checkpoint.save_counter.assign(saved["saves"])
    if saved.get("digest"):
        with _nested():
            checkpoint.write(own := tf_files.own_path(saved["path"], saved["digest"]))
        tf_files.remove_outdated(own, saved.get("kept", ()))
    return saved


@functools.cache
def _warn_of_lone_save(call: str) -> None:
    logger.warning(
        "This worker called %s where the chief did not, so it wrote nothing. If a clock says when "
        "to save, take the chief's: `if tfmulti.broadcast(is_time):`.",
        call,
    )


def _has_own_data() -> bool:
    group = groups.latest()
    return group is not None and group.settings.worker_data == "own"


def _has_own_iterators(checkpoint: tf.train.Checkpoint) -> bool:
    """Whether each worker needs a file of its own, since the chief's has the chief's examples."""
    return _has_own_data() and compat.holds_iterator(checkpoint)


def read(
    original: Original[T],
    checkpoint: tf.train.Checkpoint,
    save_path: "_Path | None",
    options: _Options = None,
) -> T:
    """Around `Checkpoint.read`, which `restore` calls too."""
    if _is_plain():
        return original(checkpoint, save_path, options)
    path, watch = None if save_path is None else _text(save_path), peers.program().watch
    watch.leave_together()  # a slower worker may yet ask the chief for the files
    if path:
        watch.change(restores=watch.status().restores + 1)
    folder = None
    if is_chief():
        peers.notes().post("Checkpoint.read", str(path), tf_files.describe(path))
    elif note := peers.notes().follow("Checkpoint.read", str(path)):
        path, folder = _as_chiefs(path, note.value)
    with _nested():
        status = agreement.forget(original, checkpoint, path, compat.synchronous(options))
    if folder:
        compat.remove_when_restored(folder, status)
    return status


def _as_chiefs(given: str | None, chiefs: dict[str, Any]) -> tuple[str | None, str | None]:
    """Where this worker can read the chief's checkpoint, and a temporary folder if it took one."""
    if not chiefs["digest"]:
        if chiefs["path"] and tf_files.digest(chiefs["path"]):
            raise tf.errors.NotFoundError(None, None, f"The chief has no {chiefs['path']}.")
        return chiefs["path"], None
    if _has_own_data() and tf_files.digest(
        own := tf_files.own_path(chiefs["path"], chiefs["digest"])
    ):
        return own, None
    path, folder = tf_files.find(chiefs, given), None
    if path is None:
        path = tf_files.fetch(chiefs, folder := tempfile.mkdtemp(prefix="tfmulti-"))
    if _has_own_data() and compat.file_holds_iterator(path):
        logger.warning(
            "%s has no iterator of this worker's own, so it goes on from the chief's, and may "
            "repeat or miss examples. Under worker_data='own', save on every worker, and resume "
            "on as many.",
            chiefs["path"],
        )
    return path, folder


def manager_reads(
    original: Original[T], manager: tf.train.CheckpointManager, *args: object, **kwargs: object
) -> T:
    """Around what a manager knows of its folder, which the chief may have changed alone."""
    if not _is_plain():
        state = _from_chief("CheckpointManager", manager.directory, compat.manager_state(manager))
        compat.set_manager_state(manager, state)
    return original(manager, *args, **kwargs)


def latest_checkpoint(
    original: Original[str | None], checkpoint_dir: _Path, latest_filename: str | None = None
) -> str | None:
    own = original(checkpoint_dir, latest_filename)
    return own if _is_plain() else _from_chief("latest_checkpoint", _text(checkpoint_dir), own)


def _from_chief(call: str, name: str, own: T) -> T:
    if is_chief():
        peers.notes().post(call, name, own)
    elif note := peers.notes().follow(call, name):
        return note.value  # type: ignore[no-any-return]
    return own


def _text(path: Any) -> str:
    return os.fsdecode(path.numpy() if tf.is_tensor(path) else path)
