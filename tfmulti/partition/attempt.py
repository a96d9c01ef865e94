"""The passes in their order: propagate layouts, schedule collectives, emit, verify."""

import dataclasses
import enum
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.devices.grid import Axis
from tfmulti.partition import iterators, nesting, pinning
from tfmulti.partition.layouts import REPLICATED, Division, Split, Value
from tfmulti.partition.lowering import (
    emission,
    identical,
    inside_xla,
    loop_variables,
    read_backs,
    scheduling,
    stretches,
    tensor_lists,
    trip_counts,
)
from tfmulti.partition.nodes import Builder, Mesh, Tensor
from tfmulti.partition.propagation import Propagation
from tfmulti.partition.resplitting import Resplitter
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.shape_tensors import ShapeTensors
from tfmulti.partition.sharding import in_place
from tfmulti.partition.signature import Argument, Dimension, Signature, Varying
from tfmulti.partition.summary import Summary
from tfmulti.partition.traced import Function, StaticShape
from tfmulti.partition.verification import definitions, values


class Ambition(enum.Enum):
    """How much of a step is split. Each is tried if the one before has failed."""

    EVERYTHING = enum.auto()
    NO_LISTS = enum.auto()  # nor cuDNN's RNNs, whose workspaces have no whole
    NOTHING = enum.auto()  # and every variable is pinned, so it runs as on one device


def propagated(
    function: Function,
    signature: Signature,
    compiled: bool,
    varying: Sequence[int],
    mesh: Mesh,
    ambition: Ambition,
) -> "Attempt":
    """Give the step its layouts along each axis of the mesh in turn."""
    earlier: dict[Axis, list[int]] = {}
    for axis in mesh.axes:
        attempt = Attempt(function, signature, compiled, mesh, axis, ambition)
        attempt.propagate(varying)
        for other, sharded in earlier.items():
            values.check_along(attempt.step, attempt.mesh, other, sharded)
        if attempt.mesh.is_outer:
            values.check(attempt.step, attempt.mesh)
            function = nesting.read_back(attempt.step, function, axis.size)
            earlier[axis] = [i for i, each in enumerate(signature.arguments) if each.along(axis)]
            arguments = tuple(argument.as_held_along(axis) for argument in signature.arguments)
            signature = dataclasses.replace(signature, arguments=arguments)
    return attempt


