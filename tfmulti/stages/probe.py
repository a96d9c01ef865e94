"""Find out whether a model computes the same on pieces of a batch as on the whole.

No shape reveals a mean over the batch, so each layer is tried on a few made-up rows, leaving no
trace in weights, metrics or seeds.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfmulti.compat import stages as compat
from tfmulti.compat.parts import get_mask
from tfmulti.stages.route import batch_norms, is_dense, with_mask

_ROWS = 3
_UNKNOWN_DIMENSION = 128
# Relative to the largest value. Another number of rows may get another kernel, with TF32 or halves.
_SAME_KERNEL = 1e-4
_OTHER_KERNEL = 3e-2


class _Obstacle(Exception):
    """Ends the pass at the first layer that needs the whole batch."""


def obstacle(model: Any, walk: compat.Walk, inputs: list[Any]) -> str | None:
    """Why the batch has to stay whole, or None."""
    if not all(x is None or (is_dense(x) and x.shape.rank) for x in inputs):
        return "an input is sparse or ragged"
    trial = _Trial()
    # Batch norm does couple rows, but statistics per micro-batch are its documented meaning here.
    with (
        tf.init_scope(),
        compat.frozen(batch_norms(model)),
        keras.StatelessScope(collect_losses=True) as scope,
    ):
        try:
            outputs = walk([trial.invent(x) for x in inputs], trial)
        except Exception as error:  # whatever a user's layer raises on rows it did not expect
            return trial.finding or f"the model fails on {_ROWS} rows ({type(error).__name__})"
    if scope.losses:
        return "a nested model has an activity regularizer"
    if not all(_has_rows(y) for y in keras.tree.flatten(outputs)):
        return "an output is not a dense tensor with a row for each input row"
    return None


class _Trial:
    """Visits each layer: runs it on some rows, then with one row changed, then with one fewer."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self.finding: str | None = None

    def invent(self, like: Any) -> Any:
        """Rows that differ from each other and that any layer should accept."""
        if like is None:
            return None
        shape = [_ROWS, *(_UNKNOWN_DIMENSION if n is None else n for n in like.shape[1:])]
        # Ones, then zeros, as padded tokens are. Every row keeps at least its first value.
        size = int(np.prod(shape[1:]))
        kept = np.array([size, (size + 1) // 2, 1 if size > 1 else 0])
        pattern = (np.arange(size) < kept[:, None]).reshape(shape)
        if like.dtype == tf.string:
            x = tf.constant(np.where(pattern, "a b", "c"))
        else:
            x = self._refresh(tf.cast(pattern, like.dtype))
        mask = get_mask(like)
        return with_mask(x, None if mask is None else self.invent(mask))

    def __call__(
        self, operation: Any, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        def run(rows: list[int]) -> tuple[Any, Any]:
            picked = keras.tree.map_structure(lambda x: _pick(x, rows), (args, kwargs))
            with keras.StatelessScope(collect_losses=True) as scope:
                return call(*picked[0], **picked[1]), scope

        def stop(what: str) -> _Obstacle:
            self.finding = f"layer {operation.name!r} {what}"
            return _Obstacle()

        layers = compat.layers_in(operation)
        kept = _kept_tensors(layers)
        whole, scope = run([0, 1, 2])
        if scope.losses:
            raise stop("adds a loss or has an activity regularizer")
        state = [v for layer in layers for v in (*layer.weights, *layer.metrics_variables)]
        if any(scope.get_current_value(v) is not None for v in state):
            raise stop("updates its own state on each call")
        if not _kept_tensors(layers).keys() <= kept.keys():
            raise stop("keeps a tensor from its last call")

        draws = bool(scope.state_mapping)  # what else changed is a seed
        runs = (whole, run([0, 1, 1])[0], run([1, 2])[0])
        for y, changed, fewer in zip(*map(keras.tree.flatten, runs), strict=True):
            if is_dense(y) and not _is_row_wise(y, changed, fewer, draws):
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


def _is_row_wise(whole: Any, changed: Any, fewer: Any, draws: bool) -> bool:
    if not _has_rows(whole):  # then it has to be the same for any rows, as positions are
        return _close(whole, changed, _SAME_KERNEL) and _close(whole, fewer, _SAME_KERNEL)
    if fewer.shape[:1] != [_ROWS - 1] or not _close(whole[:2], changed[:2], _SAME_KERNEL):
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
