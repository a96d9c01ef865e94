"""`BackupAndRestore` that resumes where an uninterrupted run would be.

The files are Keras's, and the rest of the state goes into its weights file. So one rename commits
a whole backup.
"""

import dataclasses
import json
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import keras
from keras.callbacks import CallbackList

from tfmulti.aliases import Array, Logs, Original
from tfmulti.checkpoint import folder, inventory, saving, state, values
from tfmulti.checkpoint.fits import Fit
from tfmulti.checkpoint.folder import METADATA, WEIGHTS, FolderClaim
from tfmulti.checkpoint.loading import Loader, WeightsLoader
from tfmulti.checkpoint.progress import Progress, describe
from tfmulti.checkpoint.state import Running, State
from tfmulti.compat import saving as compat
from tfmulti.compat.patching.hooks import is_library
from tfmulti.devices import group as groups
from tfmulti.devices import model_state
from tfmulti.devices.group import Group
from tfmulti.errors import Error
from tfmulti.input.position import Position
from tfmulti.log import logger
from tfmulti.multiworker import peers

Backup: TypeAlias = keras.callbacks.BackupAndRestore

# These callbacks count epochs, keep a best score or swap the weights, which a backup must hold too.
_COUNTING = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.SwapEMAWeights,
)


@dataclasses.dataclass
class _Use:
    """What a backup callback does for a model."""

    counting: Sequence[keras.callbacks.Callback] = ()  # the callbacks that it covers
    claim: FolderClaim | None = None  # the chief's, for the running or latest fit
    written: int | None = None  # the variables' checksum, if the running hook has backed them up


@dataclasses.dataclass
class _Uses:
    """The part of a model's state that has the `_Use` of each backup callback."""

    by_backup: weakref.WeakKeyDictionary[Backup, _Use] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )


def _use(backup: Backup, model: keras.Model | None = None) -> _Use:
    uses = model_state.of(model or backup.model).part(_Uses)
    return uses.by_backup.setdefault(backup, _Use())


def track(progress: Progress) -> None:
    """Until `untrack`, the model's backups hold its place in the data, and resume there."""
    model_state.of(progress.model).put(progress)


def untrack(progress: Progress) -> None:
    model_state.of(progress.model).remove(Progress)
    progress.folder.cleanup()
    for backup in progress.backups:  # Keras would also start the model's next `fit` at this epoch
        compat.resume_at(backup, None)


def finish(backups: Iterable[Backup]) -> None:
    """Their fit has run to its end, so the next one with such a folder is another fit."""
    for claim in filter(None, (_use(backup).claim for backup in backups)):
        claim.folder.finish(claim)


def listed_in(callbacks: CallbackList) -> list[Backup]:
    return [c for c in callbacks.callbacks if isinstance(c, keras.callbacks.BackupAndRestore)]


def arrange(callbacks: CallbackList, model: keras.Model) -> None:
    """Put a backup after the callbacks that count, so that it holds what they made of the epoch."""
    listed = callbacks.callbacks
    counting = [callback for callback in listed if isinstance(callback, _COUNTING)]
    for backup in listed_in(callbacks):
        _use(backup, model).counting = counting
        if counting and listed.index(backup) < (last := listed.index(counting[-1])):
            listed.insert(last, listed.pop(listed.index(backup)))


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
    use = _use(backup)
    stopped = any(getattr(callback, "stopped_epoch", 0) for callback in use.counting)
    now = dataclasses.replace(now, ended=now.ended or stopped, trained=inventory.trained(model))
    claim = use.claim = use.claim or _claim(backup)
    weights, metadata = claim.path(WEIGHTS), claim.path(METADATA)
    if not compat.files.exists(claim.place):
        compat.files.makedirs(claim.place)
    if backup.double_checkpoint and use.written is None:
        for path in filter(compat.files.exists, (weights, metadata)):
            with saving.atomic(f"{path}.bkp") as staged:
                compat.files.copy(path, staged)
    with saving.atomic(weights) as staged:
        model.save_weights(staged)
        checksum = values.write(staged, _values(model))
        state.write(staged, now, claim.origin, _named(backup))
    use.written = checksum if progress else None
    with saving.atomic(metadata) as staged:  # for plain Keras
        Path(staged).write_text(json.dumps({**compat.position(backup), "epoch": now.epoch}))


