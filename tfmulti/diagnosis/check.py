"""`tfmulti.check`: train a few steps on one device and on all, and compare."""

import contextlib
import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from tfmulti.compat import parts
from tfmulti.devices import group as groups
from tfmulti.devices import mirroring
from tfmulti.devices.group import Group
from tfmulti.engine import pinned
from tfmulti.engine import replica as replicas
from tfmulti.engine.comparison import Comparison
from tfmulti.engine.replica import Findings
from tfmulti.engine.trial import ROWS, Trial
from tfmulti.errors import Error
from tfmulti.input import batches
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

    def __bool__(self) -> bool:
        return self.matches

    def table(self) -> Table:
        verdict = "match" if self.matches else "do not match"
        return Table(
            ("Steps", "Largest difference", "First layer that differs"),
            [(self.steps, f"{self.largest_difference:.2g}", self.first_layer or "none")],
            right=("Steps", "Largest difference"),
            title=f"{self.devices} devices {verdict} one device.",
            notes=self.notes,
        )


def check(
    build: Callable[[], keras.Model], data: Any, *, steps: int = 3, batch_size: int = 32
) -> CheckReport:
    """Train `build()` for a few steps on one device and on the scope's, from the same weights.

    Random layers draw the same numbers for a row in both runs, and TF32 is off.

    Args:
        build: Returns a new, compiled model.
        data: Arrays `x`, `(x, y)` or `(x, y, weights)`, or any iterable of batches.
        steps: How many batches to train on.
        batch_size: For arrays.
    """
    if isinstance(build, keras.Model) or not callable(build):
        raise Error("check takes a function that builds and compiles a model: check(build, data).")
    if steps < 1 or batch_size < 1:
        raise Error(f"steps and batch_size must be at least 1, not {steps} and {batch_size}.")
    group = groups.latest() or open_group()
    if group.replicas == 1 or group.workers > 1:
        raise Error(
            "check compares one device with several on one machine. Call it in one process, "
            "inside a scope of several devices, such as tfmulti.scope(virtual_devices=2)."
        )
    sample = list(itertools.islice(_batches(data, batch_size), steps))
    if not sample:
        raise Error("The data has no batches. Pass arrays, or a dataset that is not used up.")

    notes: list[str] = []
    try:
        return _compare(build, sample, group, notes)
    except Error as refusal:
        if not group.settings.trial:
            raise
        notes.append(f"fit refuses this model. {' '.join(str(refusal).splitlines())}")
    untried = dataclasses.replace(group, settings=dataclasses.replace(group.settings, trial=False))
    return dataclasses.replace(_compare(build, sample, untried, notes), matches=False)


def _compare(
    build: Callable[[], Any], sample: list[Any], group: Group, notes: list[str]
) -> CheckReport:
    report, drew = _attempt(build, sample, group, "by_row", notes)
    if drew and not report:  # layers such as MixUp pair rows at random, within a device's slice
        return _attempt(build, sample, group, "alike", notes)[0] or report
    return report


def _attempt(
    build: Callable[[], Any], sample: list[Any], group: Group, mode: pinned.Mode, notes: list[str]
) -> tuple[CheckReport, bool]:
    one, many = (
        _built(build, g, sample[0]) for g in (strategy.narrowed(group, group.devices[:1]), group)
    )
    for source, copy in zip(_state(one), _state(many), strict=True):
        copy.assign(source.numpy())
    start = [_values(weight) for weight in one.weights]
    layer, idle = _first_output_that_differs(many, group, sample[0], mode)

    effects = pinned.Effects()
    with pinned.pinning(mode, effects):
        for model, batch in itertools.product((one, many), sample):
            _train(model, batch)

    half = any(inner.compute_dtype in ("float16", "bfloat16") for inner in parts.layers(one))
    tolerance = HALF_TOLERANCE if half else TOLERANCE
    # Adam and its kin blow rounding up to a full step where a gradient is 0.
    compared = [
        (ours, _values(ours) - _values(theirs), _values(theirs) - before)
        for ours, theirs, before in zip(many.weights, one.weights, start, strict=True)
        if ours.path not in idle
    ]
    floor = 0.1 * max((np.linalg.norm(moved) for _, _, moved in compared), default=0)
    off = [
        weight
        for weight, error, moved in compared
        if not np.linalg.norm(error) <= tolerance * (np.linalg.norm(moved) + floor) + 1e-7
    ]
    if off and not layer:
        holders = (each for each in parts.layers(many) if any(w is off[0] for w in each.weights))
        layer = list(holders)[-1].name
    more = ["Random layers drew the same numbers for a row in both runs."] * effects.drew
    more += ["Half precision rounds more, so the tolerance is wider."] * half
    if off and not group.settings.sync_batch_norm:
        more.append("With sync_batch_norm=False, batch norm differs from one device by design.")
    largest = np.max([np.abs(error).max(initial=0) for _, error, _ in compared], initial=0)
    report = CheckReport(
        not layer, float(largest), layer, group.replicas, len(sample), (*notes, *more)
    )
    return report, effects.drew


