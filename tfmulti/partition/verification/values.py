"""Check that no slice and no term of a sum is taken for the whole tensor.

This works out which tensors differ between the devices from the nodes alone, and compares that with
the layouts that propagation has declared. Sizes are taken on trust.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from tfmulti.aliases import Array
from tfmulti.devices.grid import Axis
from tfmulti.partition import effects
from tfmulti.partition.effects import Effect
from tfmulti.partition.lowering.collectives import GATHERS, SCATTERS, SUMS
from tfmulti.partition.nodes import (
    ALL_GATHER,
    ALL_REDUCE,
    BARRIER,
    DEVICE_NUMBER,
    REDUCE_SCATTER,
    Block,
    Mesh,
    Node,
    Tensor,
    Unsplit,
    writes,
)
from tfmulti.partition.traced import SHAPE_READERS
from tfmulti.partition.verification.fault import FaultError

_ADDITIONS = frozenset({"Add", "AddN", "AddV2", "Identity", "Sub"})
_SIZES = SHAPE_READERS | {"OptionalHasValue", "TensorListLength"}
_LINEAR = """
    Cast ConcatV2 ExpandDims GatherV2 Imag Mul Neg Pack Pad Real RealDiv Reshape Slice Split SplitV
    Squeeze StridedSlice StridedSliceGrad Sum Transpose Unpack XlaDynamicSlice
    XlaDynamicUpdateSlice
