"""What one run of a trial did, and how a split run differs from the whole one."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfmulti.compat import variables
from tfmulti.engine import outputs
from tfmulti.engine import replica as replicas
from tfmulti.engine.pinned import Effects, Write
from tfmulti.engine.replica import Findings, Replica, Site

Array = npt.NDArray[Any]

# Relative errors that rounding can cause: (in a scalar, in an array). Batch norm over a few rows
# magnifies rounding, and a real fault on so few rows is far larger than either.
_SINGLE = (1e-3, 5e-3)
_HALF = (3e-2, 1e-1)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Everything that one run of a step did, combined over its replicas."""

    scalars: dict[Site, Array]  # as a mean over replicas, as a sum, and their usual size
    gradients: list[tuple[str, Any]]
    outputs: list[tuple[str, dict[str, Any]]]  # each under every rule that could combine it
    half: bool
    effects: Effects = dataclasses.field(default_factory=Effects)

    @classmethod
    def of(cls, replica: Replica, result: Any) -> "Outcome":
        """Called on every replica at the end of the step."""
        share = replica.share
        values = [tf.cast(value, tf.float64) for value in replica.scalars.values()]
        rows = [
            tf.stack([replicas.scaled(v, share.weight), replicas.scaled(v, share.real), abs(v)])
            * [1, 1, share.weight]
            for v in values
        ]
        scalars = dict(
            zip(replica.scalars, map(np.asarray, replica.add("a trial", rows)), strict=True)
        )
        named = [
            (".".join(map(str, path)), _candidates(replica, outputs.as_tensor(replica, value)))
            for path, value in _with_paths(result)
        ]
        return cls(scalars, replica.gradients, named, replica.half)

    @property
    def state(self) -> dict[int, Write]:
        """The writes, except to random generators and to variables whose copies may differ."""
        return {
            key: write
            for key, write in self.effects.written.items()
            if not write.variable.name.split(":")[0].endswith(("seed_generator_state", "StateVar"))
            and not _is_partial(write.variable)
        }

    @property
    def writes_state(self) -> bool:
        """Whether it wrote a variable that has a copy on each device."""
        return any(variables.strategy_of(write.variable) for write in self.state.values())

    def idle_weights(self) -> set[str]:
        """Weights whose gradient is 0 but for rounding, such as a bias before a batch norm."""
        sizes = {name: _norm(gradient) for name, gradient in self.gradients}
        floor = (1e-2 if self.half else 1e-5) * max(sizes.values(), default=0)
        return {name for name, size in sizes.items() if size <= floor < np.inf}

    def diverged(self) -> str | None:
        """Name a variable whose copies no longer agree."""
        for variable, _, after in self.state.values():
            if not all(_close(after[0], other, 1e-5) for other in after[1:]):
                return f"the devices write different values to the variable {variable.name}"
        return None


class Comparison:
    """A whole run against a split one."""

    def __init__(self, whole: Outcome, split: Outcome) -> None:
        self._whole, self._split = whole, split
        self._scalar, self._array = _HALF if whole.half else _SINGLE

    def learn_sums(self, findings: Findings) -> bool:
        """Note for each scalar whether it is a mean or a sum. True if that is news."""
        news = False
        for site, fit in self._fits():
            if fit is not None and fit != findings.sums.get(site):
                news |= fit or site in findings.sums or site[0].startswith("the add_loss")
                findings.sums[site] = fit
        return news

    def difference(self, findings: Findings) -> str | None:
        """Describe the first thing that differs. Notes how the outputs combine."""
        if len(self._whole.gradients) != len(self._split.gradients):
            return "different weights get gradients"
        for (kind, number), fit in self._fits():
            if fit is None and self._is_telling((kind, number)):
                whole, split = (o.scalars[kind, number][0] for o in (self._whole, self._split))
                return f"{kind} is {whole:.6g} against {split:.6g}"
        return (
            self._gradients() or self._split.diverged() or self._state() or self._outputs(findings)
        )

    def is_unrepeatable(self) -> bool:
        """For two whole runs: whether they differ."""
        return self.difference(Findings()) is not None

    def _is_telling(self, site: Site) -> bool:
        whole = self._whole.scalars[site]
        return bool(
            np.isfinite(whole).all() and not np.allclose(whole, self._split.scalars[site], 0, 1e-12)
        )

    def _fits(self) -> Iterator[tuple[Site, bool | None]]:
        """Whether each scalar is a sum, or None if it is neither that nor a mean, or is 0."""
        for site, (whole, _, _) in self._whole.scalars.items():
            if site not in self._split.scalars:
                continue
            mean, total, size = self._split.scalars[site]
            errors = [abs(mean - whole), abs(total - whole)]
            fits = min(errors) <= self._scalar * max(abs(whole), size) + 1e-7 and size > 0
            yield site, bool(errors[1] < errors[0] and errors[0] > 1e-7 * size) if fits else None

    def _gradients(self) -> str | None:
        pairs = zip(self._whole.gradients, self._split.gradients, strict=True)
        sizes = [_norm(whole) for _, whole in self._whole.gradients]
        # Some gradients are 0 but for rounding, such as a bias's before a batch norm.
        floor = self._array * 0.02 * np.linalg.norm([size for size in sizes if np.isfinite(size)])
        for ((name, whole), (_, split)), size in zip(pairs, sizes, strict=True):
            error = _norm(_minus(whole, split))
            if np.isfinite(size) and not error <= self._array * size + floor + 1e-9:
                return f"the gradient of {name} differs by {error / max(size, 1e-30):.0%}"
        return None

    def _state(self) -> str | None:
        split = self._split.state
        for key, (variable, before, after) in self._whole.state.items():
            # In half precision rounding can flip a prediction, and so a metric's count.
            if key not in split or (self._whole.half and not variables.strategy_of(variable)):
                continue
            want, got = after[0], split[key].after[0]
            floor = 1e-3 if self._whole.half else 1e-6
            if before.dtype.is_floating and before.shape == want.shape == got.shape:
                floor *= max(1.0, float(np.abs(np.nan_to_num(before, posinf=0, neginf=0)).max()))
                want, got = want - before, got - before  # a small update hides in a large value
            if not _close(want, got, self._array, floor):
                return f"the variable {variable.name} ends with another value"
        return None

    def _outputs(self, findings: Findings) -> str | None:
        if (index := self.differing_output(findings)) is None:
            return None
        name = self._whole.outputs[index][0]
        return f"the result {name!r} differs" if name else "the result differs"

    def differing_output(self, findings: Findings) -> int | None:
        """The first output that no rule makes equal. Notes the rules for those before it."""
        pairs = zip(self._whole.outputs, self._split.outputs, strict=False)
        for i, ((_, whole), (_, split)) in enumerate(pairs):
            if not split or not whole:
                continue
            want = whole["first"]
            fitting = [rule for rule, value in split.items() if _close(want, value, self._array)]
            if not fitting:
                return i
            exact = [rule for rule in fitting if _close(want, split[rule], 1e-5, 0)]
            open_ended = {"mean", "sum"} <= set(exact) and want.dtype.is_integer
            findings.outputs[i] = "count" if open_ended else (exact or fitting)[0]
        return None


