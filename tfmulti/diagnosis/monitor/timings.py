"""Time the parts of a step apart from the step. Nothing here writes to a model."""

import dataclasses
import functools
import time
import weakref
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from tfmulti.aliases import Function, Nest
from tfmulti.compat.patching.hooks import is_library
from tfmulti.devices import group as groups
from tfmulti.devices import model_state
from tfmulti.devices.group import Group
from tfmulti.input import batches
from tfmulti.input.batches import Batch
from tfmulti.log import logger
from tfmulti.partition import effects
from tfmulti.training import signatures
from tfmulti.training.program import Program


@dataclasses.dataclass(frozen=True)
class _Traced:
    """The part of a model's state that keeps the last forward and backward pass to be timed."""

    key: object  # the kind of batch and the weights that it was traced for
    function: "Function | None"


def fastest(call: Callable[[], object]) -> float:
    """The seconds of the quickest of several calls: more of them if they are short."""
    return in_turn([call], 0.02)[0]


def in_turn(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """The quickest time of each call. They alternate, so that a busy spell slows all alike."""
    rounds: list[list[float]] = []
    while len(rounds) < 3 or (sum(map(sum, rounds)) < seconds and len(rounds) < 20):
        rounds.append([_seconds(call) for call in calls])
    return [min(times) for times in zip(*rounds, strict=True)]


def _seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    tf.test.experimental.sync_devices()
    return time.perf_counter() - began


def reduction(
    group: Group, values: Sequence[Sequence[tf.Tensor]], *, from_each: bool = False
) -> Callable[[], Nest]:
    """A call that all-reduces `values[device][i]`, which have a first axis of 1, as a step does.

    It returns the sums, or `from_each` device the sums that it got.
    """

    def all_reduce(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        sums = [tf.reduce_sum(tensor, 0) for tensor in tensors]
        pairs = zip(tensors, sums, strict=True)
        return [tf.zeros_like(tensor) + total for tensor, total in pairs] if from_each else sums

    batch = dataclasses.replace(batches.of(list(values[0])), parts=values, total=group.replicas)
    return functools.partial(Program(group, all_reduce, "The sum"), batch)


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

    def seconds(shape: Callable[[tf.TensorSpec], Sequence[int]]) -> float:
        values = on_each(group, lambda _: [tf.ones([1, *shape(w)], w.dtype) for w in dense])
        return fastest(reduction(group, values))

    with groups.outside_scope():
        return max(seconds(lambda weight: weight.shape) - seconds(lambda _: [1]), 0.0)


def passes(model: keras.Model, sample: Batch | Nest, examples: int) -> tuple[float, float] | None:
    """The seconds of one device's forward and backward pass over 1 and over `examples`.

    None if such a pass would not stand for the step, or would leave a trace.
    """
    if not is_library(model.train_step) or model.run_eagerly or getattr(sample, "transform", None):
        return None
    try:
        batch = sample if isinstance(sample, Batch) else batches.of(sample)
        with groups.outside_scope():
            few, many = batch.head(1 + (examples > 2)), batch.head(examples)
            specs = tuple(signatures.covering([tf.type_spec_from_value(tensor)]) for tensor in many)
            state = model_state.of(model)
            key = (batch.form.key, specs, *map(id, model.trainable_weights))
            traced = state.find(_Traced)
            if traced is None or traced.key != key:
                traced = state.put(_Traced(key, _trace(model, batch, specs)))
            if function := traced.function:
                least, whole = in_turn([lambda: function(*few), lambda: function(*many)], 0.4)
                return _one_example(min(least, whole), whole, examples), whole
    except Exception:  # whatever the user's layers make of this, their training is done and safe
        logger.debug("%s cannot be timed apart from its step.", model.name, exc_info=True)
    return None


def _one_example(least: float, whole: float, examples: int) -> float:
    """What one example would take in the kernels that the batch uses.

    A lone example takes a shortcut in matrix products, past a cost that depends only on weights.
    So `least` is the time for two examples, unless the batch has no more.
    """
    if examples > 2:
        return max(least - (whole - least) / (examples - 2), 0.0)
    return max(least, whole - least)  # the second example costs no more than the first


def dispatch(weights: int, devices: int) -> float:
    """Estimate the seconds of a step with no examples, from the cost of an empty call."""
    return fastest(_empty()) * (3 + devices * (1 + weights / 10))


@functools.cache
def _empty() -> tf.types.experimental.PolymorphicFunction:
    return tf.function(lambda: tf.zeros(()), autograph=False)


def _trace(model: keras.Model, batch: Batch, specs: Sequence[tf.TypeSpec]) -> "Function | None":
    reference, form = weakref.ref(model), batch.form

    def both_ways(*tensors: tf.Tensor) -> list[tf.Tensor]:
        model: keras.Model = reference()
        x, y, weight = keras.utils.unpack_x_y_sample_weight(form.fill(tensors))
        with keras.StatelessScope(collect_losses=True), tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x, training=True), weight)
        return [g for g in tape.gradient(loss, model.trainable_weights) if g is not None]

    function = tf.function(both_ways).get_concrete_function(*specs)
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    return None if any(effects.changes_state(node.op) for node in nodes) else function
