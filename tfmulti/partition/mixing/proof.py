"""Prove that a traced function treats each example alone.

The function is partitioned for a batch of any size. If what a device then computes needs nothing
but its own slice and that slice's length, the function gives on any slice what it gives for those
examples in the whole batch. An op with no rule is gathered, so it counts as mixing.
"""

import contextlib
import dataclasses
import enum
import itertools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tfmulti.aliases import Function
from tfmulti.compat.state.variables import copies
from tfmulti.partition import effects, traced
from tfmulti.partition.effects import Effect
from tfmulti.partition.layouts import PARTIAL, REPLICATED, Division, NoRuleError, Site, Split, Value
from tfmulti.partition.mixing import sums
from tfmulti.partition.nodes import IMPOSSIBLE, Block, Builder, Mesh, Node, Tensor
from tfmulti.partition.propagation import Propagation
from tfmulti.partition.rules import RULES, random
from tfmulti.partition.rules.base import PartlyKnown, Rule
from tfmulti.partition.shapes.shape_tensors import ShapeTensors
from tfmulti.partition.shapes.sizes import Size

_MESH = Mesh(("CPU:0", "CPU:1"), "CPU:0")  # nothing runs on it
_SHAPE = "Shape entries"  # a node that only says what the entries of a shape depend on
# These pick or join the entries of a shape, and compute nothing.
_MOVES = (
    *("Cast", "ConcatV2", "ExpandDims", "GatherV2", "Identity", "Pack", "Reshape"),
    *("Slice", "Squeeze", "StridedSlice", "Unpack"),
)
_FILLS = ("BroadcastTo", "Fill", "Tile")


class Verdict(enum.Enum):
    """What a result depends on, if it mixes no examples."""

    PER_EXAMPLE = "its first axis has one entry for each example, made from that example alone"
    SEVERAL_PER_EXAMPLE = "likewise, with several entries for each example, one after another"
    SUMMED = "it is the sum of what each slice gives, as a weight's gradient is"
    SHARED = "it is the same for every batch"
    DRAWN = "it is drawn at random, once for the whole batch"


@dataclasses.dataclass(frozen=True)
class Mixing:
    """Why a result may be another on a slice than on the whole batch."""

    reason: str  # to follow a subject, as in "the map ..."
    op: str  # the name of the op at fault, or of the branch or loop that holds it
    only_moves: bool = False  # each entry is still made from one example


def examine(
    function: Function, other: "Function | None" = None, *, gradients: int = 0
) -> list[Verdict | Mixing]:
    """For each flat result of a function whose arguments all have the batch as their first axis.

    Args:
        function: A trace for a batch of any size, unless `other` is given.
        other: For code that needs its batch size as a number, a trace for another size than that
            of `function`. What differs between the two on a slice depends on that size.
        gradients: How many of the last results are gradients. Only those can be `SUMMED`.
    """
    proof = _Proof(None if other is None else function.inputs[0].shape[0])
    results = proof.results(function)
    first = len(results) - gradients
    found = [
        Verdict.SUMMED if index >= first and proof.is_sum(result) else proof.verdict(result)
        for index, result in enumerate(results)
    ]
    if other is None:
        return found
    second, verdicts = _Proof(other.inputs[0].shape[0]), []
    for result, twin, verdict in zip(results, second.results(other), found, strict=True):
        pairs = itertools.zip_longest(proof.steps(result), second.steps(twin), fillvalue=(None, ""))
        differs = next((name for (a, name), (b, _) in pairs if a != b), None)
        is_clear = differs is None or isinstance(verdict, Mixing)
        verdicts.append(verdict if is_clear else Mixing("depends on the batch size", differs or ""))
    return verdicts


