"""The places where Keras writes files, prints and calls callbacks, and a backup's private parts."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from tfmulti.compat import parts
from tfmulti.compat.hooks import Around, find, wrap

_lib = find("keras.src.saving.saving_lib")
_io = find("keras.src.utils.io_utils")
_state = find("keras.src.backend.common.global_state")
_callbacks = keras.callbacks

# Paths that may name a bucket.
files = find("keras.src.utils.file_utils")

# By these, a callback with an integer `save_freq` knows when it is next due.
BATCH_COUNTERS = ("_batches_seen_since_last_saving", "_last_batch_seen")

plain_logs = find("keras.src.utils.python_utils:pythonify_logs")

LOADERS = [f"keras.{old}{new}" for old in ("", "_tf_keras.keras.") for new in ("saving", "models")]

# name: (owner, attribute, parameters that the hook relies on)
_POINTS = {
    # Every way to save a model ends in one of these.
    "save_model": (_lib, "save_model", ("model", "filepath")),
    "save_weights": (_lib, "save_weights_only", ("model", "filepath")),
    "save_h5": (find("keras.src.legacy.saving.legacy_h5_format"), "save_model_to_hdf5", ()),
    "export": (keras.Model, "export", ("filepath",)),
    # Nothing lies between these names and the error for a missing file.
    **{f"{name}.load_model": (find(name), "load_model", ("filepath",)) for name in LOADERS},
    # A backup is two files that must agree, and lacks the random streams.
    "back_up": (_callbacks.BackupAndRestore, "_save_model", ()),
    "restore": (_callbacks.BackupAndRestore, "on_train_begin", ()),
    "drop_backup": (_callbacks.BackupAndRestore, "on_train_end", ()),
    "callbacks": (_callbacks.CallbackList, "set_model", ("model",)),
    # Only the chief shows and writes.
    "checkpoint": (_callbacks.ModelCheckpoint, "_save_model", ("epoch", "batch", "logs")),
    "csv": (_callbacks.CSVLogger, "on_train_begin", ()),
    "tensorboard": (_callbacks.TensorBoard, "set_model", ("model",)),
    "print": (_io, "print_msg", ()),
    "ask": (_io, "ask_to_proceed_with_overwrite", ()),
    # After these the workers may differ.
    "load_weights": (keras.Model, "load_weights", ()),
    "set_weights": (keras.layers.Layer, "set_weights", ()),
    "train_begin": (_callbacks.CallbackList, "on_train_begin", ()),
    "train_end": (_callbacks.CallbackList, "on_train_end", ()),
    "epoch_begin": (_callbacks.CallbackList, "on_epoch_begin", ()),
    "epoch_end": (_callbacks.CallbackList, "on_epoch_end", ()),
    "batch_end": (_callbacks.CallbackList, "on_train_batch_end", ()),
    # Validation resets the metrics, which a backup of that epoch needs.
    "test_begin": (_callbacks.CallbackList, "on_test_begin", ()),
    # These two and batch_end read a step's results back, whether or not anyone wants them.
    "test_batch_end": (_callbacks.CallbackList, "on_test_batch_end", ("batch", "logs")),
    "predict_batch_end": (_callbacks.CallbackList, "on_predict_batch_end", ("batch", "logs")),
}


def install(hooks: Mapping[str, Around]) -> None:
    """Route each named point through its hook, for the life of the process."""
    for name, around in hooks.items():
        owner, attribute, parameters = _POINTS[name]
        wrap(owner, attribute, around, parameters)


def model_of(callback: Any) -> keras.Model | None:
    """A callback's model. A `CallbackList` that was given none lacks the attribute."""
    model = getattr(callback, "_model", None)
    return model if isinstance(model, keras.Model) else None


def keep_score(
    checkpoint: keras.callbacks.ModelCheckpoint, epoch: int, batch: Any, logs: Any
) -> None:
    """Update a `ModelCheckpoint`'s `best`, and write nothing."""
    checkpoint._should_save_model(epoch, batch, logs, checkpoint.filepath)


def backup_paths(backup: keras.callbacks.BackupAndRestore) -> tuple[str, str]:
    """The files of the weights and of the position."""
    return backup._weights_path, backup._training_metadata_path


def position(backup: keras.callbacks.BackupAndRestore) -> dict[str, int]:
    """What Keras writes to the second."""
    return {"epoch": backup._current_epoch, "batch": backup._last_batch_seen}


def resume_at(backup: keras.callbacks.BackupAndRestore, epoch: int | None) -> None:
    """Make the running `fit` start at `epoch`. With None, later ones start where they are told."""
    backup.model._initial_epoch = epoch
    backup._current_epoch = epoch or 0


def note_epoch(backup: keras.callbacks.BackupAndRestore, epoch: int) -> None:
    """Keras learns the epoch only at its end, and so misses `initial_epoch`."""
    backup._current_epoch = epoch


def call_in_order(callbacks: keras.callbacks.CallbackList) -> None:
    """Given one callback that is not in a list, Keras would call it during the next step."""
    callbacks._async_train = False


@contextlib.contextmanager
def printing(staged: str, path: str) -> Iterator[None]:
    """For a while, Keras's messages say `path` in place of `staged`."""
    usual = _io.print_msg
    _io.print_msg = lambda text, *args, **kw: usual(str(text).replace(staged, path), *args, **kw)
    try:
        yield
    finally:
        _io.print_msg = usual


def resumed_at(model: keras.Model) -> int | None:
    """The epoch that Keras read from a backup."""
    return model._initial_epoch  # type: ignore[no-any-return]


def seed_generators(model: keras.Model) -> list[keras.random.SeedGenerator]:
    """The random streams of the model's layers."""
    return [generator for layer in parts.layers(model) for generator in layer._seed_generators]


def global_seeds(*, create: bool) -> keras.random.SeedGenerator | None:
    """The stream behind `keras.random` calls that pass no seed, which is made on first use."""
    if create:
        find("keras.src.random.seed_generator:global_seed_generator")()
    return _state.get_global_attribute("global_seed_generator")


@contextlib.contextmanager
def fresh_global_seeds() -> Iterator[None]:
    """For a while, let that stream start from one fixed seed."""
    usual = global_seeds(create=False)
    _state.set_global_attribute("global_seed_generator", keras.random.SeedGenerator(1))
    try:
        yield
    finally:
        _state.set_global_attribute("global_seed_generator", usual)
