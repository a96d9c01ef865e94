"""Variables that a step uses out of the partitioner's sight, as in a dataset's functions.

Such a variable is *pinned*: the step uses one whole copy of it, on the first device, and at its end
gives every device that value.
"""

import dataclasses
from collections.abc import Collection, Sequence

import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.partition.conversions import Converter
from tfmulti.partition.layouts import REPLICATED, Split, Value
from tfmulti.partition.lowering import collectives
from tfmulti.partition.nodes import Block, Builder, Node, Tensor, Transfer, needs
from tfmulti.partition.traced import Function, Op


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
        if _has_function(op) or any(each not in distributed or each in pinned for each in places)
        for place in places
        if place is not None and place in distributed and place not in pinned
    }:
        pinned |= more
    return pinned


def _uses(function: Function, places: Sequence[int | None]) -> list[tuple[Op, list[int | None]]]:
    """The ops that take resources, each with the places of those among the step's arguments."""
    known, found = dict(zip(function.arguments, places, strict=True)), []
    for op in function.ops:
        given = [known.get(each) for each in op.inputs]
        is_loop = op.type.endswith("While")
        for body in op.bodies:
            found += _uses(body, given if is_loop else given[1:])
        if is_loop or op.type == "Identity":
            known.update(zip(op.outputs, given, strict=True))
        elif not op.bodies:
            pairs = zip(op.inputs, given, strict=True)
            if resources := [place for each, place in pairs if each.dtype == tf.resource]:
                found.append((op, resources))
    return found


def _has_function(op: Op) -> bool:
    return any(attr.HasField("func") or attr.list.func for attr in op.attrs.values())


@dataclasses.dataclass
class Pinned:
    """One such variable. Making it adds the ops that the step begins with."""

    builder: Builder
    convert: Converter
    variable: Value

    def __post_init__(self) -> None:
        variable, root = self.variable, self.builder.root
        assert variable.holds is not None
        self._attrs = {"dtype": functions.to_attr("ReadVariableOp", "dtype", variable.holds)}
        handle, filled = variable.tensor, []
        if isinstance(variable.layout, Split):
            shard = Value(self._read(handle), variable.shape, variable.layout)
            attrs = functions.anonymous_variable(variable.holds, variable.shape)
            handle = Tensor(root.add("VarHandleOp", [], [tf.resource], attrs=attrs, once=True))
            whole = self.convert(shard, REPLICATED).tensor
            filled = [self._assign(handle, whole, once=True)]
        first = self.builder.op("Identity", handle)
        first.node.once, first.node.placed, first.node.after = True, False, filled
        self.whole = Value(first, variable.shape, shared=True)

    def give_back(self, effects: Sequence[Node]) -> None:
        """Add the ops that give every device its value, once all its users and `effects` end."""
        root, variable = self.builder.root, self.variable
        users = [node for node in root.nodes if self.whole.tensor.node in needs(node)]
        last = self._read(self.whole.tensor, once=True, after=[*effects, *users])
        if self.builder.mesh.workers > 1:  # each may have shuffled its dataset in its own way
            transfer = Transfer("all-reduce", variable.shape, last.dtype)
            last = collectives.from_chief(self.builder, last, transfer)
        own = self.convert(Value(last, variable.shape), variable.layout).tensor
        root.effects.append(self._assign(variable.tensor, own))

    def _read(self, handle: Tensor, *, once: bool = False, after: Sequence[Node] = ()) -> Tensor:
        assert self.variable.holds is not None
        fields = {"attrs": self._attrs, "once": once, "placed": not once, "after": list(after)}
        return Tensor(
            self.builder.root.add("ReadVariableOp", [handle], [self.variable.holds], **fields)
        )

    def _assign(self, handle: Tensor, value: Tensor, *, once: bool = False) -> Node:
        fields = {"attrs": self._attrs, "once": once}
        return self.builder.root.add("AssignVariableOp", [handle, value], [], **fields)


def give_back(step: Block, pinned: Sequence[Pinned]) -> None:
    """Add the ops that the step ends with."""
    effects = list(step.effects)
    for each in pinned:
        each.give_back(effects)
