"""When a GPU runs out of memory, say what takes that memory and what to try next."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import tensorflow as tf
from rich.filesize import decimal

from tfmulti.aliases import Data, Function, Optimizer, Variable
from tfmulti.compat.state import variables
from tfmulti.devices import group as groups
from tfmulti.devices import keras_layouts, mirroring
from tfmulti.devices.group import HOST, Group
from tfmulti.devices.rescue import rescuing
from tfmulti.input import samples
from tfmulti.training import activations

# cuDNN, cuBLAS and XLA each have their own words, and a full disk has the same class of error.
# A copy to a full GPU fails with the last of these, as an `InternalError`.
_FULL = re.compile(
    r"out.of.memory|\bOOM\b|ALLOC(ATION)?_FAILED|failed to allocate memory"
    r"|Dst tensor is not initialized",
    re.IGNORECASE,
)


class OutOfMemoryError(tf.errors.ResourceExhaustedError):
    """Code that catches TensorFlow's error catches this one too."""


@dataclasses.dataclass(frozen=True)
class Needs:
    """In bytes, as on one GPU with the whole batch. None is what could not be found out."""

    weights: int
    gradients: int
    state: int | None
    activations: int | None
    laid_out: float | None = None  # on a mesh, the share of the weights that a GPU holds


def is_full(error: BaseException) -> bool:
    """Whether an error says that memory ran out."""
    return bool(_FULL.search(str(error)))


def is_too_large(error: BaseException) -> bool:
    """Whether a batch that was tried did not fit, by the error's class or by its words."""
    return isinstance(error, MemoryError | tf.errors.ResourceExhaustedError) or is_full(error)


@contextlib.contextmanager
def explained(
    group: Group | None, action: str, needs: Callable[[], Needs | None] = lambda: None
) -> Iterator[None]:
    """`action` is such as "in fit"."""
    try:
        with rescuing():
            yield
    except (tf.errors.ResourceExhaustedError, tf.errors.InternalError) as error:
        if isinstance(error, OutOfMemoryError) or not (group and group.has_gpus and is_full(error)):
            raise
        room = max(tf.config.experimental.get_memory_info(d)["peak"] for d in group.devices)
        text = describe(action, needs(), room, group.replicas, group.settings.shard)
        raise OutOfMemoryError(None, None, text) from None


def describe(action: str, needs: Needs | None, room: int, gpus: int, shard: str) -> str:
    """The message. `room` is how much a GPU held at most."""
    lines = [f"A GPU ran out of memory {action}, after TensorFlow had taken {decimal(room)} of it."]
    if needs:
        lines.append("Each GPU needs about:" if gpus > 1 else "It needs about:")
        for name, size in _on_each_gpu(needs, gpus, shard).items():
            lines.append(f"  {name:<17} {'not known' if size is None else decimal(size):>9}")
    return "\n".join([*lines, _advice(needs, room, gpus, shard)])


def _on_each_gpu(needs: Needs, gpus: int, shard: str) -> dict[str, int | None]:
    if share := needs.laid_out:  # how the activations are divided depends on each layer
        return {
            "weights": int(needs.weights * share),
            "gradients": int(needs.gradients * share),
            "optimizer's state": needs.state and int(needs.state * share),
            "activations": None,
        }
    for_state = 1 if shard == "none" else gpus
    return {
        "weights": needs.weights // (gpus if shard == "weights" else 1),
        "gradients": needs.gradients // for_state,
        "optimizer's state": needs.state and needs.state // for_state,
        "activations": needs.activations and needs.activations // gpus,
    }


def _advice(needs: Needs | None, room: int, gpus: int, shard: str) -> str:
    def total(setting: str) -> int:
        return sum(filter(None, _on_each_gpu(needs, gpus, setting).values())) if needs else 0

    if needs and needs.laid_out:
        return "Try a smaller batch_size, more GPUs, or layouts for more of the weights."
    if needs and 2 * (needs.activations or 0) // gpus > total(shard):
        if not needs.gradients:
            return "Try a smaller batch_size."
        return (
            "Try half the batch_size with gradient_accumulation_steps=2 in the optimizer, "
            'tfmulti.scope(dtype="fp16"), or tf.recompute_grad around each block.'
        )
    if gpus == 1:
        return 'Try several GPUs with tfmulti.scope(shard="weights"), or a smaller batch_size.'
    if shard == "weights":
        return "Try more GPUs, a smaller batch_size, or training fewer weights, as with LoRA."
    is_enough = needs and needs.state and shard == "none" and total("optimizer") < 0.8 * room
    setting = "optimizer" if is_enough else "weights"
    result = f", which brings that to about {decimal(total(setting))}" if needs else ""
    return f'Try tfmulti.scope(shard="{setting}"){result}.'


def of_model(model: keras.Model, call: str, arguments: Mapping[str, Data]) -> Needs:
    """For a call of Keras, such as "fit", with these arguments."""
    trains = call in ("fit", "train_on_batch")
    optimizers = mirroring.optimizers_of(model) if trains else []
    return Needs(
        activations.size(model.weights),
        activations.size(model.trainable_weights) if trains else 0,
        _attempt(lambda: sum(_state_size(optimizer, model) for optimizer in optimizers)),
        _attempt(lambda: _activations(model, call, arguments, trains)),
        _laid_out(model.weights),
    )


def of_trace(function: Function) -> Needs:
    """For the concrete function of a step."""
    weights = activations.size(variable for variable in function.variables if variable.trainable)
    others = activations.size(function.variables) - weights
    kept = _attempt(lambda: activations.size(activations.kept(function.graph))) or None
    return Needs(weights, weights, others, kept, _laid_out(function.variables))


def _laid_out(weights: Sequence[Variable]) -> float | None:
    if not any(map(keras_layouts.is_on_mesh, weights)):
        return None
    stored = map(variables.storage, weights)
    on_first = (v.shards.parts[0] if variables.is_sharded(v) else v for v in stored)
    return activations.size(on_first) / activations.size(weights)


def _attempt(estimate: Callable[[], int]) -> int | None:
    """The user's code runs again here, and no error of its own may hide the lack of memory."""
    with contextlib.suppress(Exception), groups.outside_scope(), tf.device(HOST):
        return estimate()
    return None


def _state_size(optimizer: Optimizer, model: keras.Model) -> int:
    """Even a built optimizer may lack slots by now, so a twin makes them for one small weight."""
    trained = variables.trained_by(optimizer) if optimizer.built else model.trainable_weights
    twin = type(optimizer).from_config(optimizer.get_config())
    weight = keras.Variable("zeros", (256, 256), "float32")
    twin.build([weight])
    slots = [variable for variable in twin.variables if len(variable.shape)]
    return activations.size(slots) * activations.size(trained) // activations.size([weight])


def _activations(model: keras.Model, call: str, arguments: Mapping[str, Data], trains: bool) -> int:
    x = arguments["x"]
    if not call.endswith("_on_batch"):
        first = samples.first(
            (x,) if tf.nest.is_nested(x) else x, arguments.get("batch_size") or 32
        )
        x = keras.utils.unpack_x_y_sample_weight(first)[0]
    x = tf.nest.map_structure(tf.convert_to_tensor, x)
    return activations.peak(activations.traced(model, x, trains=trains))
