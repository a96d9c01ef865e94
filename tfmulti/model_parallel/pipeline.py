"""Run a split model's graph on a batch, whole or as a pipeline of micro-batches.

The micro-batches are joined again before the model returns. So the loss, the metrics, the optimizer
and a custom `train_step` are Keras's or the user's, see the whole batch, and run once.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from tfmulti.aliases import Gradient, Nest
from tfmulti.compat import stages as compat
from tfmulti.compat.graph import stage_ops
from tfmulti.compat.keras_models import get_mask
from tfmulti.compat.state import variables
from tfmulti.compat.strategy import is_in_replica
from tfmulti.devices.slices import divide
from tfmulti.log import logger
from tfmulti.model_parallel import placement
from tfmulti.model_parallel.micro_batches import Decision, InputSpec, decide
from tfmulti.model_parallel.route import Route, is_dense, with_mask

_Source: TypeAlias = keras.Variable | tf.Tensor  # a weight or an input, which may get a gradient


@dataclasses.dataclass
class _MicroBatch:
    route: Route
    outputs: list[tf.Tensor]


class Pipeline:
    """The driver of a split model's graph. `homes` has the device of each of its `calls`."""

    def __init__(
        self,
        model: keras.Model,
        calls: Sequence[compat.LayerCall],
        homes: Sequence[str],
        micro_batches: int,
    ) -> None:
        self._model = model
        self._devices: dict[int, list[str]] = {}
        for call, device in zip(calls, homes, strict=True):
            self._devices.setdefault(id(call.operation), []).append(device)
        self._count = micro_batches
        self._decisions: dict[Hashable, Decision] = {}
        self._warned: set[Hashable] = set()

    def __call__(self, walk: compat.Walk, inputs: compat.Inputs) -> Nest:
        if is_in_replica():
            return walk(inputs, compat.pass_on)  # part of a mirrored step, which places it
        placer = placement.placer()
        if self._count == 1 or compat.is_stateless():
            return walk(inputs, Route(self._devices))
        decision = self._decision(walk, inputs)
        if decision.obstacle or _is_left_to_tape(decision.fixed_lookups):
            return walk(inputs, Route(self._devices))

        # A fresh tensor for each input, so that its gradient is its own and ends there.
        inputs = [_take(x, slice(None)) for x in inputs]
        parts = []
        for examples, size, real in _slices(inputs, self._count):
            route = Route(self._devices, real)
            result = walk([_take(x, examples) for x in inputs], route)
            outputs = keras.tree.flatten(result)
            logits = {i: z for i, y in enumerate(outputs) if (z := compat.logits_of(y)) is not None}
            kept = [_take(y, slice(size)) for y in (*outputs, *logits.values())]
            parts.append(_MicroBatch(route, kept))
            # Without gates a device would interleave its micro-batches and finish them all last.
            placer.gates = _gates(route, route.ends)
        placer.gates = {}

        joined = [_join(pieces) for pieces in zip(*(part.outputs for part in parts), strict=True)]
        if sources := self._watched(inputs):
            joined = _with_backward(joined, sources, parts, decision.fixed_lookups)
        for i, z in zip(logits, joined[len(outputs) :], strict=True):
            linked = compat.with_logits(joined[i], z, like=outputs[i])
            joined[i] = with_mask(linked, get_mask(joined[i]))
        return keras.tree.pack_sequence_as(result, joined[: len(outputs)])

    def _watched(self, inputs: compat.Inputs) -> list[_Source]:
        """The inputs and weights to pipeline gradients for, or none to leave it to the tape."""
        if tf.executing_eagerly():  # ops run one after another anyway
            return []
        candidates = [*self._model.trainable_weights, *(x for x in inputs if x is not None)]
        watched = [
            candidate for candidate in candidates if stage_ops.is_watched(_tensor(candidate))
        ]
        return watched if stage_ops.is_first_order([_tensor(source) for source in watched]) else []

    def _decision(self, walk: compat.Walk, inputs: compat.Inputs) -> Decision:
        training = compat.training()
        mode = (training, *(layer.trainable for layer in compat.layers_in(self._model)))
        decision = Decision("an input is sparse or ragged")
        if all(x is None or (is_dense(x) and x.shape.rank) for x in inputs):
            # What holds for any length of a sequence is proved once. The rest takes this batch's.
            declared = compat.graph_of(self._model).inputs
            for specs in (
                tuple(map(InputSpec.of, inputs, declared)),
                tuple(map(InputSpec.of, inputs)),
            ):
                if (mode, specs) not in self._decisions:
                    self._decisions[mode, specs] = decide(self._model, walk, specs)
                decision = self._decisions[mode, specs]
                if not decision.obstacle:
                    return decision
        if mode not in self._warned:
            self._warned.add(mode)
            logger.warning(
                "micro_batches=%d is not used for %s, because %s. Each batch goes through "
                "whole, so the result is right but the stages take turns.",
                self._count,
                "training" if training else "inference",
                decision.obstacle,
            )
        return decision


