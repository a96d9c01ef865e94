"""`tfmulti.check`: train a few steps on one device and on all, and compare."""

import contextlib
import dataclasses
import functools
import math
import random
from collections.abc import Callable, Iterable

import keras
import numpy as np
import tensorflow as tf

from tfmulti.aliases import Array, Data, Gradient, Nest
from tfmulti.compat import keras_models, saving
from tfmulti.compat.graph import reading, tracing
from tfmulti.config.values import whole_number
from tfmulti.devices import group as groups
from tfmulti.devices import mirroring
from tfmulti.devices.group import Group
from tfmulti.errors import Error
from tfmulti.input import batches, samples
from tfmulti.partition.rules.random import STREAMS
from tfmulti.runtime import strategy
from tfmulti.runtime.scope import open_group
from tfmulti.tables import Table, Tabular

# The difference that rounding explains, as a fraction of how far training moved the weights.
TOLERANCE = 0.01
HALF_TOLERANCE = 0.2


@dataclasses.dataclass(frozen=True)
class CheckReport(Tabular):
    """How training on all devices differed from training on one. True if they match."""

    matches: bool
    largest_difference: float  # in any one weight
    first_layer: str | None  # the name of the first layer that differs
    devices: int
    steps: int
    notes: tuple[str, ...] = ()
    comparable: bool = True  # False if one device gives NaN

    def __bool__(self) -> bool:
        return self.matches

    def table(self) -> Table:
        if not self.comparable:
            title = f"{self.devices} devices cannot be compared with one device."
            return Table((), [], title=title, notes=self.notes)
        verdict = "match" if self.matches else "do not match"
        return Table(
            ("Steps", "Largest difference", "First layer that differs"),
            [(self.steps, f"{self.largest_difference:.2g}", self.first_layer or "none")],
            right=("Steps", "Largest difference"),
            title=f"{self.devices} devices {verdict} one device.",
            notes=self.notes,
        )


def check(
    build: Callable[[], keras.Model], data: Data, *, steps: int = 3, batch_size: int = 32
) -> CheckReport:
    """Train `build()` for a few steps on one device and on the scope's, from the same weights.

    Both runs draw the same random numbers, and TF32 is off.

    Args:
        build: Returns a new, compiled model.
        data: Arrays `x`, `(x, y)` or `(x, y, weights)`, or any iterable of batches.
        steps: How many batches to train on.
        batch_size: The size of the batches that arrays are cut into.

    Example:
        >>> import keras, numpy as np, tfmulti
        >>> x, y = np.ones((8, 4)), np.ones((8, 1))
        >>> def build():
        ...     model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        ...     model.compile("sgd", "mse")
        ...     return model
        >>> with tfmulti.scope():
        ...     report = tfmulti.check(build, (x, y), steps=2, batch_size=4)
        >>> report.matches
        True
    """
    if isinstance(build, keras.Model) or not callable(build):
        raise Error("check takes a function that builds and compiles a model: check(build, data).")
    steps, batch_size = whole_number("steps", steps), whole_number("batch_size", batch_size)
    group = groups.latest() or open_group()
    if group.replicas == 1 or group.workers > 1:
        raise Error(
            "check compares one device with several on one machine. Call it in one process, "
            "inside a scope of several devices, such as tfmulti.scope(virtual_devices=2)."
        )
    sample = samples.some(data, batch_size, steps)
    reduced = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        return _compare(build, sample, dataclasses.replace(group, same_draws=True))
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(reduced)


def _compare(build: Callable[[], keras.Model], sample: list[Nest], group: Group) -> CheckReport:
    alone = strategy.narrowed(group, group.devices[:1])
    idle = _idle_weights(_built(build, alone, sample[0]), sample)
    one, many = (_built(build, devices, sample[0]) for devices in (alone, group))
    half = keras_models.is_half(one)
    tolerance = HALF_TOLERANCE if half else TOLERANCE
    for source, copy in zip(*map(mirroring.state_of, (one, many)), strict=True):
        copy.assign(source.numpy())
    start = [_values(weight) for weight in one.weights]
    is_finite = []
    for model in (one, many):
        with saving.fresh_global_seeds(), tracing.seeded(1):
            logs = [_train(model, batch) for batch in sample]
        losses = [log.get("loss", 0.0) for log in logs if isinstance(log, dict)]
        numbers = [*losses, *map(_values, model.trainable_weights)]
        is_finite.append(
            all(np.isfinite(np.asarray(number, "float64")).all() for number in numbers)
        )
    if not is_finite[0]:
        note = (
            f"One device gives NaN or infinity{'' if is_finite[1] else ' too'}, so the number of "
            "devices is not the cause. Look for NaN in the data, a label out of range, or a "
            "learning rate that is too high."
        )
        return CheckReport(False, math.nan, None, group.replicas, len(sample), (note,), False)

    # Adam and its kin blow rounding up to a full step where a gradient is 0.
    compared = [
        (ours, _minus(_values(ours), _values(theirs)), _minus(_values(theirs), before))
        for ours, theirs, before, skip in zip(many.weights, one.weights, start, idle, strict=True)
        if not skip
    ]
    floor = 0.1 * max((np.linalg.norm(moved) for _, _, moved in compared), default=0)
    off = [
        weight
        for weight, error, moved in compared
        if not np.linalg.norm(error) <= tolerance * (np.linalg.norm(moved) + floor) + 1e-7
    ]
    if off and one.jit_compile and group.settings.xla is not False and _has_streams(many):
        settings = dataclasses.replace(group.settings, xla=False)
        report = _compare(build, sample, dataclasses.replace(group, settings=settings))
        note = "XLA ignores the seeds of tf.random, so both runs were made without it."
        return dataclasses.replace(report, notes=(*report.notes, note))
    notes = ["Half precision rounds more, so the tolerance is wider."] if half else []
    if not is_finite[1]:
        notes.append("Only the run on several devices gives NaN or infinity.")
    if off and not group.settings.sync_batch_norm:
        notes.append("With sync_batch_norm=False, batch norm differs from one device by design.")
    largest = np.max([np.abs(error).max(initial=0) for _, error, _ in compared], initial=0)
    layer = _holder(many, off[0]) if off else None
    return CheckReport(
        not off and is_finite[1], float(largest), layer, group.replicas, len(sample), tuple(notes)
    )


