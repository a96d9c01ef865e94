"""What a rule is: a statement of which axes of an op's inputs and outputs belong together."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from tfmulti.compat.graph import functions
from tfmulti.partition.layouts import PARTIAL, REPLICATED, Layout, Site, Split
from tfmulti.partition.nodes import Builder, Tensor
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.shape_tensors import ShapeTensors
from tfmulti.partition.shapes.sizes import Size

# One label for each axis, as in einsum. An axis labelled None is never split.
Labels: TypeAlias = Sequence[Hashable]
PartlyKnown: TypeAlias = Sequence[Size | None] | None


@dataclasses.dataclass
class OpPlan:
    """One way to run an op on slices."""

    split: Split
    inputs: list[Layout]
    outputs: list[Layout]
    # By input that spells out a shape: where the entry is that follows the batch, and its value.
    entries: dict[int, tuple[int, Size]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Local:
    """An op that is about to be added, with each device's own inputs."""

    builder: Builder
    shapes: ShapeTensors
    site: Site
    plan: OpPlan
    inputs: list[Tensor]
    fields: Mapping[str, Any]  # of its node

    def run(self, **attrs: object) -> list[Tensor]:
        """Add the op, with some attributes changed."""
        op = self.site.op
        changed = functions.to_attrs(op.type, **attrs)
        fields = {**self.fields, "attrs": {**op.attrs, **changed}}
        return self.site.block.add(op.type, self.inputs, op.dtypes, **fields).outputs


class Rule(Protocol):
    def shapes(self) -> list[PartlyKnown]:
        """The outputs' shapes."""

    def plan(self, operand: int, split: Split) -> OpPlan | None:
        """How the op runs if this operand is so split. Outputs are numbered after inputs."""

    def emit(self, local: Local) -> list[Tensor]:
        """Each device's outputs."""


RULES: dict[str, Callable[[Site], Rule]] = {}


def rule(op_types: str) -> Callable[[Callable[[Site], Rule]], Callable[[Site], Rule]]:
    """Make a function the rule of the ops that `op_types` lists."""

    def register(function: Callable[[Site], Rule]) -> Callable[[Site], Rule]:
        RULES.update(dict.fromkeys(op_types.split(), function))
        return function

    return register


def trailing(rank: int, name: str = "") -> list[Hashable]:
    """Labels that line up from the last axis, as broadcasting does."""
    return [(name, back) for back in range(rank, 0, -1)]


@dataclasses.dataclass
class Axes:
    """The usual rule. An op can be split along any label that all its outputs have."""

    site: Site
    inputs: Mapping[int, Labels]  # the others are needed whole
    outputs: Sequence[Labels | None]
    entries: Mapping[int, Labels] = dataclasses.field(default_factory=dict)  # inputs of sizes
    whole: Sequence[Hashable] = ()  # labels that only say which sizes are equal
    broadcasts: bool = False
    # The layout of an output that lacks the split label, or one such for each output.
    otherwise: Layout | Sequence[Layout | None] | None = None
    # A label whose axes differ in length, but each by whole runs through the batch.
    periodic: Hashable = None
    given: Mapping[int, PartlyKnown] = dataclasses.field(default_factory=dict)  # outputs' shapes
    emit: Callable[[Local], list[Tensor]] = Local.run

    def shapes(self) -> list[PartlyKnown]:
        return [self._shape(index) for index in range(len(self.outputs))]

    def plan(self, operand: int, split: Split) -> OpPlan | None:
        count = len(self.site.inputs)
        labels = self.inputs.get(operand) if operand < count else self.outputs[operand - count]
        label = labels[split.axis] if labels and split.axis < len(labels) else None
        if label is None or label in self.whole or not self._divides(label, split):
            return None
        plan = OpPlan(split, [REPLICATED] * count, [])
        for index, labels in self.inputs.items():
            for axis, size in self._axes(labels, self.site.shape(index), label):
                if plan.inputs[index] is not REPLICATED or not size:
                    return None
                plan.inputs[index] = split.on(axis)
        for index, labels in self.entries.items():
            for axis, size in self._axes(labels, self.site.entries(index), label):
                if size is None:
                    return None
                plan.entries |= {index: (axis, size)} if size not in (-1, 0) else {}
        for index, labels in enumerate(self.outputs):
            if labels and labels.count(label) > 1:  # a diagonal
                return None
            lacking = self.otherwise[index] if isinstance(self.otherwise, list) else self.otherwise
            layout = split.on(labels.index(label)) if labels and label in labels else lacking
            if layout is None or (isinstance(layout, Split) and not layout.fits(self._sure(index))):
                return None
            if layout is PARTIAL and not self.site.op.dtypes[index].is_numeric:
                return None
            plan.outputs.append(layout)  # type: ignore[arg-type]
        return plan

    def _divides(self, label: Hashable, split: Split) -> bool:
        found = self._sizes(label)
        if label != self.periodic and len(found) > 1:
            return False
        return all(
            sizes.lower_bound(size) >= 0 and sizes.quotient(size, split.period) is not None
            for size in found
        )

    def _sure(self, index: int) -> sizes.Shape:
        return tuple(0 if size is None else size for size in self._shape(index) or ())

    def _shape(self, index: int) -> PartlyKnown:
        labels = self.outputs[index]
        if index in self.given or labels is None:
            return self.given.get(index)
        return [None if label is None else self._size(label) for label in labels]

    def _size(self, label: Hashable) -> Size | None:
        found = self._sizes(label)
        if len(found) == 1:
            return found[0]
        if not found:
            operands = (self._axes(v, self.site.entries(k), label) for k, v in self.entries.items())
            doubted = any(size is None for axes in operands for _, size in axes)
            return 1 if self.broadcasts and not doubted else None
        largest = max(found, key=sizes.lower_bound)
        return largest if sizes.lower_bound(largest) > 1 or not self.broadcasts else None

    def _sizes(self, label: Hashable) -> list[Size]:
        """The different sizes that the inputs give `label`."""
        operands: list[tuple[Labels, Sequence[Size | None]]]
        operands = [(labels, self.site.shape(index)) for index, labels in self.inputs.items()]
        operands += [(labels, self.site.entries(index)) for index, labels in self.entries.items()]
        found = (size for pair in operands for _, size in self._axes(*pair, label))
        return list(dict.fromkeys(size for size in found if size not in (None, -1)))

    def _axes(
        self, labels: Labels, shape: Sequence[Size | None], label: Hashable
    ) -> Iterator[tuple[int, Size | None]]:
        for axis, (each, size) in enumerate(zip(labels, shape, strict=False)):
            if each == label and not (self.broadcasts and size == 1):
                yield axis, size
