"""Time the parts of a step apart from the step. Nothing here writes to a model."""

import dataclasses
import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfmulti.compat.patching.hooks import is_library
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.input import batches
from tfmulti.input.batches import Batch
from tfmulti.log import logger
from tfmulti.training import signatures
from tfmulti.training.program import Program

_EFFECTS = ("Assign", "Scatter", "PyFunc", "Print", "Summary", "Collective", "Rng", "Insert")
_passes: weakref.WeakKeyDictionary[keras.Model, dict[Any, Any]] = weakref.WeakKeyDictionary()


def fastest(call: Callable[[], Any]) -> float:
    """The seconds of the quickest of several calls: more of them if they are short."""
    return in_turn([call], 0.02)[0]


def in_turn(calls: Sequence[Callable[[], Any]], seconds: float) -> list[float]:
    """The quickest time of each call. They alternate, so that a busy spell slows all alike."""
    rounds: list[list[float]] = []
    while len(rounds) < 3 or (sum(map(sum, rounds)) < seconds and len(rounds) < 20):
        rounds.append([_seconds(call) for call in calls])
    return [min(times) for times in zip(*rounds, strict=True)]


def _seconds(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    call()
    tf.test.experimental.sync_devices()
    return time.perf_counter() - began


def reduction(
    group: Group, values: Sequence[Sequence[tf.Tensor]], *, from_each: bool = False
) -> Callable[[], Any]:
    """A call that all-reduces `values[device][i]`, which have a first axis of 1, as a step does.

    It returns the sums, or `from_each` device the sums that it got.
    """

    def add(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        sums = [tf.reduce_sum(tensor, 0) for tensor in tensors]
        pairs = zip(tensors, sums, strict=True)
        return [tf.zeros_like(tensor) + total for tensor, total in pairs] if from_each else sums

    batch = dataclasses.replace(batches.of(list(values[0])), parts=values, total=group.replicas)
    return functools.partial(Program(group, add, "The sum"), batch)


def on_each(group: Group, make: Callable[[int], Sequence[tf.Tensor]]) -> list[list[tf.Tensor]]:
    """The tensors of `make(i)` on device i."""
    made = []
    for index, device in enumerate(group.devices):
        with tf.device(device):
            made.append([tf.identity(tensor) for tensor in make(index)])
    return made


def communication(group: Group, dense: Sequence[tf.TensorSpec]) -> float:
    """The seconds that summing these gradients takes because of their size."""
    if sum(gradient.shape.num_elements() for gradient in dense) < 10_000:
        return 0.0

    def seconds(shape: Callable[[Any], Any]) -> float:
        values = on_each(group, lambda _: [tf.ones([1, *shape(w)], w.dtype) for w in dense])
        return fastest(reduction(group, values))

    with groups.outside_scope():
        return max(seconds(lambda weight: weight.shape) - seconds(lambda _: [1]), 0.0)


def passes(model: keras.Model, sample: Any, rows: int) -> tuple[float, float] | None:
    """The seconds of a forward and backward pass over one row and over `rows`, on one device.

    None if such a pass would not stand for the step, or would leave a trace.
    """
    if not is_library(model.train_step) or model.run_eagerly or getattr(sample, "transform", None):
        return None
    try:
        batch = sample if isinstance(sample, Batch) else batches.of(sample)
        with groups.outside_scope():
            few, many = batch.head(1 + (rows > 2)), batch.head(rows)
            specs = tuple(signatures.covering([tf.type_spec_from_value(tensor)]) for tensor in many)
            known = _passes.setdefault(model, {})
            key = (batch.form.key, specs, *map(id, model.trainable_weights))
            if key not in known:
                known.clear()
                known[key] = _trace(model, batch, specs)
            if function := known[key]:
                least, whole = in_turn([lambda: function(*few), lambda: function(*many)], 0.4)
                return _one_row(min(least, whole), whole, rows), whole
    except Exception:  # whatever the user's layers make of this, their training is done and safe
        logger.debug("%s cannot be timed apart from its step.", model.name, exc_info=True)
    return None


def _one_row(least: float, whole: float, rows: int) -> float:
    """What one row would take in the kernels that the batch uses.

    A lone row takes a shortcut in matrix products, past a cost that depends on the weights alone.
    So `least` is the time for two rows, unless the batch has no more.
    """
    if rows > 2:
        return max(least - (whole - least) / (rows - 2), 0.0)
    return max(least, whole - least)  # the second row costs no more than the first


def dispatch(weights: int, devices: int) -> float:
    """An estimate of the seconds that a step takes with no rows, from the cost of an empty call."""
    return fastest(_empty()) * (3 + devices * (1 + weights / 10))


@functools.cache
def _empty() -> Any:
    return tf.function(lambda: tf.zeros(()), autograph=False)


def _trace(model: keras.Model, batch: Batch, specs: Sequence[tf.TypeSpec]) -> Any:
    reference, form = weakref.ref(model), batch.form

    def both_ways(*tensors: Any) -> Any:
        model: Any = reference()
        x, y, weight = keras.utils.unpack_x_y_sample_weight(form.fill(tensors))
        with keras.StatelessScope(collect_losses=True), tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x, training=True), weight)
        return [g for g in tape.gradient(loss, model.trainable_weights) if g is not None]

    function = tf.function(both_ways).get_concrete_function(*specs)
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    stateless = ("TensorScatter", "ScatterNd", "TensorList")
    kinds = {node.op for node in nodes if not node.op.startswith(stateless)}
    return None if any(effect in kind for kind in kinds for effect in _EFFECTS) else function