def _holder(model: keras.Model, weight: keras.Variable) -> str:
    """The name of the innermost layer that has `weight`."""
    return str(
        [e for e in keras_models.layers(model) if any(w is weight for w in e.weights)][-1].name
    )


def _minus(values: Array, others: Array) -> Array:
    """Their difference, which is 0 where both are infinite, as in a mask."""
    difference = np.zeros_like(values)
    np.subtract(values, others, out=difference, where=values != others)
    return difference


def _has_streams(model: keras.Model) -> bool:
    """Whether the step draws from one of TensorFlow's stateful random ops."""
    traces = model.train_function.program.functions
    return any(op.type in STREAMS for trace in traces for op in reading.operations(trace.graph))


def _built(build: Callable[[], keras.Model], group: Group, batch: Nest) -> keras.Model:
    state = random.getstate()  # which Keras's initializers take their seeds from
    with groups.entered(group):
        model = build()
    if not isinstance(model, keras.Model) or not model.compiled:
        raise Error("build() must return a compiled model: call model.compile(...) before return.")
    with groups.running(group):
        mirroring.move_model(group, model)  # it may have opened a scope of its own
    if not all(inner.built for inner in keras_models.layers(model)):
        _train(model, batch)
        groups.forget_functions(model)
    random.setstate(state)
    return model


def _values(weight: keras.Variable) -> Array:
    return np.asarray(weight.numpy(), "float64")


def _train(model: keras.Model, batch: Nest) -> object:
    # Not `train_on_batch`, which would turn a lone `x` into a tuple.
    with groups.running(groups.owner(model)):  # type: ignore[arg-type]
        model.make_train_function()
        return model.train_function(iter([batch]))


def _idle_weights(model: keras.Model, sample: list[Nest]) -> list[bool]:
    """For each weight, whether its gradient is 0 but for rounding in every step.

    That holds for a bias before a batch norm. LoRA's first adapter is idle only until the second
    has moved, so this trains `model`, which is of no use afterwards.
    """
    rounding = 1e-2 if keras_models.is_half(model) else 1e-5
    steps: list[dict[int, float]] = []  # the norms of the gradients, by the id of the weight

    def measure(
        apply: Callable[..., object],
        gradients: Iterable[Gradient],
        trainable_variables: Iterable[keras.Variable] | None = None,
    ) -> object:
        gradients = list(gradients)
        weights = None if trainable_variables is None else list(trainable_variables)
        for gradient, weight in zip(gradients, weights or (), strict=False):
            if gradient is not None:
                norm = float(tf.linalg.global_norm([gradient]))
                steps[-1][id(weight)] = max(norm, steps[-1].get(id(weight), 0.0))
        return apply(gradients, weights)

    for optimizer in mirroring.optimizers_of(model):
        vars(optimizer)["apply"] = functools.partial(measure, optimizer.apply)
    # If an eager step fails, those that ran are judged.
    with contextlib.suppress(Exception), groups.running(groups.owner(model)):  # type: ignore[arg-type]
        for batch in map(batches.of, sample):
            steps.append({})
            model.train_step(batch.form.fill(batch.parts[0]))
    idle: set[int] = set()
    busy: set[int] = set()
    for norms in steps:
        floor = rounding * max(norms.values(), default=0)
        if floor < np.inf:  # loss scaling skips a step that overflows
            idle |= norms.keys()
            busy |= {key for key, norm in norms.items() if not norm <= floor}
    return [id(weight) in idle and id(weight) not in busy for weight in model.weights]
