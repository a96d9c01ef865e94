"""Divide a batch that the step takes from an iterator, as if the step had been handed it.

The batch is cut where the iterator left it, so no device holds all of it. If only the run knows its
length, the rest of the function becomes a branch. One side is for tensors of one length with an
example for each device, and the other runs whole, as for any batch that is too short.
"""

import collections
import dataclasses
import functools
from collections.abc import Collection, Sequence

import tensorflow as tf

from tfmulti.partition.conversions import Converter
from tfmulti.partition.layouts import REPLICATED, Site, Split, Value
from tfmulti.partition.nodes import Builder, Tensor
from tfmulti.partition.resplitting import Resplitter
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.shape_tensors import ShapeTensors
from tfmulti.partition.traced import Function, Op, Output, assembled

# The types of the ops that `mark` adds. Each takes tensors of a batch.
_CUT = "CutBatch"  # gives them split, though a device may get no example
_IS_FULL = "IsFullBatch"  # whether they have one length, with an example for each device
_AS_FULL = "AsFullBatch"  # gives them again, where that is known
_AS_WHOLE = "AsWholeBatch"
MARKS = (_CUT, _IS_FULL, _AS_FULL, _AS_WHOLE)

_NEXT = ("IteratorGetNext", "IteratorGetNextSync")
_NEXT_OR_NONE = "IteratorGetNextAsOptional"


def are_read(function: Function) -> bool:
    """Whether the function takes anything from an iterator."""
    return any(op.type in (*_NEXT, _NEXT_OR_NONE) for op in function.walk())


def mark(function: Function, optionals: Collection[Output] = ()) -> Function:
    """`function` with the ops that divide its batches. These arguments came from an iterator."""
    if not (optionals or are_read(function)):
        return function
    optionals, copy = set(optionals), _Copier()
    for op in function.ops:
        made = copy.add(op)
        is_optional = [operand in optionals for operand in op.inputs]
        if op.type == _NEXT_OR_NONE or (op.type == "Identity" and any(is_optional)):
            optionals.update(op.outputs)
        if op.bodies:
            given = is_optional if op.is_loop else is_optional[1:]
            made.bodies = [
                mark(body, [a for a, g in zip(body.arguments, given, strict=True) if g])
                for body in op.bodies
            ]
        elif any(is_optional) or op.type.startswith("AnonymousIterator"):
            made.on_cpu = True
        is_next = op.type in _NEXT or (op.type == "OptionalGetValue" and any(is_optional))
        if is_next and (batch := _batch(op)):
            copy.redirect(batch, _marking(_CUT, op.name, [copy.of(tensor) for tensor in batch]))
    return _guarded(copy.function(function.arguments, function.results, function.effects))


def _batch(op: Op) -> list[Output]:
    """The outputs that are as long as the first matrix, or else vector."""
    shapes = {
        output: shape
        for output, shape in zip(op.outputs, op.shapes, strict=False)
        if shape and output.dtype != tf.variant
    }
    first = max(shapes.values(), key=lambda shape: min(len(shape), 2), default=(0,))
    return [output for output, shape in shapes.items() if shape[0] == first[0]]


def _marking(kind: str, name: str, batch: Sequence[Output]) -> Op:
    shapes = [tensor.op.shapes[tensor.position] for tensor in batch]
    return Op(
        kind, f"{name}/{kind}", list(batch), [tensor.dtype for tensor in batch], shapes=shapes
    )


class _Copier:
    """Copies ops, each to use the copies before it. Ops that were not copied are not waited for."""

    def __init__(self) -> None:
        self._ops: list[Op] = []
        self._copies: dict[Op, Op] = {}
        self._outputs: dict[Output, Output] = {}

    def of(self, output: Output) -> Output:
        return self._outputs.get(output, output)

    def add(self, op: Op) -> Op:
        after = [self._copies[earlier] for earlier in op.after if earlier in self._copies]
        made = dataclasses.replace(op, inputs=list(map(self.of, op.inputs)), after=after)
        self._copies[op] = made
        self.redirect(op.outputs, made)
        return made

    def redirect(self, outputs: Sequence[Output], op: Op) -> None:
        """Add `op`, whose outputs stand for these from now on."""
        self._ops.append(op)
        self._outputs.update(zip(outputs, op.outputs, strict=True))

    def function(
        self, arguments: list[Output], results: Sequence[Output], effects: Sequence[Op]
    ) -> Function:
        needed = [self._copies[op] for op in effects if op in self._copies]
        return assembled(arguments, self._ops, list(map(self.of, results)), needed)


