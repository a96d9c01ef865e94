"""The private parts of Keras's checkpoints and backups, and its random streams."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from tfmulti.aliases import Function, Logs, Nest
from tfmulti.compat import keras_models
from tfmulti.compat.graph import calls, origins
from tfmulti.compat.patching.hooks import find

_state = find("keras.src.backend.common.global_state")

# Paths that may name a bucket.
files = find("keras.src.utils.file_utils")

# By these, a callback with an integer `save_freq` knows when it is next due.
BATCH_COUNTERS = ("_batches_seen_since_last_saving", "_last_batch_seen")
# Whether a `SwapEMAWeights` has put the averages in the place of the weights.
SWAPPED = "_ema_weights_in_model"

plain_logs = find("keras.src.utils.python_utils:pythonify_logs")


def model_of(
    callback: keras.callbacks.Callback | keras.callbacks.CallbackList,
) -> keras.Model | None:
    """A callback's model. A `CallbackList` that was given none lacks the attribute."""
    model = getattr(callback, "_model", None)
    return model if isinstance(model, keras.Model) else None


def due(
    checkpoint: keras.callbacks.ModelCheckpoint, epoch: int, batch: int | None, logs: Logs
) -> str | None:
    """Update a `ModelCheckpoint`'s `best`, and return the path that it would now write, if any."""
    path: str = checkpoint._get_file_path(epoch, batch, logs)
    return path if checkpoint._should_save_model(epoch, batch, logs, path) else None


def save_weights(model: keras.Model, path: str) -> None:
    """Write a weights file in place, on this worker and unseen by the others."""
    inspect.unwrap(find("keras.src.saving.saving_lib:save_weights_only"))(model, path)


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


def step_traces(function: Callable[..., Nest]) -> list[Function]:
    """The traces of the step so far, in Keras's own train function. The user's shows none."""
    closure = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    if (step := closure.get("one_step_on_data")) is None:
        return []
    step = inspect.unwrap(step, stop=lambda inner: hasattr(inner, "get_concrete_function"))
    return calls.traces(step) if hasattr(step, "get_concrete_function") else []


def noting_handles(handles: list[tf.Tensor]) -> contextlib.AbstractContextManager[None]:
    """For a while, add the resource handles that this thread's eager ops take."""

    def note(op_type: str, inputs: Sequence[object], outputs: Sequence[tf.Tensor]) -> None:
        handles.extend(t for t in inputs if isinstance(t, tf.Tensor) and t.dtype == tf.resource)

    return origins.watching(note)


def variable_spec(handle: tf.Tensor) -> tf.TensorSpec | None:
    """What a handle's variable holds. None for another resource, such as a look-up table."""
    held = list(getattr(getattr(handle, "_handle_data", None), "shape_and_type", []))
    if len(held) != 1 or tf.as_dtype(held[0].dtype) in (tf.variant, tf.resource):
        return None
    return tf.TensorSpec(tf.TensorShape(held[0].shape), held[0].dtype)


def adapters(model: keras.Model) -> list[keras.Variable]:
    """The first factor of each LoRA adapter. The second starts at zero, and this one must not."""
    names = ("lora_kernel_a", "lora_embeddings_a")
    layers = keras_models.layers(model)
    return [getattr(layer, name) for layer in layers for name in names if hasattr(layer, name)]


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