"""
_SUMMING = (ALL_REDUCE, REDUCE_SCATTER, SUMS, SCATTERS)
# The ops that may take a term of a sum. An assertion only prints it.
_FOR_TERMS = _ADDITIONS.union(_LINEAR.split(), SHAPE_READERS, _SUMMING, ["Assert"])
# Some outputs of these hold nothing, such as the second state of a GRU.
_WITH_PLACEHOLDERS = ("CudnnRNN", "SelfAdjointEig", "Svd")


def check(step: Block, mesh: Mesh) -> None:
    """Raise `FaultError` unless the layouts hold along the axis that they were made for."""
    _Checker(mesh, mesh.axis).run(step)


def check_along(step: Block, mesh: Mesh, axis: Axis, sharded: Collection[int]) -> None:
    """Raise `FaultError` if a later axis's plan mistakes what differs along this one.

    `sharded` has the places of the arguments that do. The step is not yet scheduled.
    """
    _EarlierAxis(mesh, axis, (Tensor(step.arguments[place]) for place in sharded)).run(step)


class _Checker:
    def __init__(self, mesh: Mesh, axis: Axis, differing: Iterable[Tensor] = ()) -> None:
        self._mesh, self._axis, self._differing = mesh, axis, set(differing)
        lines = list(map(axis.line, mesh.own))
        self._leaders = list(map(lines.index, lines))  # the first of this worker's in each line

    def run(self, step: Block) -> None:
        self.block(step)
        self.require_equal(step.results, "the step's result")

    def block(self, block: Block) -> None:
        self._differing.update(Tensor(node) for node in block.arguments if _is_divided(node))
        for node in block.nodes:
            differs = self._control_flow(node) if node.bodies else self._op(node)
            self._differing.update(t for t, d in zip(node.outputs, differs, strict=True) if d)
            whole = (t for t in node.outputs if _layout(t) is Unsplit.REPLICATED or node.once)
            self.require_equal(whole, node.name or node.type)

    def require_equal(self, tensors: Iterable[Tensor], name: str) -> None:
        if any(map(self._differs, tensors)):
            raise FaultError(f"{name} is taken for whole, but differs between the devices")

    def _differs(self, tensor: Tensor) -> bool:
        values = tensor.node.values or _looked_up(tensor.node)
        if len(values) > 1:
            pairs = zip(values, self._leaders, strict=True)
            return any(not np.array_equal(value, values[leader]) for value, leader in pairs)
        return tensor in self._differing

    def _op(self, node: Node) -> list[bool]:
        name, effect = node.name or node.type, effects.of(node.type)
        if node.type == BARRIER:
            return list(map(self._differs, node.inputs))
        is_linear = node.type in _FOR_TERMS or _is_masking(node)
        if not is_linear and Unsplit.PARTIAL in map(_layout, node.inputs):
            raise FaultError(f"{name} is not linear, but takes a partial sum")
        is_shard = bool(node.inputs) and self._differs(node.inputs[0])
        meets = node.across or node.type in (ALL_REDUCE, ALL_GATHER, SUMS, GATHERS)
        axis = node.axis or self._mesh.axis
        joins = meets and (axis == self._axis or axis.has_all)
        if (effect is Effect.WRITE and not (is_shard or meets)) or (node.once and not joins):
            self.require_equal(node.inputs, f"the input of {name}")
        if joins or node.type in _SIZES:
            return [False] * len(node.dtypes)
        if meets:
            return [is_shard]
        draws = effect is Effect.DRAW and not (node.once or node.type.startswith("CudnnRNN"))
        differs = draws or node.type == SCATTERS or any(map(self._differs, node.inputs))
        if node.type.startswith(_WITH_PLACEHOLDERS):
            return [
                differs and _layout(output) is not Unsplit.REPLICATED for output in node.outputs
            ]
        return [differs] * len(node.dtypes)

    def _control_flow(self, node: Node) -> list[bool]:
        if node.local:
            if node.spans or writes(node):
                raise FaultError(f"the loop {node.name} is each device's own, but affects others")
            return [True] * len(node.dtypes)
        for body in node.bodies:
            self.block(body)
        if node.type != "While":
            self.require_equal(node.inputs, f"the condition of {node.name}")
            columns = zip(*(body.results for body in node.bodies), strict=True)
            return [any(map(self._differs, column)) for column in columns]
        test, body = node.bodies
        self.require_equal(test.results, f"the condition of {node.name}")
        for index, argument in enumerate(body.arguments):
            if not _is_divided(argument):
                given = (node.inputs[index], body.results[index])
                self.require_equal(given, f"a variable of the loop {node.name}")
            elif argument.layouts[0] is Unsplit.PARTIAL and not _is_accumulator(node, index):
                raise FaultError(f"the loop {node.name} feeds a partial sum back")
        return [_is_divided(argument) for argument in body.arguments]


class _EarlierAxis(_Checker):
    """No layout is declared for this axis, so a loop is followed until no more values differ."""

    def block(self, block: Block) -> None:
        for node in block.nodes:
            differs = self._control_flow(node) if node.bodies else self._op(node)
            self._differing.update(t for t, d in zip(node.outputs, differs, strict=True) if d)

    def _control_flow(self, node: Node) -> list[bool]:
        if node.type != "While":
            return super()._control_flow(node)
        test, body = node.bodies
        before, differs = None, list(map(self._differs, node.inputs))
        while differs != before:
            for block in node.bodies:
                given = itertools.compress(block.arguments, differs)
                self._differing.update(map(Tensor, given))
                self.block(block)
            results = zip(differs, body.results, strict=True)
            before, differs = differs, [was or self._differs(now) for was, now in results]
        self.require_equal(test.results, f"the condition of {node.name}")
        return differs


def _looked_up(node: Node) -> Sequence[Array]:
    """Each device's row, if it takes one from a constant table by the device's number."""
    if node.type != "GatherV2" or node.inputs[1].node.name != DEVICE_NUMBER:
        return ()
    [table], numbers = node.inputs[0].node.values, node.inputs[1].node.inputs[0].node.values
    return [table[number] for number in numbers]


def _layout(tensor: Tensor) -> Unsplit | None:
    return tensor.node.layouts.get(tensor.position)


def _is_masking(node: Node) -> bool:
    """Whether it only puts zeros in the place of some entries."""
    if node.type != "SelectV2" or _layout(node.inputs[0]) is Unsplit.PARTIAL:
        return False
    others = node.inputs[2].node.values
    return bool(others) and not any(map(np.any, others))


def _is_divided(argument: Node) -> bool:
    return argument.layouts.get(0, Unsplit.REPLICATED) is not Unsplit.REPLICATED


def _is_accumulator(loop: Node, index: int) -> bool:
    """Whether a loop's variable goes only through additions, and only into its own next value."""
    test, body = loop.bodies
    sums = {Tensor(test.arguments[index]), Tensor(body.arguments[index])}

    def follow(block: Block) -> bool:
        for node in block.nodes:
            for inner in node.bodies:
                if not follow(inner):
                    return False
                sums.update(
                    t for t, r in zip(node.outputs, inner.results, strict=False) if r in sums
                )
            taken = sum(tensor in sums for tensor in node.inputs)
            if taken and node.type not in SHAPE_READERS:
                if taken > 1 or node.type not in _ADDITIONS:
                    return False
                sums.add(Tensor(node))
        return True

    if not (follow(test) and follow(body)):
        return False
    return all(place == index for place, result in enumerate(body.results) if result in sums)
