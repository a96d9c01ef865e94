"""`tfmulti.split_model`."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from tfmulti.compat import stages as compat
from tfmulti.config.values import whole_number
from tfmulti.devices import group as groups
from tfmulti.errors import RequestError
from tfmulti.log import counted, logger
from tfmulti.model_parallel import memory, plan
from tfmulti.model_parallel.keeper import Keeper
from tfmulti.model_parallel.pipeline import Pipeline
from tfmulti.model_parallel.placement import short_name
from tfmulti.model_parallel.route import batch_norms

_DEFAULT_BATCH_SIZE = 32  # as in `fit`


def split_model(
    build_or_model: keras.Model | Callable[[], keras.Model],
    *,
    at: str | keras.Layer | Sequence[str | keras.Layer] | None = None,
    micro_batches: int = 1,
    batch_size: int | None = None,
) -> keras.Model:
    """Spread one model's layers over the devices of the open scope, and return that model.

    Args:
        build_or_model: A Sequential or Functional model, or a function that returns one. The
            function runs on the host, so the whole model is never on one GPU.
        at: The first layer of each stage after the first. By default the cuts balance memory.
        micro_batches: The pieces that each batch is cut into, so that stages work at the same time.
            Batch norm then takes its statistics from each piece.
        batch_size: The batch size to balance memory for: by default the model's own, or else 32.
            It does not limit what `fit` is given.

    Returns:
        The model itself. `print(model.split_plan)` shows what each device holds.

    Example:
        >>> import keras, tfmulti
        >>> def build():
        ...     layers = [keras.layers.Dense(8, name=name) for name in ("hidden", "head")]
        ...     return keras.Sequential([keras.Input((8,)), *layers])
        >>> with tfmulti.scope():
        ...     model = tfmulti.split_model(build, at="head", micro_batches=2)
        >>> [stage.layers for stage in model.split_plan.stages]
        [('hidden',), ('head',)]
    """
    group = _open_group()
    micro_batches = whole_number("micro_batches", micro_batches)
    if batch_size is not None:
        batch_size = whole_number("batch_size", batch_size)
    names = None if at is None else _names(at, len(group.devices))

    with groups.outside_scope(), tf.device(groups.HOST):
        model = _built(build_or_model)
        calls = list(compat.calls(model))
        _check_layers(model, calls)
        declared = model.inputs[0].shape[:1] or (None,)
        batch_size = batch_size or declared[0] or _DEFAULT_BATCH_SIZE
        units = memory.units(model, calls, batch_size)
        if names is None:
            cuts = plan.balanced_cuts(units, len(group.devices))
        else:
            cuts = plan.named_cuts(units, names)
        homes = plan.assign(units, cuts, group.devices)
        compat.drive(model, Pipeline(model, calls, homes, micro_batches))
        Keeper(model, group, calls, homes).take_over()

    # Set directly, because Keras would search an attribute for state to track.
    vars(model)["split_plan"] = plan.SplitPlan(plan.stages(units, homes), batch_size, micro_batches)
    _report(model, len(group.devices))
    if len(group.devices) > 1 and (unit := plan.outsized(units, len(group.devices))):
        logger.warning(
            "The layer %s alone takes %d%% of the memory of %s. A layer cannot be cut, so the "
            'stages are very uneven. tfmulti.scope(shard="weights"), without split_model, divides '
            "each layer's weights among the devices.",
            "/".join(unit.path),
            100 * unit.bytes // sum(other.bytes for other in units),
            model.name,
        )
    return model


def is_split(model: keras.Model) -> bool:
    """Whether `model` came from `split_model`."""
    return compat.driver_of(model) is not None


def _open_group() -> groups.Group:
    group = groups.current()
    if group is None:
        raise RequestError(
            "split_model takes its devices from the open scope, and none is open. Type:\n"
            "  with tfmulti.scope():\n      model = tfmulti.split_model(build)"
        )
    if group.workers > 1:
        raise RequestError(
            f"split_model spreads a model over the devices of one process, but this job has "
            f"{group.workers} workers. Start it as one process, without `tfmulti launch` or "
            "TF_CONFIG, or drop split_model to mirror the model over the workers."
        )
    if group.settings.shard != "none":
        raise RequestError(
            f'split_model cannot be combined with shard="{group.settings.shard}": both divide the '
            'same devices\' memory. Drop split_model, or type tfmulti.scope(shard="none").'
        )
    return group


def _names(at: object, devices: int) -> list[str]:
    given = list(at) if isinstance(at, list | tuple) else [at]
    names = [layer.name if isinstance(layer, keras.Layer) else layer for layer in given]
    if not all(isinstance(name, str) for name in names):
        raise RequestError(
            f'at takes layers or their names, such as at=["block3_conv1"], not {at!r}.'
        )
    if len(names) >= devices:
        raise RequestError(
            f"at={names} makes {len(names) + 1} stages, but the scope has only "
            f"{counted(devices, 'device')}. Name fewer layers, or leave out at=."
        )
    return list(map(str, names))


def _built(source: keras.Model | Callable[[], keras.Model]) -> keras.Model:
    model = source
    if callable(source) and not isinstance(source, keras.Layer):
        model = source()
    if not isinstance(model, keras.Model):
        what = "was given" if model is source else "was given a function that returned"
        raise RequestError(
            f"split_model needs a Keras model or a function that returns one, but {what} "
            f"{type(model).__name__}."
        )
    if compat.graph_of(model) is not None:
        return model
    if type(model).call is keras.Sequential.call:
        raise RequestError(
            f"Cannot split {model.name!r}, because the shapes in it are not known. Start the "
            "Sequential with keras.Input(shape), and give compute_output_shape to any layer "
            "that Keras cannot trace."
        )
    raise RequestError(
        f"Cannot split {model.name!r}: {type(model).__name__} has no graph of layers to cut, or "
        "runs its own call(). Connect its layers as keras.Model(inputs, outputs). A subclass made "
        "that way can keep its train_step."
    )


def _check_layers(model: keras.Model, calls: Sequence[compat.LayerCall]) -> None:
    if not calls:
        raise RequestError(f"Cannot split {model.name!r}: it has no layers.")
    for layer in compat.layers_in(model):
        if isinstance(layer, keras.layers.TFSMLayer):
            raise RequestError(
                f"Cannot split {model.name!r}: the weights of {layer.name!r} belong to a "
                "SavedModel and cannot be moved. Load that part from a .keras file instead."
            )


def _report(model: keras.Model, devices: int) -> None:
    split = model.split_plan
    logger.info(
        "%s is split over %s. print(model.split_plan) shows how.",
        model.name,
        ", ".join(short_name(stage.device) for stage in split.stages),
    )
    if len(split.stages) < devices:
        logger.warning(
            "%s is cut into %d of %d possible stages, so some of the scope's devices stay idle.",
            model.name,
            len(split.stages),
            devices,
        )
    if split.micro_batches > 1 and batch_norms(model):
        logger.warning(
            "With micro_batches=%d, batch norm takes its statistics from each micro-batch, so "
            "training differs from one device's. With micro_batches=1 it is the same.",
            split.micro_batches,
        )
