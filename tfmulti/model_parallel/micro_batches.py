"""Decide whether a model computes the same on micro-batches as on the whole batch.

The model is traced for a batch of any size, which leaves no mark on its weights, metrics or seeds.
The partitioner says whether that trace mixes examples. The derivative of a function that does not
mix them mixes none either, so the trace has the backward pass only of layers with a custom
gradient. What only Keras knows is checked here.
"""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from tfmulti.aliases import Function, Nest, NestFunction
from tfmulti.compat import stages as compat
from tfmulti.compat.graph import gradients, reading
from tfmulti.compat.keras_models import get_mask
from tfmulti.compat.state import variables
from tfmulti.model_parallel.route import batch_norms, is_dense, with_mask
from tfmulti.partition import effects, mixing
from tfmulti.partition.mixing import Mixing, Verdict
from tfmulti.partition.rules import random

_LABEL = re.compile(r"tfmulti_call(\d+)")
_ADD_UP = (Verdict.PER_EXAMPLE, Verdict.SEVERAL_PER_EXAMPLE, Verdict.SUMMED)
_FIXED_SIZES = (11, 13)  # for a layer that needs `x.shape[0]` as a number
# These treat each example alone, but by way of ragged or sparse tensors, which have no rules.
_ENCODERS = (
    keras.layers.CategoryEncoding,
    keras.layers.HashedCrossing,
    keras.layers.Hashing,
    keras.layers.IntegerLookup,
    keras.layers.StringLookup,
    keras.layers.TextVectorization,
)


@dataclasses.dataclass(frozen=True)
class Decision:
    """Whether a model can take micro-batches."""

    obstacle: str | None = None  # why the batch has to stay whole
    # Weights that are looked up at the same places for any examples, as a table of positions is.
    fixed_lookups: tuple[keras.Variable, ...] = ()


class InputSpec(NamedTuple):
    """One of a model's inputs and its mask, for a batch of any size."""

    values: tf.TensorSpec | None
    mask: tf.TensorSpec | None = None

    @classmethod
    def of(cls, x: tf.Tensor | None, declared: keras.KerasTensor | None = None) -> "InputSpec":
        """With `declared`, the sizes that it leaves open stay open."""

        def spec(tensor: tf.Tensor | None) -> tf.TensorSpec | None:
            if tensor is None:
                return None
            given = dict(enumerate(() if declared is None else declared.shape))
            shape = [
                n if axis and given.get(axis, n) else None for axis, n in enumerate(tensor.shape)
            ]
            return tf.TensorSpec(shape, tensor.dtype)

        return cls(spec(x), None if x is None else spec(get_mask(x)))


def decide(model: keras.Model, walk: compat.Walk, inputs: Sequence[InputSpec]) -> Decision:
    """Examine the graph of layers that `walk` runs."""
    # Batch norm does mix examples, but statistics per micro-batch are its documented meaning here.
    with compat.frozen(batch_norms(model)):
        for sizes in [None], _FIXED_SIZES:
            trace = _Trace()
            try:
                made = [
                    compat.eagerly(functools.partial(trace.make, walk, inputs, n)) for n in sizes
                ]
            except Exception as error:  # whatever a user's layer raises
                failure = f"{trace.subject(-1)} cannot be traced ({type(error).__name__})"
                if trace.obstacle:
                    return Decision(trace.obstacle)
            else:
                return trace.judge(mixing.examine(*made, gradients=len(trace.gradients)))
    return Decision(failure)


class _Obstacle(Exception):
    """Ends the trace at the first layer that needs the whole batch."""


