"""Find out whether a model computes the same on pieces of a batch as on the whole.

No shape reveals a mean over the batch, so each layer is tried on a few made-up rows, leaving no
trace in weights, metrics or seeds.
"""

import dataclasses
import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfmulti.compat import stages as compat
from tfmulti.compat.keras_models import get_mask
from tfmulti.compat.state import variables
from tfmulti.model_parallel.route import Devices, Route, batch_norms, is_dense, with_mask

_ROWS = 3
_FIXED, _BY_ROW = Fraction(1), Fraction(_ROWS, _ROWS - 1)
_GUESSES = (8, 128)  # for a free dimension: short enough for any text, or wide enough for an image
# Relative to the largest value. Another number of rows may get another kernel, with TF32 or halves.
_SAME_KERNEL = 1e-4
_OTHER_KERNEL = 3e-2


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What the trial found."""

    obstacle: str | None = None  # why the batch has to stay whole
    # Weights that are looked up at the same places for any rows, as a table of positions is.
    fixed_lookups: tuple[Any, ...] = ()


class _Obstacle(Exception):
    """Ends the pass at the first layer that needs the whole batch."""


def examine(model: Any, walk: compat.Walk, inputs: list[Any], devices: Devices) -> Verdict:
    """Try the graph that `walk` runs on rows shaped like those of `inputs`."""
    if not all(x is None or (is_dense(x) and x.shape.rank) for x in inputs):
        return Verdict("an input is sparse or ragged")
    # Batch norm does couple rows, but statistics per micro-batch are its documented meaning here.
    with compat.frozen(batch_norms(model)):
        for guess in _GUESSES:
            trial = _Trial(guess)
            try:
                return compat.eagerly(functools.partial(trial.run, walk, inputs, Route(devices)))
            except Exception as error:  # whatever a user's layer raises on rows it did not expect
                if trial.finding:
                    return Verdict(trial.finding)
                failure = f"the model fails on {_ROWS} made-up rows ({type(error).__name__})"
    return Verdict(failure)


class _Trial:
    """Visits each layer, and runs it on some rows, on one among its copies, and on one fewer."""

    def __init__(self, guess: int) -> None:
        self._guess = guess
        self._random = np.random.default_rng(0)
        self.finding: str | None = None
        # For each weight with a sparse gradient, how its slices grow in number with the rows.
        self._growth: dict[int, tuple[Any, set[Fraction]]] = {}

    def run(self, walk: compat.Walk, inputs: list[Any], route: Route) -> Verdict:
        def visit(operation: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            return route(operation, lambda *a, **k: self._try(operation, call, a, k), args, kwargs)

        with keras.StatelessScope(collect_losses=True) as scope:
            outputs = walk([self.invent(x) for x in inputs], visit)
        if scope.losses:
            return Verdict("a nested model has an activity regularizer")
        if not all(_has_rows(y) for y in keras.tree.flatten(outputs)):
            return Verdict("an output is not a dense tensor with a row for each input row")
        fixed = []
        for weight, kinds in self._growth.values():
            if kinds == {_FIXED}:
                fixed.append(weight)
            elif kinds != {_BY_ROW}:
                return Verdict(f"{weight.path} is looked up both for each row and for the batch")
        return Verdict(fixed_lookups=tuple(fixed))

    def invent(self, like: Any) -> Any:
        """Rows that differ from each other and that any layer should accept."""
        if like is None:
            return None
        shape = [_ROWS, *(self._guess if n is None else n for n in like.shape[1:])]
        # Ones, then zeros, as padded tokens are. Every row keeps at least its first value.
        size = int(np.prod(shape[1:]))
        kept = np.array([size, (size + 1) // 2, 1 if size > 1 else 0])
        pattern = (np.arange(size) < kept[:, None]).reshape(shape)
        if like.dtype == tf.string:
            texts = np.array(["a b c", "b c", "a"])  # of different lengths, to show any padding
            x = tf.constant(np.repeat(texts, size).reshape(shape))
        else:
            x = self._refresh(tf.cast(pattern, like.dtype))
        mask = get_mask(like)
        return with_mask(x, None if mask is None else self.invent(mask))

    def _try(
        self, operation: Any, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        weights = getattr(operation, "trainable_weights", [])

        def run(rows: list[int], follow: list[Any]) -> tuple[Any, Any, list[int]]:
            picked = keras.tree.map_structure(lambda x: _pick(x, rows), (args, kwargs))
            with keras.StatelessScope(collect_losses=True) as scope, tf.GradientTape() as tape:
                outputs = call(*picked[0], **picked[1])
            return outputs, scope, _slice_counts(tape, outputs, follow)

        def stop(what: str) -> _Obstacle:
            self.finding = f"layer {operation.name!r} {what}"
            return _Obstacle()

        layers = compat.layers_in(operation)
        kept = _kept_tensors(layers)
        whole, scope, counts = run([0, 1, 2], weights)
        if scope.losses:
            raise stop("adds a loss or has an activity regularizer")
        state = [v for layer in layers for v in (*layer.weights, *layer.metrics_variables)]
        if any(scope.get_current_value(v) is not None for v in state):
            raise stop("updates its own state on each call")
        if not _kept_tensors(layers).keys() <= kept.keys():
            raise stop("keeps a tensor from its last call")

        sparse = [(weight, count) for weight, count in zip(weights, counts, strict=True) if count]
        fewer, _, counts = run([1, 2], [weight for weight, _ in sparse])
        for (weight, more), less in zip(sparse, counts, strict=True):
            self._growth.setdefault(id(weight), (weight, set()))[1].add(Fraction(more, less or 1))

        draws = bool(scope.state_mapping)  # what else changed is a seed
        runs = (whole, run([0, 0, 0], [])[0], run([2, 2, 2], [])[0], fewer)
        for y, *others in zip(*map(keras.tree.flatten, runs), strict=True):
            if is_dense(y) and not _is_row_wise(y, others, draws):
                raise stop("mixes the rows of a batch, or moves them off the first axis")
        # Fresh values, or a layer that starts at zero would hide all those after it.
        return keras.tree.map_structure(self._refresh, whole)

    def _refresh(self, x: Any) -> Any:
        if not (_has_rows(x) and x.dtype.is_floating):
            return x
        values = tf.cast(self._random.uniform(0.1, 0.9, x.shape), x.dtype)
        return with_mask(values, get_mask(x))


def _has_rows(x: Any) -> bool:
    return is_dense(x) and x.shape[:1] == [_ROWS]


def _pick(x: Any, rows: list[int]) -> Any:
    if isinstance(x, tf.RaggedTensor):
        return tf.gather(x, rows)
    if isinstance(x, tf.SparseTensor):
        return tf.sparse.from_dense(tf.gather(tf.sparse.to_dense(x), rows))
    return with_mask(tf.gather(x, rows), _pick(get_mask(x), rows)) if _has_rows(x) else x


def _kept_tensors(layers: list[Any]) -> dict[int, Any]:
    return {id(x): x for layer in layers for x in vars(layer).values() if is_dense(x)}


def _slice_counts(tape: Any, outputs: Any, weights: list[Any]) -> list[int]:
    """How many slices each weight's gradient has, or 0 where that is dense."""
    targets = [y for y in keras.tree.flatten(outputs) if is_dense(y) and y.dtype.is_floating]
    if not (targets and weights):
        return [0] * len(weights)
    gradients = tape.gradient(targets, [variables.storage(weight) for weight in weights])
    return [len(g.indices) if isinstance(g, tf.IndexedSlices) else 0 for g in gradients]


def _is_row_wise(whole: Any, others: list[Any], draws: bool) -> bool:
    if not _has_rows(whole):  # then it has to be the same for any rows, as positions are
        return all(_close(whole, other, _SAME_KERNEL) for other in others)
    first, last, fewer = others
    # Both ends, since a maximum over the batch looks harmless from the row that holds it.
    alone = _close(whole[:1], first[:1], _SAME_KERNEL) and _close(whole[2:], last[2:], _SAME_KERNEL)
    if not alone or fewer.shape[:1] != [_ROWS - 1]:
        return False
    # Random draws go by position in the batch, so then only the shapes can agree.
    return whole.shape[1:] == fewer.shape[1:] if draws else _close(whole[1:], fewer, _OTHER_KERNEL)


def _close(a: Any, b: Any, tolerance: float) -> bool:
    if a.shape != b.shape:
        return False
    if not a.dtype.is_floating:
        return bool(np.array_equal(a, b))
    a, b = (np.asarray(x, "float64") for x in (a, b))
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return bool(np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True))