def amend(callbacks: CallbackList, *hooks: str) -> None:
    """After these hooks, write a backup again if a callback behind it has changed a variable."""
    listed = list(callbacks.callbacks)
    for at, backup in enumerate(listed):
        if isinstance(backup, keras.callbacks.BackupAndRestore):
            use = _use(backup)
            later = (getattr(callback, hook) for callback in listed[at + 1 :] for hook in hooks)
            if use.written is not None and not all(map(is_library, later)):
                now = (value for _, value in _values(backup.model))
                if inventory.checksum(now) != use.written:
                    write(backup)
            use.written = None


def restore(original: Original[None], backup: Backup, logs: Logs = None) -> None:
    """Resume from the chief's backup. No other worker looks at the folder."""
    model = backup.model
    group = groups.owner(model)
    if group is None or not model.built:  # Keras has the message for that
        original(backup, logs)
        return
    name = _find(group, backup)
    if name is None:
        return
    progress = model_state.of(model).find(Progress)
    with tempfile.TemporaryDirectory(prefix="tfmulti-") as passing:
        local = _fetch(group, name, progress.folder.name if progress else passing)
        with state.reading(name):
            found = state.read(local, _named(backup))
        found = found or _by_keras(group, name)
        loader = (Loader if found.has_values else WeightsLoader)(group, model, found, local, name)
        is_loaded = loader.begin()
    found.running.set_seeds(group, model)
    last = (backup.params or {}).get("epochs", 0) if found.ended else 0
    compat.resume_at(backup, max(found.epoch, last))
    if not group.worker:
        logger.info("Resuming %s, from %s.", describe(found.epoch, found.data.step), name)
    if progress:
        progress.resume(found, loader, is_loaded=is_loaded)


def _find(group: Group, backup: Backup) -> str | None:
    """The weights file of this fit's backup on the chief. If the chief refuses one, all do."""
    use, name, refused = _use(backup), None, None
    use.claim = use.written = None
    try:
        if not group.worker:
            use.claim = _claim(backup)
            name = use.claim.path(WEIGHTS) if use.claim.place else None
    except Error as error:
        refused = str(error)
    name, refused = peers.from_chief(group, "BackupAndRestore", [name, refused])
    if refused:
        raise Error(refused)
    return str(name) if name else None


def _claim(backup: Backup) -> FolderClaim:
    params = backup.params or {}
    length = [params.get("epochs"), params.get("steps")]
    data, initial_epoch = "", 0
    if progress := model_state.of(backup.model).find(Progress):
        data, initial_epoch = progress.data.passes.source, progress.initial_epoch
        length += progress.data.passes.batching
    numbers = [None if number is None else int(number) for number in length]
    fit = Fit.of(backup.model, data, initial_epoch, numbers)
    return folder.at(backup.backup_dir).claim(backup.model, fit)


def _fetch(group: Group, name: str, scratch: str) -> str:
    """A path where this worker can read the chief's file."""
    if group.worker:
        Path(scratch, WEIGHTS).write_bytes(peers.program().share("a backup", b""))
        return str(Path(scratch, WEIGHTS))
    local = folder.readable(name, scratch)
    if group.workers > 1:
        peers.program().share("a backup", Path(local).read_bytes())
    return local


def _by_keras(group: Group, weights: str) -> State:
    """The state of a backup that plain Keras wrote."""
    name, text = weights.removesuffix(WEIGHTS) + METADATA, '{"epoch": 0}'
    if not group.worker and compat.files.exists(name):
        with compat.files.File(name, "r") as file:
            text = file.read()
    text = peers.from_chief(group, "BackupAndRestore", text)
    with state.reading(name):
        epoch = json.loads(text)["epoch"]
    return State(epoch, Position(epoch))


def drop(original: Original[None], backup: Backup, logs: Logs = None) -> None:
    """The chief deletes this fit's backup."""
    if not groups.owner(backup.model):
        original(backup, logs)
        return
    claim = _use(backup).claim
    if claim and backup.delete_checkpoint:
        claim.delete()
    if not model_state.of(backup.model).find(Progress):  # a loop of the user's own
        finish([backup])
        compat.resume_at(backup, None)


def _values(model: keras.Model) -> Iterator[tuple[str, Array]]:
    if progress := model_state.of(model).find(Progress):
        return progress.values()
    return ((name, inventory.value(held)) for name, held in inventory.of(model).items())


def _named(backup: Backup) -> dict[str, keras.callbacks.Callback]:
    """The counting callbacks, under names that do not depend on which others a worker has."""
    counting = _use(backup).counting
    named: dict[str, keras.callbacks.Callback] = {}
    for callback in [*counting, backup]:
        kind = type(callback).__name__
        named[f"{kind}.{sum(name.startswith(f'{kind}.') for name in named)}"] = callback
    return named