class _Shapes(ShapeTensors):
    """Tells the entries of a shape apart, so that replacing the batch's size gets rid of it."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.unknown: dict[Tensor, list[Tensor]] = {}  # what a shape's unknown entries come from

    def spelled(
        self, like: Tensor, entries: Sequence[Size | None], more: Sequence[Tensor]
    ) -> Tensor:
        known = [self.scalar(entry) for entry in entries if entry is not None]
        return Tensor(like.node.block.add(_SHAPE, [*known, *more], [like.dtype]))

    def replace(
        self, vector: Tensor, entries: Sequence[Size | None], position: int, entry: Tensor
    ) -> Tensor:
        others = [*entries[:position], *entries[position + 1 :]]
        unknown = self.unknown.get(vector, [vector]) if None in others else []
        return self.spelled(vector, others, [entry, *unknown])


class _Proof(Propagation):
    """A propagation whose nodes are only ever read."""

    shapes: _Shapes

    def __init__(self, batch_size: int | None) -> None:
        builder = Builder(_MESH)
        super().__init__(builder, _Shapes(builder), split_lists=True, compiled=False)
        total, counts, count, start = (builder.root.argument(tf.int32) for _ in range(4))
        size = batch_size or self.shapes.measure(total, None, least=1)
        self._batch = Split(0, Division(size, total, counts, count, start))
        self.divisions = [self._batch.division]
        self._generators: set[Node] = set()
        # For the outputs and arguments of branches and loops, the tensors that they stand for.
        self._links: dict[Tensor, list[Tensor]] = {}

    def results(self, function: Function) -> list[Value]:
        count = len(function.inputs) - len(function.captured_inputs)
        variables = {id(copy.handle): copy for v in function.graph.variables for copy in copies(v)}
        arguments = [self._examples(operand) for operand in function.inputs[:count]]
        arguments += [self._captured(variables.get(id(t), t)) for t in function.captured_inputs]
        return self.run(traced.read(function), arguments, self.builder.root)

    def steps(self, result: Value) -> Iterator[tuple[object, str]]:
        """What a device does to get `result`, node by node, with the name of the op it is for."""
        for node, user in self._ancestors(result.tensor):
            values = [value.tolist() for value in node.values]
            yield (node.type, dict(node.attrs), values), user.name if user else ""

    def _examples(self, argument: tf.Tensor) -> Value:
        shape = [self._batch.period, *argument.shape[1:]]
        return self.value(self.builder.root.argument(argument.dtype), shape, layout=self._batch)

    def _captured(self, held: tf.Variable | tf.Tensor) -> Value:
        is_variable = isinstance(held, tf.Variable)
        tensor = self.builder.root.argument(tf.resource if is_variable else held.dtype)
        if is_variable and random.is_generator(held):
            self._generators.add(tensor.node)
        is_known = held.dtype not in (tf.resource, tf.variant) and held.shape.rank is not None
        return self.value(tensor, list(held.shape) if is_known else None)

    def verdict(self, result: Value) -> Verdict | Mixing:
        maker = result.origin.op if result.origin else result.tensor.node
        layout = result.layout
        tensor = (result if isinstance(layout, Split) else self.convert(result, REPLICATED)).tensor
        if found := self._mixing(tensor):
            return found
        if not isinstance(layout, Split):
            return Verdict.DRAWN if self._is_random(tensor) else Verdict.SHARED
        if layout.axis or (result.shape or ())[:1] != (layout.period,):
            reason = f"moves the examples along or off the first axis ({maker.type})"
            return Mixing(reason, maker.name, only_moves=True)
        return Verdict.PER_EXAMPLE if layout.inner == 1 else Verdict.SEVERAL_PER_EXAMPLE

    def is_sum(self, value: Value) -> bool:
        """Whether the batch's `value` is the sum of what the slices give."""
        if value.layout is PARTIAL and not self._mixing(value.tensor):
            return True
        site = value.origin
        if site is None or isinstance(value.layout, Split):
            return False
        return any(
            all(
                (sums.is_zero(site.op.inputs[index].op) or self.is_sum(each))
                if index in linear
                else self.verdict(each) is Verdict.SHARED
                for index, each in enumerate(site.inputs)
            )
            for linear in sums.linear_inputs(site.op)
        )

    def _outputs(self, site: Site) -> list[Value]:
        first = len(site.block.nodes)
        outputs = super()._outputs(site)
        for node in Block(nodes=site.block.nodes[first:]).walk():
            if node.bodies:
                self._link(node)
        if site.op.type in _MOVES:
            for value in outputs:
                self._tell_entries_apart(site, value)
        if site.op.type in _FILLS and outputs[0].layout is REPLICATED:
            return [self._split_again(site, outputs[0])]
        return outputs

    def _rule(self, site: Site) -> tuple[Rule | None, list[PartlyKnown]]:
        """With a seed that is new each time, a slice may draw other numbers than the batch."""
        rule, shapes = super()._rule(site)
        if site.op.type in random.STATELESS and self._is_random(random.seed_of(site).tensor):
            with contextlib.suppress(NoRuleError):
                return random.afresh(site), shapes
        return rule, shapes

    def _tell_entries_apart(self, site: Site, value: Value) -> None:
        if value.known is None or None not in value.known or value.layout is not REPLICATED:
            return
        unknown = [
            tensor
            for operand in site.inputs
            if operand.known is None or None in operand.known
            for tensor in self.shapes.unknown.get(operand.tensor, [operand.tensor])
        ]
        value.tensor = self.shapes.spelled(value.tensor, list(value.known.flat), unknown)
        self.shapes.unknown[value.tensor] = unknown

    def _link(self, node: Node) -> None:
        for index, output in enumerate(node.outputs):
            if node.type == "While":
                test, body = node.bodies
                self._links[output] = [node.inputs[index], body.results[index], *test.results]
                self._links |= {Tensor(body.arguments[index]): [output] for body in node.bodies}
            else:
                self._links[output] = [*node.inputs, *(b.results[index] for b in node.bodies)]

    def _ancestors(self, tensor: Tensor) -> Iterator[tuple[Node, Node | None]]:
        """The nodes that `tensor` is made from, each with the op outside any body that uses it."""
        waiting: list[tuple[Tensor, Node | None]] = [(tensor, None)]
        seen = {tensor}
        while waiting:
            tensor, user = waiting.pop()
            node = tensor.node
            user = node if node.name and node.type != "Const" and not node.block.depth else user
            yield node, user
            new = [
                operand for operand in self._links.get(tensor, node.inputs) if operand not in seen
            ]
            seen.update(new)
            waiting += [(operand, user) for operand in new]

    def _is_random(self, tensor: Tensor) -> bool:
        nodes = (node for node, _ in self._ancestors(tensor))
        return any(n in self._generators or effects.of(n.type) is Effect.DRAW for n in nodes)

    def _mixing(self, tensor: Tensor) -> Mixing | None:
        division, found = self._batch.division, []
        for node, user in self._ancestors(tensor):
            culprit = node.transfer.op if node.transfer and node.transfer.op else user
            kind = culprit.type if culprit else "its result"
            name = (user.name if user and node.block.depth else culprit.name) if culprit else ""
            if node.transfer and kind not in RULES and kind not in traced.CONTROL_FLOW:
                found.append((0, node.serial, f"uses an op that may mix examples ({kind})", name))
            elif node.transfer or node.type == IMPOSSIBLE:
                found.append((0, node.serial, f"mixes the examples of a batch ({kind})", name))
            elif node.type in effects.PYTHON or node.type.startswith("Iterator"):
                found.append(
                    (0, node.serial, f"may get another value for each slice ({kind})", name)
                )
            elif node in (division.start.node, division.counts.node):
                found.append((1, 0, f"depends on an example's place in the batch ({kind})", name))
            elif node is division.total.node:
                found.append((2, 0, f"depends on the batch size ({kind})", name))
        return Mixing(*min(found)[2:]) if found else None
