"""The passes in their order: propagate layouts, schedule collectives, emit."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.devices.shards import Sharding
from tfmulti.partition.layouts import REPLICATED, Division, Split, UnsplittableError, Value
from tfmulti.partition.lowering import emission, read_backs, scheduling, stretches
from tfmulti.partition.nodes import Builder, Mesh, Tensor
from tfmulti.partition.propagation import Propagation
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.shape_tensors import ShapeTensors
from tfmulti.partition.summary import Summary
from tfmulti.partition.traced import Function, StaticShape


@dataclasses.dataclass(frozen=True)
class Varying:
    """A size that may change from call to call, and is never 0."""

    number: int  # its place among the sizes that a call is given
    plus: int = 0  # a ragged tensor has one more row split than it has examples


Dimension = int | Varying


@dataclasses.dataclass(frozen=True)
class Argument:
    """What is known of a tensor that the step is given. `shape` is that of the whole batch."""

    shape: tuple[Dimension | None, ...] | None
    divided: bool = False  # its first axis is a batch, to be split
    by_device: bool = False  # each device is given its own slice or copy
    on_first_device: bool = False  # a variable with a single copy, which lies there
    sharding: Sharding | None = None  # a variable of which each device is given its shard
    holds: tf.DType | None = None  # the dtype of that variable
    entries: tuple[Dimension | None, ...] | None = None  # if it spells out a shape


@dataclasses.dataclass(frozen=True)
class Signature:
    """All that a partitioned step relies on. Calls with equal signatures share one."""

    arguments: tuple[Argument, ...]
    # The size of each batch, and the devices' numbers of examples unless those vary.
    batches: tuple[tuple[Dimension, tuple[int, ...] | None], ...]


class Partitioned:
    """A step for all of a worker's devices.

    It takes the arguments' tensors, then each varying size, then the counts that vary.
    """

    def __init__(
        self,
        function: Function,
        signature: Signature,
        mesh: Mesh,
        varying: Sequence[int] = (),
        *,
        compiled: bool = False,
    ) -> None:
        """`varying` has this call's varying sizes, for the summary. `compiled` asks for XLA."""
        try:
            builder = _propagate(function, signature, mesh, varying, compiled, split_lists=True)
        except UnsplittableError:
            builder = _propagate(function, signature, mesh, varying, compiled, split_lists=False)
        block = builder.root
        scheduling.schedule(builder, block)
        self.summary = Summary().count(block)
        if mesh.separate and not compiled:
            read_backs.avoid(builder, block)
        stretches.compile_stretches(block, everything=compiled)
        if mesh.separate:
            read_backs.avoid_in_loops(builder, block)
        self.definitions = emission.emit(block, mesh, _static_shapes(function, signature, mesh))
        self._loaded = functions.Loaded(self.definitions)

    def __call__(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return self._loaded(tensors)


def _propagate(
    function: Function,
    signature: Signature,
    mesh: Mesh,
    varying: Sequence[int],
    compiled: bool,
    *,
    split_lists: bool,
) -> Builder:
    builder = Builder(mesh)
    root, shapes = builder.root, ShapeTensors(builder)
    propagation = Propagation(builder, shapes, split_lists=split_lists, compiled=compiled)
    tensors = [
        root.argument(
            each.op.dtypes[0], once=not argument.by_device, placed=argument.on_first_device
        )
        for each, argument in zip(function.arguments, signature.arguments, strict=True)
    ]
    batches: Mapping[Dimension, tuple[int, ...] | None] = dict(signature.batches)
    symbols = [
        shapes.measure(
            root.argument(tf.int32, once=True),
            None,
            least=mesh.count if Varying(number) in batches else 1,
            typical=size,
        )
        for number, size in enumerate(varying)
    ]

    def size(dimension: Dimension) -> sizes.Size:
        if isinstance(dimension, int):
            return dimension
        return sizes.total([symbols[dimension.number], dimension.plus])

    divisions = {
        dimension: shapes.division(
            size(dimension),
            builder.constant(counts) if counts else root.argument(tf.int32, once=True),
        )
        for dimension, counts in batches.items()
    }
    propagation.divisions = list(divisions.values())

    @functools.cache
    def shards(counts: tuple[int, ...]) -> Division:
        made = shapes.division(sum(counts), builder.constant(counts))
        return dataclasses.replace(made, of_shards=True)

    def value(tensor: Tensor, argument: Argument) -> Value:
        dimensions = [None if each is None else size(each) for each in argument.shape or ()]
        shape = None if argument.shape is None else dimensions
        shared = tensor.dtype == tf.resource and not argument.by_device
        made = propagation.value(tensor, shape, shared=shared)
        if sharding := argument.sharding:
            split = Split(sharding.axis, shards(sharding.counts))
            propagation.shardings[made.shape] = split
            return dataclasses.replace(made, layout=split, holds=argument.holds)
        if argument.entries:
            made.known = np.array([entry and size(entry) for entry in argument.entries], object)
        if not argument.divided or not argument.shape or argument.shape[0] is None:
            return made
        split = Split(0, divisions[argument.shape[0]])
        if argument.by_device:
            return dataclasses.replace(made, layout=split)
        made.whole_batch = True
        return propagation.convert(made, split)

    results = propagation.run(function, list(map(value, tensors, signature.arguments)), root)
    root.results = [_result(propagation, each) for each in results]
    scheduling.prune(root)
    return builder


def _result(propagation: Propagation, value: Value) -> Tensor:
    result = propagation.builder.op(
        "Identity", propagation.convert(value, REPLICATED, None, "result").tensor
    )
    result.node.once, result.node.on_host = True, isinstance(value.layout, Split)
    return result


def _static_shapes(function: Function, signature: Signature, mesh: Mesh) -> list[StaticShape]:
    """Those of the tensors that a call passes, for TensorFlow's graph optimizer."""
    found: list[StaticShape] = []
    for each, argument in zip(function.arguments, signature.arguments, strict=True):
        for number in mesh.numbers if argument.by_device else [0]:
            if argument.shape is None or each.op.dtypes[0] == tf.resource:
                found.append(None)
                continue
            shape = [size if isinstance(size, int) else None for size in argument.shape]
            if argument.divided and argument.by_device and argument.shape[0] is not None:
                counts = dict(signature.batches)[argument.shape[0]]
                shape[0] = counts[number] if counts else None
            found.append(tuple(shape))
    return found