class _Trace:
    """Visits each layer call, and collects the tensors that the partitioner is asked about."""

    def __init__(self) -> None:
        self.obstacle: str | None = None
        # What the layers with a custom gradient pass back, each with the number of its call.
        self.gradients: list[tuple[int, tf.Tensor]] = []
        self._names: list[str] = []  # of the calls
        self._encoded: list[tf.Tensor] = []  # what went into the `_ENCODERS`
        # Each weight with a sparse gradient, and the places at which a layer looks it up.
        self._lookups: list[tuple[keras.Variable, tf.Tensor]] = []

    def make(
        self, walk: compat.Walk, inputs: Sequence[InputSpec], batch_size: int | None
    ) -> Function:
        """Its results are the places of the look-ups, all that is per example, and `gradients`."""

        def forward(given: Sequence[InputSpec]) -> list[tf.Tensor]:
            for collected in (self._names, self._encoded, self._lookups, self.gradients):
                collected.clear()
            with keras.StatelessScope(collect_losses=True) as scope:
                outputs = keras.tree.flatten(walk([with_mask(*x) for x in given], self._visit))
            if scope.losses:
                raise self._stop("a nested model has an activity regularizer")
            if not all(map(is_dense, outputs)):
                raise self._stop("an output is not a dense tensor")
            attached = [find(y) for y in outputs for find in (get_mask, compat.logits_of)]
            places = [indices for _, indices in self._lookups]
            backward = [gradient for _, gradient in self.gradients]
            return [*places, *outputs, *filter(is_dense, attached), *self._encoded, *backward]

        def sized(spec: tf.TensorSpec | None) -> tf.TensorSpec | None:
            return spec and tf.TensorSpec([batch_size, *spec.shape[1:]], spec.dtype)

        specs = [InputSpec(*map(sized, operand)) for operand in inputs]
        return tf.function(forward, autograph=False).get_concrete_function(specs)

    def judge(self, verdicts: Sequence[Verdict | Mixing]) -> Decision:
        end = len(verdicts) - len(self.gradients)
        for verdict in verdicts[len(self._lookups) : end]:
            if isinstance(verdict, Mixing):
                label = _LABEL.search(verdict.op)
                return Decision(
                    f"{self.subject(int(label[1]) if label else None)} {verdict.reason}"
                )
            if verdict is not Verdict.PER_EXAMPLE:
                return Decision("an output does not have one entry for each example")
        for (call, _), verdict in zip(self.gradients, verdicts[end:], strict=True):
            if verdict not in _ADD_UP:
                reason = verdict.reason if isinstance(verdict, Mixing) else "is for the whole batch"
                return Decision(f"{self.subject(call)} has a custom gradient that {reason}")
        found: dict[int, tuple[keras.Variable, bool]] = {}
        for (weight, _), verdict in zip(self._lookups, verdicts, strict=False):
            is_fixed = verdict is Verdict.SHARED
            # The order of a sparse gradient's slices does not matter.
            is_clear = (
                verdict.only_moves if isinstance(verdict, Mixing) else verdict is not Verdict.DRAWN
            )
            if not is_clear or found.setdefault(id(weight), (weight, is_fixed))[1] != is_fixed:
                return Decision(
                    f"{weight.path} is looked up both for each example and for the batch"
                )
        return Decision(fixed_lookups=tuple(weight for weight, fixed in found.values() if fixed))

    def subject(self, call: int | None) -> str:
        return "the model" if call is None or not self._names else f"layer {self._names[call]!r}"

    def _stop(self, obstacle: str) -> _Obstacle:
        self.obstacle = obstacle
        return _Obstacle()

    def _visit(
        self,
        operation: keras.Operation,
        call: NestFunction,
        args: tuple[Nest, ...],
        kwargs: dict[str, Nest],
    ) -> Nest:
        graph, layers = tf.compat.v1.get_default_graph(), compat.layers_in(operation)
        kept, first = _kept_tensors(layers), graph.version
        self._names.append(operation.name)
        number = len(self._names) - 1
        given = [x for x in keras.tree.flatten((args, kwargs)) if tf.is_tensor(x)]
        with (
            tf.name_scope(f"tfmulti_call{number}"),
            keras.StatelessScope(collect_losses=True) as scope,
        ):
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(_differentiable(given))
                outputs = call(*args, **kwargs)
            if any(map(gradients.is_custom, _ops_since(graph, first))):
                self.gradients += [
                    (number, gradient) for gradient in _backward(tape, given, outputs)
                ]
        types = {op.type for op in _ops_since(graph, first)}

        if scope.losses:
            raise self._stop(f"{self.subject(-1)} adds a loss or has an activity regularizer")
        state = [v for layer in layers for v in (*layer.weights, *layer.metrics_variables)]
        writes = any(effects.of(kind) is effects.Effect.WRITE for kind in types)
        if writes or any(scope.get_current_value(v) is not None for v in state):
            raise self._stop(f"{self.subject(-1)} updates its own state on each call")
        if not _kept_tensors(layers).keys() <= kept.keys():
            raise self._stop(f"{self.subject(-1)} keeps a tensor from its last call")
        sized = (y.shape[1:].is_fully_defined() for y in keras.tree.flatten(outputs) if is_dense(y))
        if types & random.STREAMS and not all(sized):
            raise self._stop(f"{self.subject(-1)} may draw another size for each micro-batch")
        if any("Gather" in kind for kind in types):  # only those give sparse gradients
            self._lookups += _lookups(tape, outputs, getattr(operation, "trainable_weights", []))
        if _is_encoder(operation, given, outputs):
            self._encoded += given
            return tf.zeros([tf.shape(given[0])[0], *outputs.shape[1:]], outputs.dtype)
        return outputs


