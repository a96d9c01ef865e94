"""The passes in their order: propagate layouts, schedule collectives, emit, verify."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.devices.grid import Axis
from tfmulti.devices.shards import Sharding
from tfmulti.devices.xla.team import OutsideError, Team
from tfmulti.errors import Error
from tfmulti.log import logger
from tfmulti.partition import iterators, nesting, pinning
from tfmulti.partition.layouts import REPLICATED, Division, Split, UnsplittableError, Value
from tfmulti.partition.lowering import (
    emission,
    identical,
    inside_xla,
    launching,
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
from tfmulti.partition.summary import Summary
from tfmulti.partition.traced import Function, StaticShape
from tfmulti.partition.verification import definitions, values

# Whether a fault of the partitioner's is raised, as in the tests, or answered with a plainer plan.
STRICT = False


@dataclasses.dataclass(frozen=True)
class Varying:
    """A size that may change from call to call, and is never 0."""

    number: int  # its place among the sizes that a call is given
    plus: int = 0  # a ragged tensor has one more row split than it has examples


Dimension = int | Varying
_Launcher = launching.InStretches | launching.AsOneProgram


@dataclasses.dataclass(frozen=True)
class Argument:
    """What is known of a tensor that the step is given. `shape` is that of the whole batch."""

    shape: tuple[Dimension | None, ...] | None
    divided: bool = False  # its first axis is a batch, to be split
    by_device: bool = False  # each device is given its own slice or copy
    on_first_device: bool = False  # a variable with a single copy, which lies there
    shardings: tuple[Sharding, ...] = ()  # a variable of which each device is given its shard
    holds: tf.DType | None = None  # the dtype of a variable that is given by device
    entries: tuple[Dimension | None, ...] | None = None  # if it spells out a shape

    def along(self, axis: Axis) -> Sharding | None:
        return next((each for each in self.shardings if each.along == axis), None)

    def as_held_along(self, axis: Axis) -> "Argument":
        """What each device along the axis has of it. Their shards are equally large."""
        if not (self.shape and (sharding := self.along(axis))):
            return self
        shape = list(self.shape)
        shape[sharding.axis] = sharding.counts[0]
        return dataclasses.replace(self, shape=tuple(shape))

    @property
    def bytes(self) -> int:
        """Of a variable."""
        assert self.holds
        return math.prod(n for n in self.shape or () if isinstance(n, int)) * int(self.holds.size)


@dataclasses.dataclass(frozen=True)
class Signature:
    """All that a partitioned step relies on. Calls with equal signatures share one."""

    arguments: tuple[Argument, ...]
    # The size of each batch, and the devices' numbers of examples unless those vary.
    batches: tuple[tuple[Dimension, tuple[int, ...] | None], ...]


class _Ambition(enum.Enum):
    """How much of a step is split. Each is tried if the one before has failed."""

    EVERYTHING = enum.auto()
    NO_LISTS = enum.auto()  # nor cuDNN's RNNs, whose workspaces have no whole
    NOTHING = enum.auto()  # and every variable is pinned, so it runs as on one device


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
        team: Callable[[], Team] | None = None,
    ) -> None:
        """`varying` has this call's varying sizes, for the summary. `compiled` asks for XLA.

        `team` is called if the step would gain from having its collectives inside XLA.
        """
        self._attempt = functools.partial(_propagated, function, signature, compiled, varying)
        mesh = dataclasses.replace(mesh, along=mesh.axes[-1])
        self._mesh = mesh
        batches = signature.batches if mesh.grid is None or mesh.grid.batch else ()
        self._slices = {
            device: tuple(counts[number] for _, counts in batches if counts)
            for device, number in zip(mesh.devices, mesh.numbers, strict=True)
        }
        self._plan(team if compiled and team else "the step is not compiled")

    def _plan(self, team: Callable[[], Team] | str) -> None:
        """Take the most ambitious plan that works. A `team` of words says why there is none."""
        reason = ""
        for ambition in _Ambition:
            try:
                attempt = self._attempt(self._mesh, ambition)
                why = team if isinstance(team, str) else self._plan_inside(attempt, team)
                if why:
                    self.summary, self.definitions = attempt.lower()
                break
            except Exception as error:
                is_fault = not isinstance(error, UnsplittableError)
                if (
                    ambition is _Ambition.NOTHING
                    or isinstance(error, Error)
                    or (is_fault and STRICT)
                ):
                    raise
                reason = f"tfmulti has a fault here ({error})" if is_fault else str(error)
        if why:
            self._run: _Launcher = launching.InStretches(self.definitions, self._slices)
        self.summary.fallback, self.summary.why_outside = reason, why
        self._symbols, self._assumed = attempt.symbols, attempt.assumed

    def _plan_inside(self, usual: "_Attempt", team: Callable[[], Team]) -> str:
        """Plan the step as one XLA program, or return why not."""
        if not usual.gains_inside_xla():
            return "the step would gain nothing from it"
        if len(self._mesh.axes) > 1:
            return "the mesh has several axes"
        if len(set(self._slices.values())) > 1:
            return "the batch does not divide evenly"
        try:
            gpus = team()
            mesh = dataclasses.replace(
                self._mesh, all_reduce="nccl", group_key=gpus.group_key, xla_order=gpus.order
            )
            attempt = self._attempt(mesh, usual.ambition)
            self.summary, self.definitions = attempt.lower()
            self._run = launching.AsOneProgram(self.definitions, gpus)
        except OutsideError as error:
            return str(error)
        except Exception as error:
            if STRICT:
                raise
            return f"tfmulti has a fault here ({error})"
        self.summary.inside_xla = True
        return ""

    def takes(self, varying: Sequence[int]) -> bool:
        """Whether every device gets an entry of each axis that is split, at these sizes."""
        given = dict(zip(self._symbols, varying, strict=True))
        return all((sizes.value_of(size, given) or 0) >= self._mesh.count for size in self._assumed)

    def __call__(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        try:
            return self._run(tensors)
        except OutsideError as error:
            reason = str(error)
        logger.info("A step's collectives stay outside XLA, because %s.", reason)
        self._plan(reason)
        return self._run(tensors)


def _propagated(
    function: Function,
    signature: Signature,
    compiled: bool,
    varying: Sequence[int],
    mesh: Mesh,
    ambition: _Ambition,
) -> "_Attempt":
    """Give the step its layouts along each axis of the mesh in turn."""
    earlier: dict[Axis, list[int]] = {}
    for axis in mesh.axes:
        attempt = _Attempt(function, signature, compiled, mesh, axis, ambition)
        attempt.propagate(varying)
        for other, sharded in earlier.items():
            values.check_along(attempt.step, attempt.mesh, other, sharded)
        if attempt.mesh.is_outer:
            values.check(attempt.step, attempt.mesh)
            function = nesting.read_back(attempt.step, function, axis.size)
            earlier[axis] = [i for i, each in enumerate(signature.arguments) if each.along(axis)]
            arguments = tuple(each.as_held_along(axis) for each in signature.arguments)
            signature = dataclasses.replace(signature, arguments=arguments)
    return attempt


class _Attempt:
    """One run of the passes, along one axis."""

    def __init__(
        self,
        function: Function,
        signature: Signature,
        compiled: bool,
        mesh: Mesh,
        axis: Axis,
        ambition: _Ambition,
    ) -> None:
        self.ambition = ambition
        self._has_batch = mesh.grid is None or axis == mesh.grid.batch
        if self._has_batch and ambition is not _Ambition.NOTHING:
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
            split_lists=ambition is _Ambition.EVERYTHING,
            compiled=compiled,
        )
        self._propagation.splits = ambition is not _Ambition.NOTHING
        self._variables = {
            i for i, each in enumerate(signature.arguments) if each.holds is not None
        }
        self._pinned = self._variables
        if axis != mesh.axes[0]:  # the copies of a shard differ along the earlier axes
            self._pinned = set()
        elif ambition is not _Ambition.NOTHING:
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
        root.results = [_result(propagation, each) for each in results]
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
        if mesh.separate and not self._compiled:
            read_backs.avoid(builder, block)
        if self._compiled:
            loop_variables.slice_dynamically(builder, block)
        if mesh.xla_order:
            inside_xla.name_the_group(builder, block)
        stretches.compile_stretches(
            block, everything=self._compiled, collectives=bool(mesh.xla_order)
        )
        if self._compiled and mesh.separate:
            identical.share(builder, block)
        if mesh.xla_order:
            inside_xla.finish(block)
        if mesh.separate:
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
        dimensions = [None if each is None else self._size(each) for each in argument.shape or ()]
        shape = None if argument.shape is None else dimensions
        shared = tensor.dtype == tf.resource and not argument.by_device
        made = propagation.value(tensor, shape, shared=shared, holds=argument.holds)
        if sharding := argument.along(self.mesh.axis):
            split = Split(sharding.axis, self._shards(sharding.counts))
            propagation.shardings[made.shape] = split
            return dataclasses.replace(made, layout=split)
        if argument.entries:
            made.known = np.array([each and self._size(each) for each in argument.entries], object)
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