def _with_paths(result: Any) -> list[tuple[Any, Any]]:
    numbered = tf.nest.pack_sequence_as(result, range(len(tf.nest.flatten(result))))
    paths = {number: path for path, number in keras.tree.flatten_with_path(numbered)}
    return [(paths.get(i, ()), value) for i, value in enumerate(tf.nest.flatten(result))]


def _candidates(replica: Replica, value: Any) -> dict[str, Any]:
    own = outputs.is_own(replica, value)
    if not own and (replica.half or not isinstance(value, tf.Tensor)):
        return {}
    if replica.run.whole or not own:
        return {"first": value}
    if not isinstance(value, tf.Tensor) or value.dtype == tf.string:
        rules = ["rows" if value.shape.rank else "first"]
    elif value.shape.rank == 0:
        rules = ["mean", "sum", "max", "min"]
    else:
        # Only tensors of one shape can be averaged, and only those of one width joined.
        shape = tf.constant([value.shape.as_list()], tf.int64)
        shapes = np.asarray(replica.meet_all("a trial", shape))
        alike = (shapes == shapes[0]).all(0)
        rules = ["rows"] * bool(alike[1:].all()) + ["mean", "sum", "max", "min"] * bool(alike.all())
    return {rule: outputs.RULES[rule](replica, value) for rule in rules or ["first"]}


def _is_partial(variable: Any) -> bool:
    """Whether a variable's copies are meant to differ, by tf.distribute's rules."""
    return bool(variable.synchronization == tf.VariableSynchronization.ON_READ) and bool(
        variables.strategy_of(variable)
    )


def _array(value: Any) -> Array:
    if isinstance(value, tf.SparseTensor):
        value = tf.sparse.to_dense(tf.sparse.reorder(value))
    elif isinstance(value, tf.RaggedTensor):
        value = value.flat_values
    return np.asarray(value)


def _close(want: Any, got: Any, tolerance: float, floor: float = 1e-6) -> bool:
    want, got = _array(want), _array(got)
    if want.shape != got.shape:
        return False
    if want.dtype.kind in "OSU":
        return bool((want == got).all())
    want, got = want.astype("float64"), got.astype("float64")
    finite = np.isfinite(want)
    error = np.linalg.norm(want[finite] - got[finite])
    return bool(error <= tolerance * np.linalg.norm(want[finite]) + floor * finite.sum() ** 0.5)


def _minus(a: Any, b: Any) -> Any:
    if isinstance(a, tf.IndexedSlices) and isinstance(b, tf.IndexedSlices):
        indices = [tf.cast(each.indices, tf.int64) for each in (a, b)]
        return tf.IndexedSlices(tf.concat([a.values, -b.values], 0), tf.concat(indices, 0))
    return tf.convert_to_tensor(a) - tf.convert_to_tensor(b)


def _norm(gradient: Any) -> float:
    if isinstance(gradient, tf.IndexedSlices):
        rows, places = tf.unique(gradient.indices)
        gradient = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
    return float(tf.norm(tf.cast(gradient, tf.float64)))
