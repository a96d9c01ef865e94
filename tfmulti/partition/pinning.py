"""Variables that a step uses out of the partitioner's sight, as in a dataset's functions.

Such a variable is *pinned*: the step works on one whole copy of it, and at its end gives every
device that value.
"""

from collections.abc import Collection, Sequence

import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.partition.conversions import Converter
from tfmulti.partition.layouts import REPLICATED, Value
from tfmulti.partition.lowering import collectives
from tfmulti.partition.nodes import Builder, Node, Tensor, Transfer, needs
from tfmulti.partition.traced import Function, Op

_ONE_COPY = {"once": True, "placed": False}


def needed(function: Function, distributed: Collection[int]) -> set[int]:
    """Which of the arguments that are `distributed` variables must be pinned.

    Those are the ones that an op hands to a function of its own, and the ones that an op uses
    together with a resource that has only one copy.
    """
    uses = _uses(function, list(range(len(function.arguments))))
    pinned: set[int] = set()
    while more := {
        place
        for op, places in uses
        if _has_function(op) or any(place not in distributed or place in pinned for place in places)
        for place in places
        if place is not None and place in distributed and place not in pinned
    }:
        pinned |= more
    return pinned


def _uses(function: Function, places: Sequence[int | None]) -> list[tuple[Op, list[int | None]]]:
    """The ops that take resources, each with the places of those among the step's arguments."""
    known, found = dict(zip(function.arguments, places, strict=True)), []
    for op in function.ops:
        given = [known.get(operand) for operand in op.inputs]
        for body in op.bodies:
            found += _uses(body, given if op.is_loop else given[1:])
        if op.is_loop or op.type == "Identity":
            known.update(zip(op.outputs, given, strict=True))
        elif not op.bodies:
            pairs = zip(op.inputs, given, strict=True)
            if resources := [place for each, place in pairs if each.dtype == tf.resource]:
                found.append((op, resources))
    return found


def _has_function(op: Op) -> bool:
    return any(attr.HasField("func") or attr.list.func for attr in op.attrs.values())


class Pinned:
    """The whole copy of one such variable. Making it adds the ops that the step begins with."""

    def __init__(self, builder: Builder, convert: Converter, variable: Value) -> None:
        assert variable.holds is not None
        self._builder, self._convert, self._variable = builder, convert, variable
        self._dtype = variable.holds
        own = Value(self._read(variable.tensor), variable.shape, variable.layout)
        # It is not placed, so that it goes to the device of the resources that it is used with.
        attrs = functions.anonymous_variable(self._dtype, variable.shape)
        made = builder.root.add("VarHandleOp", [], [tf.resource], attrs=attrs, **_ONE_COPY)
        filled = self._assign(Tensor(made), convert(own, REPLICATED).tensor, **_ONE_COPY)
        handle = builder.op("Identity", Tensor(made))
        handle.node.once, handle.node.placed, handle.node.after = True, False, [filled]
        self.whole = Value(handle, variable.shape, shared=True)

    def give_back(self, effects: Sequence[Node]) -> None:
        """Add the ops that give every device its value, once all its users and `effects` end."""
        root, variable = self._builder.root, self._variable
        users = [node for node in root.nodes if self.whole.tensor.node in needs(node)]
        last = self._read(self.whole.tensor, after=[*effects, *users], **_ONE_COPY)
        if self._builder.mesh.workers > 1:  # each may have shuffled its dataset in its own way
            transfer = Transfer("all-reduce", variable.shape, self._dtype)
            last = collectives.from_chief(self._builder, last, transfer)
        own = self._convert(Value(last, variable.shape), variable.layout).tensor
        root.effects.append(self._assign(variable.tensor, own))

    def _read(self, handle: Tensor, **fields: object) -> Tensor:
        return Tensor(self._add("ReadVariableOp", [handle], [self._dtype], fields))

    def _assign(self, handle: Tensor, value: Tensor, **fields: object) -> Node:
        return self._add("AssignVariableOp", [handle, value], [], fields)

    def _add(
        self, op_type: str, inputs: list[Tensor], dtypes: list[tf.DType], fields: dict[str, object]
    ) -> Node:
        attrs = functions.to_attrs(op_type, dtype=self._dtype)
        return self._builder.root.add(op_type, inputs, dtypes, attrs=attrs, **fields)
