"""`BackupAndRestore` that resumes where an uninterrupted run would be.

The files are Keras's. Its weights file also gets a group "tfmulti", which Keras ignores, with the
epoch, the random streams and the callbacks' counters. So one rename commits a whole backup.
"""

import json
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import h5py
import keras

from tfmulti.checkpoint import saving
from tfmulti.compat import saving as compat
from tfmulti.compat import variables
from tfmulti.devices import group as groups
from tfmulti.devices import mirroring
from tfmulti.devices.group import Group
from tfmulti.input import epochs
from tfmulti.log import logger
from tfmulti.multiworker import peers
from tfmulti.training import optimizers

Original = Callable[..., Any]
Backup: TypeAlias = keras.callbacks.BackupAndRestore

_KEY = "tfmulti"
_COUNTING = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)
_COUNTERS = {"best": float, "best_epoch": int, "cooldown_counter": int, "wait": int}

_beside: weakref.WeakKeyDictionary[Backup, list[Any]] = weakref.WeakKeyDictionary()


def arrange(original: Original, callbacks: Any, model: keras.Model) -> None:
    """Put a backup after the callbacks that count, so that it holds what they made of the epoch."""
    if isinstance(model, keras.Model) and groups.owner(model):
        listed = callbacks.callbacks
        counting = [each for each in listed if isinstance(each, _COUNTING)]
        for backup in [
            each for each in listed if isinstance(each, keras.callbacks.BackupAndRestore)
        ]:
            _beside[backup] = counting
            if counting and listed.index(backup) < (last := listed.index(counting[-1])):
                listed.insert(last, listed.pop(listed.index(backup)))
    original(callbacks, model)


def back_up(original: Original, backup: Backup) -> None:
    """Write a backup, on the chief."""
    model = backup.model
    if not groups.owner(model):
        original(backup)
        return
    if saving.leaves_to_chief(model):
        return
    if not compat.files.exists(backup.backup_dir):
        compat.files.makedirs(backup.backup_dir)
    weights, metadata = compat.backup_paths(backup)
    for path in filter(compat.files.exists, (weights, metadata) * backup.double_checkpoint):
        with saving.whole(f"{path}.bkp") as staged:
            compat.files.copy(path, staged)
    with saving.whole(weights) as staged:
        model.save_weights(staged)
        with h5py.File(staged, "r+") as file:
            _write(file.create_group(_KEY), backup)
    with saving.whole(metadata) as staged:  # for plain Keras
        Path(staged).write_text(json.dumps(compat.position(backup)))


def restore(original: Original, backup: Backup, logs: Any = None) -> None:
    """Resume from the chief's backup. No other worker looks at the folder."""
    model = backup.model
    group = groups.owner(model)
    if group is None or not model.built:  # Keras has the message for that
        original(backup, logs)
        return
    path = compat.backup_paths(backup)[0]
    # A position without weights is what a kill leaves while Keras deletes the folder.
    if not peers.chiefs(group, "BackupAndRestore", not group.worker and compat.files.exists(path)):
        return
    if group.replicas > 1 and model.optimizer is not None and not model.optimizer.built:
        optimizers.build(group, model.optimizer, model.trainable_weights)
    with tempfile.TemporaryDirectory() as folder:
        local = Path(folder, os.path.basename(path))
        if group.worker:
            local.write_bytes(peers.program().share("a backup", b""))
            model.load_weights(local)
        else:
            original(backup, logs)
            if compat.files.is_remote_path(path):
                compat.files.copy(path, str(local))
            else:
                local = Path(path)
            if group.workers > 1:
                peers.program().share("a backup", local.read_bytes())
        epoch = peers.chiefs(group, "BackupAndRestore", compat.resumed_at(model)) or 0
        state: dict[str, Any] = {"epoch": epoch}
        with h5py.File(local, "r") as file:
            state = _read(file[_KEY], backup, group) if _KEY in file else state
    compat.resume_at(backup, state["epoch"])
    if not group.worker:
        logger.info("Resuming after epoch %d, from %s.", state["epoch"], backup.backup_dir)
    if data := epochs.of_training(model):
        data.resume(state.get("data") or {"finished": state["epoch"]})


def drop(original: Original, backup: Backup, logs: Any = None) -> None:
    """The chief deletes the folder. Keras would also start the model's next `fit` at this epoch."""
    if not saving.leaves_to_chief(backup.model):
        original(backup, logs)
    if groups.owner(backup.model):
        compat.resume_at(backup, None)


def _write(into: h5py.Group, backup: Backup) -> None:
    data, shared = epochs.of_training(backup.model), compat.global_seeds(create=False)
    counters = {}
    for name, callback in _named(backup).items():
        values = {key: getattr(callback, key, None) for key in _COUNTERS}
        counters[name] = {k: _COUNTERS[k](v) for k, v in values.items() if v is not None}
        for i, weight in enumerate(getattr(callback, "best_weights", None) or ()):
            into[f"{name}/{i}"] = weight
    state = {
        "format": 1,
        "epoch": compat.position(backup)["epoch"],
        "data": data and data.position(within_epoch=backup.save_freq != "epoch"),
        "seeds": [each.state.numpy().tolist() for each in compat.seed_generators(backup.model)],
        "global_seed": shared and shared.state.numpy().tolist(),
        "counters": counters,
    }
    into["state"] = json.dumps(state)


def _read(source: h5py.Group, backup: Backup, group: Group) -> dict[str, Any]:
    state: dict[str, Any] = json.loads(source["state"][()])
    streams = list(zip(compat.seed_generators(backup.model), state["seeds"], strict=False))
    if state["global_seed"] and (shared := compat.global_seeds(create=True)):
        mirroring.adopt_variables(group, [shared.state])
        streams.append((shared, state["global_seed"]))
    for generator, seed in streams:
        for copy in variables.copies(generator.state):
            copy.assign(seed)
    for name, callback in _named(backup).items():
        vars(callback).update(state["counters"].get(name, {}))
        if name in source:
            callback.best_weights = [source[f"{name}/{i}"][()] for i in range(len(source[name]))]
    return state


def _named(backup: Backup) -> dict[str, Any]:
    """The counting callbacks, under names that do not depend on which others a worker has."""
    named: dict[str, Any] = {}
    for callback in _beside.get(backup, ()):
        kind = type(callback).__name__
        named[f"{kind}.{sum(name.startswith(f'{kind}.') for name in named)}"] = callback
    return named
