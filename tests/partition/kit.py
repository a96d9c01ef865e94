"""Trace a function, partition it for some CPUs, and compare it with the function run whole."""

import contextlib
import dataclasses
from typing import NamedTuple

import hypothesis
import numpy as np
import tensorflow as tf
from hypothesis import strategies
from tensorflow.python.util import nest

from tfmulti.partition import traced
from tfmulti.partition.nodes import Mesh
from tfmulti.partition.partitioner import Partitioned
from tfmulti.partition.signature import Argument, Signature, Varying

# Each device's number of examples.
COUNTS = strategies.lists(strategies.integers(1, 3), min_size=2, max_size=3).map(tuple)


def seeded(examples):
    """The same examples in every run. Shrinking would trace for minutes."""
    return hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )


class Input(NamedTuple):
    """An array with a letter for each axis. If the first is "b", the devices divide it."""

    array: np.ndarray
    axes: str


def uniform(axes, seed=0, **sizes):
    """Numbers between 0.1 and 0.9. A digit in `axes` is its own size."""
    shape = [sizes.get(axis) or int(axis) for axis in axes]
    return Input(np.random.default_rng(seed).uniform(0.1, 0.9, shape).astype("float32"), axes)


@dataclasses.dataclass
class Step:
    """`function` of `inputs`, traced and partitioned with the axes in `unknown` left open."""

    function: object
    inputs: list[Input]
    counts: tuple[int, ...] = (3, 2, 2)
    unknown: str = ""

    def __post_init__(self):
        sizes = {a: n for x, axes in self.inputs for a, n in zip(axes, x.shape, strict=True)}
        self._varying = [sizes[axis] for axis in self.unknown]
        known = sizes | {axis: Varying(number) for number, axis in enumerate(self.unknown)}
        specs = [
            tf.TensorSpec([None if a in self.unknown else sizes[a] for a in axes], x.dtype)
            for x, axes in self.inputs
        ]
        self.traced = tf.function(self.function, autograph=False).get_concrete_function(*specs)
        self._variables = {id(each.handle): each for each in self.traced.variables}
        arguments = [
            Argument(tuple(map(known.get, axes)), axes[:1] == "b", axes[:1] == "b")
            for _, axes in self.inputs
        ]
        for tensor in self.traced.captured_inputs:
            owner = self._variables.get(id(tensor), tensor)
            is_table = owner.dtype == tf.resource
            shape = None if is_table else tuple(owner.shape)
            is_variable = owner is not tensor
            holds = owner.dtype if is_variable else None
            arguments.append(Argument(shape, by_device=is_variable, holds=holds))
        batch = (known["b"], None if "b" in self.unknown else self.counts)
        self._devices = tuple(f"/device:CPU:{1 + i}" for i in range(len(self.counts)))
        self.ops = traced.read(self.traced)
        self.partitioned = Partitioned(
            self.ops,
            Signature(tuple(arguments), (batch,)),
            Mesh(self._devices, "/device:CPU:0"),
            self._varying,
        )
        self.summary = self.partitioned.summary

    @property
    def gathers(self):
        """The ops for which something is gathered."""
        return sorted({f"{each.op.name} ({each.op.type})" for each in self.summary.gathers})

    def run(self):
        """The partitioned step's results, and its copies of each variable."""
        tensors, copies = [], []
        for array, axes in self.inputs:
            parts = np.split(array, np.cumsum(self.counts)[:-1]) if axes[:1] == "b" else [array]
            tensors += map(tf.constant, parts)
        for tensor in self.traced.captured_inputs:
            if (variable := self._variables.get(id(tensor))) is None:
                tensors.append(tensor)
                continue
            copies.append((variable, [_copy(variable, device) for device in self._devices]))
            tensors += [copy.handle for copy in copies[-1][1]]
        numbers = [*self._varying, *([self.counts] if "b" in self.unknown else [])]
        with _unoptimized():
            return self.partitioned([*tensors, *map(tf.constant, numbers)]), copies

    def check(self, tolerance=1e-4):
        """Assert that results and variables are those of one device."""
        got, copies = self.run()
        with _unoptimized():
            want = self.traced(*(tf.constant(each.array) for each in self.inputs))
        paths = nest.flatten_with_tuple_paths(want, expand_composites=True)
        named = [(path, tensor) for path, tensor in paths if tensor is not None]
        for (path, whole), split in zip(named, got, strict=True):
            assert_close(split.numpy(), whole.numpy(), tolerance, str(path))
        for variable, own in copies:
            for copy in own:
                assert_close(copy.numpy(), variable.numpy(), tolerance, variable.name)
        return self


def assert_close(got, want, tolerance, name=""):
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype.name) == (want.shape, want.dtype.name), name
    if tolerance and want.dtype.kind in "fc":
        scale = np.abs(want[np.isfinite(want)]).max(initial=1)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, err_msg=name)
    else:
        np.testing.assert_array_equal(got, want, err_msg=name)


def with_gradients(function, variables=()):
    """`function`, which also returns the gradients of a loss that depends on all its floats."""

    def step(*inputs):
        floats = [each for each in inputs if each.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            results = function(*inputs)
            flat = tf.nest.flatten(results, expand_composites=True)
            terms = [tf.cast(each, tf.float32) for each in flat if each.dtype.is_floating]
            loss = sum((tf.reduce_sum(tf.sin(each)) for each in terms), tf.constant(0.0))
        gradients = tape.gradient(loss, [*floats, *variables])
        dense = [None if each is None else tf.convert_to_tensor(each) for each in gradients]
        return {"results": results, "slopes": dense}

    return step


def _copy(variable, device):
    with tf.device(device):
        return tf.Variable(variable.numpy())


@contextlib.contextmanager
def _unoptimized():
    """TensorFlow's graph optimizer would take most of the time."""
    before = tf.config.optimizer.get_experimental_options()["disable_meta_optimizer"]
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": before})
