"""The private parts of Keras's checkpoints and backups, and its random streams."""

import contextlib
from collections.abc import Iterator

import keras

from tfmulti.aliases import Logs
from tfmulti.compat import keras_models
from tfmulti.compat.patching import patches
from tfmulti.compat.patching.hooks import find

_state = find("keras.src.backend.common.global_state")

# Paths that may name a bucket.
files = find("keras.src.utils.file_utils")

# By these, a callback with an integer `save_freq` knows when it is next due.
BATCH_COUNTERS = ("_batches_seen_since_last_saving", "_last_batch_seen")

plain_logs = find("keras.src.utils.python_utils:pythonify_logs")


def model_of(
    callback: keras.callbacks.Callback | keras.callbacks.CallbackList,
) -> keras.Model | None:
    """A callback's model. A `CallbackList` that was given none lacks the attribute."""
    model = getattr(callback, "_model", None)
    return model if isinstance(model, keras.Model) else None


def keep_score(
    checkpoint: keras.callbacks.ModelCheckpoint, epoch: int, batch: int | None, logs: Logs
) -> None:
    """Update a `ModelCheckpoint`'s `best`, and write nothing."""
    checkpoint._should_save_model(epoch, batch, logs, checkpoint.filepath)


def backup_paths(backup: keras.callbacks.BackupAndRestore) -> tuple[str, str]:
    """The files of the weights and of the position."""
    return backup._weights_path, backup._training_metadata_path


def position(backup: keras.callbacks.BackupAndRestore) -> dict[str, int]:
    """What Keras writes to the file of the position."""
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
    usual = find("keras.src.utils.io_utils:print_msg")

    def show(text: object, *args: object, **kwargs: object) -> None:
        usual(str(text).replace(staged, path), *args, **kwargs)

    with patches.replaced("io_utils.print_msg", show):
        yield


def resumed_at(model: keras.Model) -> int | None:
    """The epoch that Keras read from a backup."""
    return model._initial_epoch  # type: ignore[no-any-return]


def seed_generators(model: keras.Model) -> list[keras.random.SeedGenerator]:
    """The random streams of the model's layers."""
    return [
        generator for layer in keras_models.layers(model) for generator in layer._seed_generators
    ]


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