def _guarded(function: Function) -> Function:
    """With all that follows the batches of open length in a branch."""
    cuts: list[Op] = []
    following: set[Op] = set()
    for op in function.ops:
        if any(earlier in following or earlier in cuts for earlier in _needs(op)):
            following.add(op)
        elif op.type == _CUT and op.shapes[0] and op.shapes[0][0] is None:
            cuts.append(op)
    if not cuts:
        return function
    before = set(cuts)
    for op in reversed(function.ops):
        before.update(_needs(op) if op in before else ())
    rest: dict[Op, None] = {}  # with the reads of variables, or they would be kept until its end
    for op in function.ops:
        if op not in before and (op in following or op.is_stateful or rest.keys() & _needs(op)):
            rest[op] = None

    batch = [output for cut in cuts for output in cut.outputs]
    used = dict.fromkeys([*batch, *(operand for op in rest for operand in op.inputs)])
    taken = [output for output in used if output.op not in rest]
    results = [result for result in dict.fromkeys(function.results) if result.op in rest]

    def side(kind: str) -> Function:
        copy = _Copier()
        copy.redirect(batch, _marking(kind, cuts[0].name, batch))
        for op in rest:
            copy.add(op)
        return copy.function(taken, results, function.effects)

    is_full = Op(_IS_FULL, f"{cuts[0].name}/{_IS_FULL}", batch, [tf.bool])
    awaited = dict.fromkeys(earlier for op in rest for earlier in op.after if earlier not in rest)
    inputs, dtypes = [*is_full.outputs, *taken], [result.dtype for result in results]
    branch = Op("If", f"{cuts[0].name}/batch", inputs, dtypes, after=list(awaited))
    branch.bodies = [_guarded(side(_AS_FULL)), side(_AS_WHOLE)]
    leaving = dict(zip(results, branch.outputs, strict=True))
    returned = [leaving.get(result, result) for result in function.results]
    return Function(
        function.arguments,
        [*(op for op in function.ops if op not in rest), is_full, branch],
        returned,
        [*(op for op in function.effects if op not in rest), branch],
        {
            **function.uses,
            **collections.Counter(output for output in returned if output.op is branch),
        },
    )


def _needs(op: Op) -> list[Op]:
    return [*(operand.op for operand in op.inputs), *op.after]


class Cutter:
    """Gives the outputs of the ops that `mark` has added."""

    def __init__(
        self, builder: Builder, shapes: ShapeTensors, convert: Converter, resplitter: Resplitter
    ) -> None:
        self._builder, self._shapes = builder, shapes
        self._convert, self._resplitter = convert, resplitter

    def outputs(self, site: Site) -> list[Value]:
        if site.op.type == _IS_FULL:
            return [self._is_full(site.inputs)]
        if site.op.type == _AS_FULL:
            return self._as_full(site)
        change = self._cut if site.op.type == _CUT else self._as_whole
        return [change(site, value) for value in site.inputs]

    def _cut(self, site: Site, whole: Value) -> Value:
        assert whole.shape
        shape = tuple(self._size(whole, axis) for axis in range(len(whole.shape)))
        value = Value(whole.tensor, shape)
        split = self._resplitter.of_batch(shape[0])
        if split is None:
            return value
        part = self._convert(value, split, site.op).tensor
        part.node.on_host = self._builder.mesh.workers == 1
        return Value(part, shape, split)

    def _size(self, whole: Value, axis: int) -> sizes.Size:
        """An open size is measured on the host, since a device would first fetch the tensor."""
        assert whole.shape
        if isinstance(whole.shape[axis], int):
            return whole.shape[axis]
        ends = (self._builder.constant([number]) for number in (axis, axis + 1, 1))
        shape = self._on_host("Shape", whole.tensor)
        return self._shapes.measure(
            self._on_host("StridedSlice", shape, *ends, shrink_axis_mask=1), None
        )

    def _is_full(self, batch: Sequence[Value]) -> Value:
        lengths = [self._shapes.scalar(value.shape[0]) for value in batch if value.shape]
        least = self._builder.constant(self._builder.mesh.count)
        shortest = functools.reduce(functools.partial(self._on_host, "Minimum"), lengths)
        needed = functools.reduce(functools.partial(self._on_host, "Maximum"), lengths, least)
        return Value(self._on_host("GreaterEqual", shortest, needed), ())

    def _as_full(self, site: Site) -> list[Value]:
        layout = site.inputs[0].layout
        assert isinstance(layout, Split)
        size = self._shapes.measure(layout.division.total, None, least=self._builder.mesh.count)
        division = dataclasses.replace(layout.division, size=size, may_be_empty=False)
        self._resplitter.add_batch(division)
        return [
            Value(_inside(site, value.tensor), (size, *value.shape[1:]), Split(0, division))
            for value in site.inputs
            if value.shape
        ]

    def _as_whole(self, site: Site, value: Value) -> Value:
        # Like a result's, this all-gather is no fault of an op that `explain` should name.
        own = Value(_inside(site, value.tensor), value.shape, value.layout)
        return Value(self._convert(own, REPLICATED, site.op, "result").tensor, value.shape)

    def _on_host(self, op_type: str, *inputs: Tensor, **attrs: object) -> Tensor:
        made = self._builder.op(op_type, *inputs, **attrs)
        made.node.on_host = True
        return made


def _inside(site: Site, tensor: Tensor) -> Tensor:
    """A copy in the branch. What is made from the tensor itself would go before the branch."""
    return Tensor(site.block.identity(tensor))