def _built(build: Callable[[], Any], group: Group, batch: Any) -> keras.Model:
    state = random.getstate()  # which Keras's initializers take their seeds from
    with groups.entered(group):
        model = build()
    if not isinstance(model, keras.Model) or not model.compiled:
        raise Error("build() must return a compiled model: call model.compile(...) before return.")
    with groups.running(group):
        mirroring.adopt_model(group, model)  # it may have opened a scope of its own
    if not all(inner.built for inner in parts.layers(model)):
        _train(model, batch)  # before draws are pinned, which would pin initial weights too
        groups.forget_functions(model)
    random.setstate(state)
    return model


def _state(model: keras.Model) -> list[Any]:
    return [*model.weights, *(v for o in mirroring.optimizers_of(model) for v in o.variables)]


def _values(weight: Any) -> Any:
    return np.asarray(weight.numpy(), "float64")


def _train(model: keras.Model, batch: Any) -> None:
    # Not `train_on_batch`, which would turn a lone `x` into a tuple.
    with groups.running(groups.owner(model)):  # type: ignore[arg-type]
        model.make_train_function()
        model.train_function(iter([batch]))


def _batches(data: Any, batch_size: int) -> Iterator[Any]:
    if isinstance(data, keras.utils.PyDataset):
        return (data[i] for i in range(data.num_batches or 2**31))
    if not all(hasattr(leaf, "__array__") for leaf in tf.nest.flatten(data)):
        return (batch for batch in data)
    arrays = tf.nest.map_structure(np.asarray, tuple(data) if isinstance(data, list) else data)
    lengths = {len(array) for array in tf.nest.flatten(arrays)}
    if len(lengths) > 1:
        raise Error(f"The arrays differ in length: {sorted(lengths)}. Pass one label for each row.")
    return (
        tf.nest.map_structure(lambda array, at=start: array[at : at + batch_size], arrays)
        for start in range(0, max(lengths, default=0), batch_size)
    )


def _first_output_that_differs(
    model: keras.Model, group: Group, batch: Any, mode: pinned.Mode
) -> tuple[str | None, set[str]]:
    """The layer where a split forward pass first departs, and the weights with no gradient."""
    seen: dict[int, list[tuple[str, tf.Tensor]]] = {}
    names: list[str] = []
    usual = keras.Layer.__call__

    def spying(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        result = usual(layer, *args, **kwargs)
        if replica := replicas.current():
            seen[replica.local] += [(layer.name, value) for value in tf.nest.flatten(result)]
        return result

    def outputs_of_layers(element: Any) -> list[Any]:
        replica = replicas.current()
        assert replica is not None
        mine = seen.setdefault(replica.local, [])
        mine.clear()
        model.train_step(element)
        names[:] = [name for name, _ in mine]
        size = replica.share.size
        return [v if tf.is_tensor(v) and v.shape[:1] == [size] else None for _, v in mine]

    whole_batch = batches.of(batch)
    trial = Trial(group, outputs_of_layers, Findings())
    with (
        contextlib.suppress(Exception),  # then the weights alone decide
        groups.running(group),
        mock.patch.object(keras.Layer, "__call__", spying),
    ):
        sample = trial.sample(whole_batch, max(2, min(ROWS, whole_batch.total)))
        whole = trial.outcome(sample, mode, whole=True)
        index = Comparison(whole, trial.outcome(sample, mode)).differing_output(Findings())
        return None if index is None else names[index], whole.idle_weights()
    return None, set()