def _is_encoder(operation: keras.Operation, given: Sequence[Nest], outputs: Nest) -> bool:
    """Whether this is one of Keras's own encoders, which gives each example a set width."""
    if type(operation) not in _ENCODERS or not given or not all(map(is_dense, (*given, outputs))):
        return False
    runs_users_code = any(map(callable, operation.get_config().values()))
    # From a vector, the modes that count make one result for the whole batch.
    is_batch = bool(outputs.shape.rank) and outputs.shape[0] in (None, given[0].shape[0])
    return is_batch and outputs.shape[1:].is_fully_defined() and not runs_users_code


def _ops_since(graph: tf.Graph, version: int) -> list[tf.Operation]:
    return reading.with_nested(reading.made_since(graph, version))


def _differentiable(nest: Nest) -> list[tf.Tensor]:
    dense = filter(is_dense, keras.tree.flatten(nest))
    return [x for x in dense if x.dtype.is_floating or x.dtype.is_complex]


def _backward(tape: tf.GradientTape, given: Sequence[Nest], outputs: Nest) -> list[tf.Tensor]:
    """The gradients of a call's inputs and weights. Each output stands in for its own gradient."""
    targets, sources = (
        _differentiable(outputs),
        [*_differentiable(given), *tape.watched_variables()],
    )
    found = tape.gradient(targets, sources, targets) if targets and sources else []
    return [g.values if isinstance(g, tf.IndexedSlices) else g for g in found if g is not None]


def _kept_tensors(layers: Sequence[keras.Layer]) -> dict[int, tf.Tensor]:
    return {id(x): x for layer in layers for x in vars(layer).values() if is_dense(x)}


def _lookups(
    tape: tf.GradientTape, outputs: Nest, weights: Sequence[keras.Variable]
) -> list[tuple[keras.Variable, tf.Tensor]]:
    """The weights whose gradients are sparse, once for the indices of each look-up."""
    targets = _differentiable(outputs)
    if not (targets and weights):
        return []
    found = tape.gradient(targets, [variables.storage(weight) for weight in weights])
    pairs = zip(weights, found, strict=True)
    sparse = [(weight, g.indices) for weight, g in pairs if isinstance(g, tf.IndexedSlices)]
    return [(weight, part) for weight, indices in sparse for part in _parts(indices)]


def _parts(indices: tf.Tensor) -> list[tf.Tensor]:
    """A gradient joins the indices of all look-ups in one table."""
    if indices.op.type != "ConcatV2":
        return [indices]
    return [part for operand in indices.op.inputs[:-1] for part in _parts(operand)]