def _is_left_to_tape(lookups: Sequence[keras.Variable]) -> bool:
    """Whether the caller's tape would add up the gradients of `lookups`, which only `_add` can."""
    for weight in lookups:
        variables.storage(weight).value()  # a tape starts to watch a weight when it is read
    handles = [handle for handle in map(_tensor, lookups) if stage_ops.is_watched(handle)]
    return bool(handles) and (tf.executing_eagerly() or not stage_ops.is_first_order(handles))


def _tensor(source: _Source) -> tf.Tensor:
    """What a tape knows `source` by."""
    return variables.storage(source).handle if isinstance(source, keras.Variable) else source


def _slices(
    inputs: compat.Inputs, count: int
) -> Iterator[tuple[slice, int | tf.Tensor, tf.Tensor | None]]:
    """For each micro-batch: the examples to run, how many to keep, and if in doubt whether any."""
    first = next(x for x in inputs if x is not None)
    if (known := first.shape[0]) is not None:
        count = max(1, min(count, known))
    examples = tf.shape(first)[0] if known is None else known
    for index in range(count):
        start, size = divide(examples, count, index)
        if known is not None or index == 0:
            yield slice(start, start + size), size, None
        else:
            # Some kernels crash on empty input, so an empty micro-batch runs on the first example.
            real = size > 0
            begin = tf.where(real, start, 0)
            yield slice(begin, begin + tf.maximum(size, 1)), size, real


def _take(x: tf.Tensor | None, examples: slice) -> tf.Tensor | None:
    if x is None:
        return None
    mask = get_mask(x)
    return with_mask(x[examples], None if mask is None else mask[examples])


def _join(pieces: Sequence[tf.Tensor]) -> tf.Tensor:
    masks = [get_mask(piece) for piece in pieces]
    return with_mask(tf.concat(pieces, 0), None if masks[0] is None else tf.concat(masks, 0))


def _gates(route: Route, results: Mapping[int, Sequence[Gradient]]) -> dict[int, tf.Operation]:
    """For each leg, an op that has run once its `results` are there."""
    gates = {}
    for number, values in results.items():
        with tf.device(route.legs[number]):
            gates[number] = tf.group(values)
    return gates


def _with_backward(
    joined: list[tf.Tensor],
    sources: list[_Source],
    parts: list[_MicroBatch],
    fixed_lookups: Sequence[keras.Variable],
) -> list[tf.Tensor]:
    """`joined`, with a backward pass that is a pipeline too.

    Left to itself, the caller's tape would keep each micro-batch's gradient of every weight until
    it had them all. This one keeps a running sum.
    """
    with stage_ops.unrecorded():
        outputs = [with_mask(tf.identity(y), get_mask(y)) for y in joined]
        token = tf.zeros(())
    tensors = [_tensor(source) for source in sources]
    traced = [tf.compat.v1.get_default_graph().capture(tensor) for tensor in tensors]
    fixed = [any(source is weight for weight in fixed_lookups) for source in sources]
    upstream: dict[int, tf.Tensor] = {}

    def collect(index: int, gradient: Gradient) -> list[tf.Tensor]:
        upstream[index] = tf.convert_to_tensor(gradient)
        return [token]

    def backward(_: tf.Tensor) -> list[Gradient]:
        placer = placement.placer()
        used = list(upstream.items())
        upstream.clear()
        sums: list[Gradient] = [None] * len(sources)
        start = 0
        for part in parts:
            examples = slice(start, start + tf.shape(part.outputs[0])[0])
            start = examples.stop
            gradients = tf.gradients(
                [part.outputs[i] for i, _ in used],
                traced,
                [g[examples] for _, g in used],
                stop_gradients=traced,
            )
            sums = [_add(*operands) for operands in zip(sums, gradients, fixed, strict=True)]
            by_leg: dict[int, list[Gradient]] = {}
            for source, total in zip(sources, sums, strict=True):
                if total is not None and id(source) in part.route.first_leg:
                    by_leg.setdefault(part.route.first_leg[id(source)], []).append(total)
            placer.gates = _gates(part.route, by_leg)
        placer.gates = {}
        return sums

    # One record for all outputs would turn "no gradient" into zeros for an output that the loss
    # ignores, and its weights would then decay. So each reports in, and the token comes last.
    stage_ops.record([token], tensors, backward)
    for index, y in enumerate(outputs):
        if y.dtype.is_floating or y.dtype.is_complex:
            stage_ops.record([y], [token], functools.partial(collect, index))
    return outputs


def _add(total: Gradient, gradient: Gradient, fixed: bool) -> Gradient:
    if total is None or gradient is None:
        return gradient if total is None else total
    if is_dense(total) or is_dense(gradient):
        return tf.convert_to_tensor(total) + tf.convert_to_tensor(gradient)
    # Adam and clipping square each slice of a sparse gradient, so the slices must be one device's:
    # one for each token of each example, but one in all for a position.
    if fixed:
        return tf.IndexedSlices(total.values + gradient.values, total.indices, total.dense_shape)
    return tf.IndexedSlices(
        tf.concat([total.values, gradient.values], 0),
        tf.concat([total.indices, gradient.indices], 0),
        total.dense_shape,
    )
