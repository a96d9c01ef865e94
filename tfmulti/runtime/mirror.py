"""Bring a model that was built or loaded elsewhere into a scope."""

import numbers
from collections.abc import Sequence
from typing import TypeVar

import keras

from tfmulti.config import settings
from tfmulti.devices import group as groups
from tfmulti.devices import mirroring
from tfmulti.devices.group import Group
from tfmulti.errors import RequestError
from tfmulti.log import logger
from tfmulti.model_parallel.split import is_split
from tfmulti.runtime import strategy
from tfmulti.runtime.scope import open_group
from tfmulti.training import generation

Model = TypeVar("Model", bound=keras.Model)


def mirror(model: Model) -> Model:
    """Put `model` on the scope's devices, with its weights, optimizer state and compile settings.

    The model is changed in place and returned. After the block, the scope is the one that was
    opened last; if there was none, devices are chosen as by `tfmulti.scope()`.

    Args:
        model: A Keras model that was built or loaded outside the scope.

    Example:
        >>> import keras, tfmulti
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> with tfmulti.scope():
        ...     tfmulti.mirror(model) is model
        True
    """
    _require_model(model)
    return _move(model, groups.latest() or open_group())


def multi_gpu_model(
    model: Model,
    gpus: int | Sequence[int] | None = None,
    cpu_merge: bool = True,
    cpu_relocation: bool = False,
) -> Model:
    """`mirror`, with the arguments of Keras 2's `multi_gpu_model`.

    Args:
        model: Changed in place and returned, so saving either name saves the trained weights.
        gpus: A count or a list of GPU numbers. With 0 or 1 the model stays on one device, unless
            it is inside a scope that divides one device into several logical ones.
        cpu_merge: Accepted so that old calls run. Every device keeps its own weights.
        cpu_relocation: Accepted so that old calls run, and has no effect.

    Example:
        >>> import keras, tfmulti
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> with tfmulti.scope():
        ...     parallel = tfmulti.multi_gpu_model(model)
        >>> parallel is model
        True
    """
    _require_model(model)
    if gpus is None:
        return mirror(model)
    if not isinstance(gpus, numbers.Integral):
        return _move(model, open_group(devices=gpus))
    count = int(gpus)
    if count < 0:
        raise RequestError(f"gpus={count} is not a count. Pass gpus=None for all free GPUs.")
    inside, group = groups.current(), groups.latest()
    if count <= 1 and (not inside or count == 0 or len(inside.uuids) <= 1):
        return _move(model, inside) if inside else model
    if group and count == group.replicas:
        return _move(model, group)
    if group and count < group.replicas and group.workers == 1:
        return _move(model, strategy.narrowed(group, group.devices[:count]))
    if inside:
        raise RequestError(
            f"Asked for gpus={count}, but the scope has {inside.replicas}. "
            f"Pass gpus={inside.replicas}, or open the scope with num_gpus={count}."
        )
    if settings.resolve().virtual_devices:
        return _move(model, open_group(virtual_devices=count))
    return _move(model, open_group(num_gpus=count))


def _require_model(model: object) -> None:
    if not isinstance(model, keras.Model):
        raise RequestError(
            f"Expected a Keras 3 model and got {type(model).__module__}.{type(model).__name__}. "
            "Build the model with `import keras`, and pass the model itself."
        )


def _move(model: Model, group: Group) -> Model:
    if is_split(model):
        raise RequestError(
            f"{model.name} came from split_model, and a copy of it on each device would undo that. "
            "Call its fit as it is."
        )
    wanted, has = group.settings.dtype, model.dtype_policy.name
    if wanted and wanted != has:
        logger.warning(
            "%s keeps the dtype policy that it was built with, %s. For %s, build it inside the "
            "block and load the weights into it.",
            model.name,
            has,
            wanted,
        )
    with groups.running(group):
        mirroring.move_model(group, model)
        generation.attach(model)
    return model
