"""`tfmulti.split_model`."""

import contextlib
import functools
import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from absl import logging

from tfmulti.compat import stages as compat
from tfmulti.engine import group as groups
from tfmulti.errors import Error
from tfmulti.stages import memory, plan, state
from tfmulti.stages.pipeline import Pipeline
from tfmulti.stages.route import batch_norms

_STEPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
_COPIES = ("save", "save_weights", "load_weights", "get_weights", "set_weights")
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
            function runs on the host, so the whole model is never on one card.
        at: The first layer of each stage after the first. By default the cuts balance memory.
        micro_batches: The pieces that each batch is cut into, so that stages work at the same time.
            Batch norm then takes its statistics from each piece.
        batch_size: The batch size to balance memory for: by default the model's own, or else 32.
            It does not limit what `fit` is given.

    `print(model.split_plan)` shows what each device holds.
    """
    group = _open_group()
    micro_batches = _count("micro_batches", micro_batches)
    if batch_size is not None:
        batch_size = _count("batch_size", batch_size)
    names = None if at is None else _names(at, len(group.devices))

    with groups.aside(), tf.device(groups.HOST):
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
        _place(model, calls, homes, micro_batches)
        _take_over(model, group, homes)

    # Set directly, because Keras would search an attribute for state to track.
    vars(model)["split_plan"] = plan.Plan(plan.stages(units, homes), batch_size, micro_batches)
    _report(model, len(group.devices))
    return model


def is_split(model: Any) -> bool:
    """Whether `model` came from `split_model`."""
    return compat.driver_of(model) is not None


def _open_group() -> groups.Group:
    group = groups.current()
    if group is None:
        raise Error(
            "split_model takes its devices from the open scope, and none is open. Type:\n"
            "  with tfmulti.scope():\n      model = tfmulti.split_model(build)"
        )
    if group.workers > 1:
        raise Error(
            f"split_model spreads a model over the devices of one process, but this job has "
            f"{group.workers} workers. Start it as one process, without `tfmulti launch` or "
            "TF_CONFIG, or drop split_model to mirror the model over the workers."
        )
    return group


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise Error(f"{name} must be a whole number from 1 up, such as {name}=4, not {value!r}.")
    return int(value)


def _names(at: Any, devices: int) -> list[str]:
    given = list(at) if isinstance(at, list | tuple) else [at]
    names = [each.name if isinstance(each, keras.Layer) else each for each in given]
    if not all(isinstance(name, str) for name in names):
        raise Error(f'at takes layers or their names, such as at=["block3_conv1"], not {at!r}.')
    if len(names) >= devices:
        raise Error(
            f"at={names} makes {len(names) + 1} stages, but the scope has only {devices} "
            f"device{'s' * (devices > 1)}. Name fewer layers, or leave at out to balance the stages."
        )
    return names


def _built(source: Any) -> Any:
    model = source
    if callable(source) and not isinstance(source, keras.Layer):
        model = source()
    if not isinstance(model, keras.Model):
        what = "was given" if model is source else "was given a function that returned"
        raise Error(
            f"split_model needs a Keras model or a function that returns one, but {what} "
            f"{type(model).__name__}."
        )
    if compat.graph_of(model) is not None:
        return model
    if type(model).call is keras.Sequential.call:
        raise Error(
            f"Cannot split {model.name!r}, because the shapes in it are not known. Start the "
            "Sequential with keras.Input(shape), and give compute_output_shape to any layer "
            "that Keras cannot trace."
        )
    raise Error(
        f"Cannot split {model.name!r}: {type(model).__name__} has no graph of layers to cut, or "
        "runs its own call(). Connect its layers as keras.Model(inputs, outputs). A subclass made "
        "that way can keep its train_step."
    )


def _check_layers(model: Any, calls: Sequence[compat.Call]) -> None:
    if not calls:
        raise Error(f"Cannot split {model.name!r}: it has no layers.")
    for layer in compat.layers_in(model):
        if isinstance(layer, keras.layers.TFSMLayer):
            raise Error(
                f"Cannot split {model.name!r}: the weights of {layer.name!r} belong to a SavedModel "
                "and cannot be moved. Load that part from a .keras file instead."
            )


def _place(model: Any, calls: Sequence[compat.Call], homes: list[str], micro_batches: int) -> None:
    devices: dict[int, list[str]] = {}
    placed: set[int] = set()
    for call, device in zip(calls, homes, strict=True):
        devices.setdefault(id(call.operation), []).append(device)
        if isinstance(call.operation, keras.Layer):
            held = [*call.operation.variables, *call.operation.metrics_variables]
            state.move((v for v in held if id(v) not in placed), device)
            placed.update(map(id, held))
    # What a subclass holds beside its graph is used after it, by the loss or the step.
    state.move((v for v in model.variables if id(v) not in placed), homes[-1])

    for layer in compat.layers_in(model):
        if isinstance(layer, keras.Model):
            groups.assign(layer, None)
            compat.forget_strategy(layer)
    compat.drive(model, Pipeline(model, devices, micro_batches))


def _take_over(model: Any, group: groups.Group, homes: list[str]) -> None:
    """Have the model's methods act the same inside the block and after it.

    They are wrapped on the instance: its class, which is what a saved file names, stays its own.
    """
    spans_devices = len(set(homes)) > 1

    def settle(asked_for_xla: bool) -> None:
        state.adopt_compiled(model, homes[0], homes[-1])
        if spans_devices or group.settings.xla is False:
            model.jit_compile = False
        if spans_devices and asked_for_xla:
            warnings.warn(
                "XLA cannot compile a step that spans devices, so this split model runs without it.",
                stacklevel=2,
            )

    @contextlib.contextmanager
    def on(device: str) -> Iterator[None]:
        with groups.running(group), tf.device(device):
            yield

    @contextlib.contextmanager
    def stepping() -> Iterator[None]:
        with on(homes[0]):
            if spans_devices and model.jit_compile:  # set by hand since `compile`
                settle(asked_for_xla=True)
            yield

    @contextlib.contextmanager
    def exporting() -> Iterator[None]:
        # A SavedModel would keep the devices of its ops, so it is traced as an unsplit model.
        with on(groups.HOST), compat.visiting(lambda _, call, args, kw: call(*args, **kw)):
            yield

    def compile_(*args: Any, **kwargs: Any) -> None:
        with on(homes[0]):
            type(model).compile(model, *args, **kwargs)
            settle(asked_for_xla=kwargs.get("jit_compile") is True)

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise Error("A split model's layers are fixed. Add or remove them before split_model.")

    def within(name: str, surroundings: Callable[[], Any]) -> Callable[..., Any]:
        @functools.wraps(getattr(model, name))
        def method(*args: Any, **kwargs: Any) -> Any:
            with surroundings():
                return getattr(type(model), name)(model, *args, **kwargs)

        return method

    methods = {name: within(name, stepping) for name in _STEPS}
    methods |= {name: within(name, lambda: on(groups.HOST)) for name in _COPIES}
    methods |= {"compile": compile_, "export": within("export", exporting)}
    if isinstance(model, keras.Sequential):
        methods |= {"add": refuse, "pop": refuse}
    vars(model).update(methods)
    settle(asked_for_xla=group.settings.xla is True)


def _report(model: Any, devices: int) -> None:
    split = model.split_plan
    logging.info("Split %s:\n%s", model.name, split)
    if len(split.stages) < devices:
        warnings.warn(
            f"{model.name!r} is cut into {len(split.stages)} of {devices} possible stages, so some "
            "of the scope's devices stay idle.",
            stacklevel=3,
        )
    if split.micro_batches > 1 and batch_norms(model):
        warnings.warn(
            f"With micro_batches={split.micro_batches}, batch norm takes its statistics from each "
            "micro-batch, so training differs from one device's. micro_batches=1 is the same.",
            stacklevel=3,
        )