class Attempt:
    """One run of the passes, along one axis."""

    def __init__(
        self,
        function: Function,
        signature: Signature,
        compiled: bool,
        mesh: Mesh,
        axis: Axis,
        ambition: Ambition,
    ) -> None:
        self.ambition = ambition
        self._has_batch = mesh.grid is None or axis == mesh.grid.batch
        if self._has_batch and ambition is not Ambition.NOTHING:
            function = iterators.mark(function)
        self._function, self._signature, self._compiled = function, signature, compiled
        pairs = zip(function.arguments, signature.arguments, strict=True)
        sharded = {given: argument.bytes for given, argument in pairs if argument.along(axis)}
        stay = not self._has_batch or in_place.pays(function, sharded, 2 * scheduling.BUCKET_BYTES)
        self.mesh = dataclasses.replace(mesh, along=axis, in_place=stay)
        self._builder = Builder(self.mesh)
        self.step = self._builder.root
        self._shapes = ShapeTensors(self._builder)
        self._propagation = Propagation(
            self._builder,
            self._shapes,
            split_lists=ambition is Ambition.EVERYTHING,
            compiled=compiled,
        )
        self._propagation.splits = ambition is not Ambition.NOTHING
        self._variables = {
            i for i, each in enumerate(signature.arguments) if each.holds is not None
        }
        self._pinned = self._variables
        if axis != mesh.axes[0]:  # the copies of a shard differ along the earlier axes
            self._pinned = set()
        elif ambition is not Ambition.NOTHING:
            self._pinned = pinning.needed(function, self._variables)
        self._shards = functools.cache(self._division_of_shards)
        self.symbols: list[sizes.Symbol] = []  # for the varying sizes
        self.assumed: list[sizes.Size] = []

    def propagate(self, varying: Sequence[int]) -> None:
        builder, propagation, root = self._builder, self._propagation, self._builder.root
        given = self._signature.arguments
        tensors = [
            root.argument(each.dtype, once=not argument.by_device, placed=argument.on_first_device)
            for each, argument in zip(self._function.arguments, given, strict=True)
        ]
        divisions = self._divisions(varying) if self._has_batch else {}
        propagation.divisions = list(divisions.values())
        pairs = list(zip(tensors, given, strict=True))
        arguments = [self._value(tensor, argument, divisions) for tensor, argument in pairs]
        weights = {value.shape for value in arguments if value.dtype == tf.resource}
        propagation.mirrored = {*map(sizes.elements, weights)}
        propagation.mirrored -= {*map(sizes.elements, propagation.shardings)}
        if self._has_batch:
            resplitter = Resplitter(builder, self._shapes, propagation.divisions, weights)
            resplitter.given = dict(zip(self.symbols, varying, strict=True))
            resplitter.find_graphs(self._function)
            propagation.resplitter, self.assumed = resplitter, resplitter.assumed

        pinned = []
        for index in sorted(self._pinned):
            pinned.append(pinning.Pinned(builder, propagation.convert, arguments[index]))
            arguments[index] = pinned[-1].whole
        results = propagation.run(self._function, arguments, root)
        root.results = [_result(propagation, result) for result in results]
        effects = list(root.effects)
        for variable in pinned:
            variable.give_back(effects)
        scheduling.prune(root)

    def gains_inside_xla(self) -> bool:
        return inside_xla.gains(self._builder.root)

    def lower(self) -> tuple[Summary, list[functions.Definition]]:
        builder, block, mesh = self._builder, self._builder.root, self._builder.mesh
        if self._compiled:
            tensor_lists.measure_again(block)
            trip_counts.spell_out(builder, block)
        scheduling.schedule(builder, block)
        summary = Summary(batch_parts=mesh.count if self._has_batch else 1).count(block, mesh.axis)
        if mesh.own_memory and not self._compiled:
            read_backs.avoid(builder, block)
        if self._compiled:
            loop_variables.slice_dynamically(builder, block)
        if mesh.xla_order:
            inside_xla.name_the_group(builder, block)
        stretches.compile_stretches(
            block, everything=self._compiled, collectives=bool(mesh.xla_order)
        )
        if self._compiled and mesh.own_memory:
            identical.share(builder, block)
        if mesh.xla_order:
            inside_xla.finish(block)
        if mesh.own_memory:
            read_backs.avoid_in_loops(builder, block)
        emitted = emission.emit(block, mesh, _static_shapes(self._function, self._signature, mesh))
        values.check(block, mesh)
        copies = [
            definitions.Copy(index, device) if index in self._variables else None
            for index, node in enumerate(block.arguments)
            for device in range(1 if node.once else len(mesh.devices))
        ]
        definitions.check(emitted, copies, mesh.devices)
        return summary, emitted

    def _divisions(self, varying: Sequence[int]) -> dict[Dimension, Division]:
        """Add the arguments for the varying sizes and counts."""
        builder, root = self._builder, self._builder.root
        batches: Mapping[Dimension, tuple[int, ...] | None] = dict(self._signature.batches)
        for number, size in enumerate(varying):
            least = builder.mesh.count if Varying(number) in batches else 1
            given = root.argument(tf.int32, once=True)
            self.symbols += self._shapes.measure(given, None, least=least, typical=size).symbols
        return {
            dimension: self._shapes.division(
                self._size(dimension),
                builder.constant(counts) if counts else root.argument(tf.int32, once=True),
            )
            for dimension, counts in batches.items()
        }

    def _size(self, dimension: Dimension) -> sizes.Size:
        if isinstance(dimension, int):
            return dimension
        return sizes.total([sizes.Product(1, (self.symbols[dimension.number],)), dimension.plus])

    def _division_of_shards(self, counts: tuple[int, ...]) -> Division:
        made = self._shapes.division(sum(counts), self._builder.constant(counts))
        return dataclasses.replace(made, of_shards=True)

    def _value(
        self, tensor: Tensor, argument: Argument, divisions: Mapping[Dimension, Division]
    ) -> Value:
        propagation = self._propagation
        dimensions = [None if size is None else self._size(size) for size in argument.shape or ()]
        shape = None if argument.shape is None else dimensions
        shared = tensor.dtype == tf.resource and not argument.by_device
        made = propagation.value(tensor, shape, shared=shared, holds=argument.holds)
        if sharding := argument.along(self.mesh.axis):
            split = Split(sharding.axis, self._shards(sharding.counts))
            propagation.shardings[made.shape] = split
            return dataclasses.replace(made, layout=split)
        if argument.entries:
            made.known = np.array(
                [entry and self._size(entry) for entry in argument.entries], object
            )
        is_split = argument.divided and self._has_batch
        if not is_split or not argument.shape or argument.shape[0] is None:
            return made
        split = Split(0, divisions[argument.shape[0]])
        if argument.by_device:
            return dataclasses.replace(made, layout=split)
        made.whole_batch = True
        return propagation.convert(made, split)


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
            if argument.shape is None or each.dtype == tf.resource:
                found.append(None)
                continue
            shape = [size if isinstance(size, int) else None for size in argument.shape]
            if argument.divided and argument.by_device and argument.shape[0] is not None:
                counts = dict(signature.batches)[argument.shape[0]]
                shape[0] = counts[number] if counts else None
            found.append(tuple(shape))
    return found
