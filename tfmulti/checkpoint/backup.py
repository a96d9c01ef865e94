"""`BackupAndRestore` that resumes where an uninterrupted run would be.

The files are Keras's, and the rest of the state goes into its weights file. So one rename commits
a whole backup.
"""

import dataclasses
import functools
import json
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import keras
from keras.callbacks import CallbackList

from tfmulti.aliases import Logs, Original
from tfmulti.checkpoint import saving, state
from tfmulti.checkpoint.progress import Progress, describe
from tfmulti.checkpoint.state import Running, State
from tfmulti.compat import saving as compat
from tfmulti.devices import group as groups
from tfmulti.devices import model_state
from tfmulti.devices.group import Group
from tfmulti.input.position import Position
from tfmulti.log import logger
from tfmulti.multiworker import peers
from tfmulti.training.hooks import optimizers

Backup: TypeAlias = keras.callbacks.BackupAndRestore

# These callbacks count epochs or keep a best score, which a backup must hold too.
_COUNTING = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)


@dataclasses.dataclass
class _Companions:
    """The part of a model's state that lists, for each backup, the callbacks that it covers."""

    counting: weakref.WeakKeyDictionary[Backup, list[keras.callbacks.Callback]] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )


def track(progress: Progress) -> None:
    """Until `untrack`, the model's backups hold its place in the data, and resume there."""
    model_state.of(progress.model).put(progress)


def untrack(progress: Progress) -> None:
    model_state.of(progress.model).remove(Progress)
    progress.folder.cleanup()


def arrange(original: Original[None], callbacks: CallbackList, model: keras.Model) -> None:
    """Put a backup after the callbacks that count, so that it holds what they made of the epoch."""
    if isinstance(model, keras.Model) and groups.owner(model):
        listed = callbacks.callbacks
        counting = [each for each in listed if isinstance(each, _COUNTING)]
        for backup in [
            each for each in listed if isinstance(each, keras.callbacks.BackupAndRestore)
        ]:
            model_state.of(model).part(_Companions).counting[backup] = counting
            if counting and listed.index(backup) < (last := listed.index(counting[-1])):
                listed.insert(last, listed.pop(listed.index(backup)))
    original(callbacks, model)


def back_up(original: Original[None], backup: Backup) -> None:
    """Write our backup in the place of Keras's, for a model of a scope."""
    if groups.owner(backup.model):
        write(backup)
    else:
        original(backup)


def write(backup: Backup) -> None:
    """Write a backup, on the chief."""
    model = backup.model
    if saving.leaves_to_chief(model):
        return
    epoch = compat.position(backup)["epoch"]
    progress = model_state.of(model).find(Progress)  # a loop of the user's own has none
    now = progress.state() if progress else State(epoch, Position(epoch), Running.of(model))
    if not compat.files.exists(backup.backup_dir):
        compat.files.makedirs(backup.backup_dir)
    weights, metadata = compat.backup_paths(backup)
    for path in filter(compat.files.exists, (weights, metadata) * backup.double_checkpoint):
        with saving.atomic(f"{path}.bkp") as staged:
            compat.files.copy(path, staged)
    with saving.atomic(weights) as staged:
        model.save_weights(staged)
        state.write(staged, now, _named(backup))
    with saving.atomic(metadata) as staged:  # for plain Keras
        Path(staged).write_text(json.dumps({**compat.position(backup), "epoch": now.epoch}))


def restore(original: Original[None], backup: Backup, logs: Logs = None) -> None:
    """Resume from the chief's backup. No other worker looks at the folder."""
    model = backup.model
    group = groups.owner(model)
    if group is None or not model.built:  # Keras has the message for that
        original(backup, logs)
        return
    path = compat.backup_paths(backup)[0]
    # A position without weights is what a kill leaves while Keras deletes the folder.
    if not peers.from_chief(
        group, "BackupAndRestore", not group.worker and compat.files.exists(path)
    ):
        return
    if group.replicas > 1 and model.optimizer is not None and not model.optimizer.built:
        optimizers.build(group, model.optimizer, model.trainable_weights)
    progress = model_state.of(model).find(Progress)
    with tempfile.TemporaryDirectory() as passing:
        folder = progress.folder.name if progress else passing
        local = _load(group, backup, functools.partial(original, backup, logs), folder)
        epoch = peers.from_chief(group, "BackupAndRestore", compat.resumed_at(model)) or 0
        found = state.read(local, _named(backup)) or State(epoch, Position(epoch))
    found.running.set_seeds(group, model)
    last = (backup.params or {}).get("epochs", 0) if found.ended else 0
    compat.resume_at(backup, max(found.epoch, last))
    if not group.worker:
        where = describe(found.epoch, found.data.step)
        logger.info("Resuming %s, from %s.", where, backup.backup_dir)
    if progress:
        progress.resume(found, local)


def _load(group: Group, backup: Backup, by_keras: Callable[[], None], folder: str) -> str:
    """Load the chief's weights. Returns a path where this worker can read the file."""
    path = compat.backup_paths(backup)[0]
    local = Path(folder, os.path.basename(path))
    if group.worker:
        local.write_bytes(peers.program().share("a backup", b""))
        backup.model.load_weights(local)
        return str(local)
    by_keras()
    if compat.files.is_remote_path(path):
        compat.files.copy(path, str(local))
    else:
        local = Path(path)
    if group.workers > 1:
        peers.program().share("a backup", local.read_bytes())
    return str(local)


def drop(original: Original[None], backup: Backup, logs: Logs = None) -> None:
    """The chief deletes the folder. Keras would also start the model's next `fit` at this epoch."""
    if not saving.leaves_to_chief(backup.model):
        original(backup, logs)
    if groups.owner(backup.model):
        compat.resume_at(backup, None)


def _named(backup: Backup) -> dict[str, keras.callbacks.Callback]:
    """The counting callbacks, under names that do not depend on which others a worker has."""
    counting = model_state.of(backup.model).part(_Companions).counting.get(backup, ())
    named: dict[str, keras.callbacks.Callback] = {}
    for callback in [*counting, backup]:
        kind = type(callback).__name__
        named[f"{kind}.{sum(name.startswith(f'{kind}.') for name in named)}"] = callback
    return named
