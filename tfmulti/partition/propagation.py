"""Give every tensor of the step a layout, op by op, and add the nodes that compute it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.partition import (
    control_flow,
    fences,
    iterators,
    nesting,
    partial_sums,
    resplitting,
    work,
    worker_values,
)
from tfmulti.partition.conversions import Converter
from tfmulti.partition.effects import Effect
from tfmulti.partition.layouts import (
    PARTIAL,
    PRIVATE,
    REPLICATED,
    Division,
    Layout,
    NoRuleError,
    Site,
    Split,
    UnsplittableError,
    Value,
    is_sharded,
)
from tfmulti.partition.nodes import Block, Builder, Node, Tensor
from tfmulti.partition.resplitting import Resplitter
from tfmulti.partition.rules import RULES, lists, numbering, random, strings
from tfmulti.partition.rules.base import Local, OpPlan, PartlyKnown, Rule
from tfmulti.partition.rules.example_loops import ExampleLoops
from tfmulti.partition.shapes import constants, inference, sizes
from tfmulti.partition.shapes.shape_tensors import ShapeTensors
from tfmulti.partition.shapes.sizes import Shape
from tfmulti.partition.sharding import in_place, variables
from tfmulti.partition.traced import (
    MAPS,
    SHAPE_READERS,
    SLICE_MEAN,
    SPARSE_GRADIENT,
    Function,
    Op,
    Output,
)

# What these make is split at once if its first axis is the batch, though nothing before it was.
_SOURCES = random.SHAPED | frozenset(strings.DENSIFYING.split())
_COPIES = frozenset({"AddN", "Identity", "StopGradient", "ZerosLike"})
# A workspace waits in these for the backward pass of a branch or a loop.
_CARRY_WORKSPACES = frozenset(
    {"Identity", "OptionalFromValue", "OptionalGetValue", "TensorListPopBack", "TensorListPushBack"}
)
_ON_LISTS = ("TensorList", "Optional", *_COPIES)


class Propagation:
    """One attempt to partition a step."""

    def __init__(
        self, builder: Builder, shapes: ShapeTensors, *, split_lists: bool, compiled: bool
    ) -> None:
        self.builder, self.shapes = builder, shapes
        self.convert = Converter(builder, shapes, self._redo)
        self.divisions: list[Division] = []
        self.shardings: dict[Shape | None, Split] = {}  # by the shapes of sharded variables
        self.mirrored: set[int] = set()  # the numbers of elements that only other variables have
        self.resplitter: Resplitter | None = None
        self.splits = True  # else every op runs whole
        self._split_lists, self._compiled = split_lists, compiled
        self._example_loops = ExampleLoops(self)
        self._has_gpus = any("GPU" in device for device in builder.mesh.devices)

    def run(
        self,
        function: Function,
        arguments: Sequence[Value],
        block: Block,
        waits: Sequence[Node] = (),
    ) -> list[Value]:
        """Add a function's ops to `block`, and return its results. Its effects follow `waits`."""
        values = dict(zip(function.arguments, arguments, strict=True))
        done: dict[Op, list[Node]] = {}
        for op in function.ops:
            after = [node for earlier in op.after for node in done[earlier]]
            after += waits if op.is_stateful else ()
            site = Site(
                op, [values[operand] for operand in op.inputs], block, list(dict.fromkeys(after))
            )
            first = len(block.nodes)
            if fences.is_zero(op):
                gradient = values[fences.gradient_reader(op).inputs[0]]
                outputs = [fences.fence(self.builder, site, gradient)]
            else:
                outputs = self._outputs(site)
            done[op] = [n for n in block.nodes[first:] if n.name == op.name][-1:] or site.after
            for position, value in enumerate(outputs):
                values[Output(op, position)] = value
                value.uses += function.uses.get(Output(op, position), 0)
        block.effects += [node for op in function.effects for node in done[op]]
        return [values[result] for result in function.results]

    def value(self, tensor: Tensor, shape: PartlyKnown, **fields: Any) -> Value:
        """A value, with a new symbol for each size that is not known."""

        def size(axis: int, given: sizes.Size | None) -> sizes.Size:
            if given is not None and given != sizes.UNKNOWN:
                return given
            return (
                sizes.UNKNOWN if tensor.dtype == tf.variant else self.shapes.measure(tensor, axis)
            )

        whole = None if shape is None else tuple(itertools.starmap(size, enumerate(shape)))
        node = tensor.node
        if whole is not None:
            node.elements = max(node.elements or 0, sizes.elements(whole))
        if tensor.dtype not in (tf.resource, tf.variant):
            is_open = whole is None or any(map(self.shapes.depends_on_data, whole))
            node.sized_by_data = node.sized_by_data or is_open
        return Value(tensor, whole, **fields)

    def _outputs(self, site: Site) -> list[Value]:
        op, inputs = site.op, site.inputs
        if self.splits and (picked := numbering.own_entries(self, site)):
            return [picked]
        if self.splits and not self._is_for_xla(op) and (own := self._example_loops.outputs(site)):
            return own
        if op.bodies:
            return control_flow.partition(self, site)
        if isinstance(op, nesting.Inherited):
            return [nesting.output(self.builder, self.convert, site)]
        if op.type in iterators.MARKS and self.resplitter:
            cutter = iterators.Cutter(self.builder, self.shapes, self.convert, self.resplitter)
            return cutter.outputs(site)
        if op.type == "Assert" and self._is_for_xla(op):
            return []  # as XLA does on one device
        if variables.are_used(site):
            return variables.outputs(self, site)
        mesh = self.builder.mesh
        if variables.is_look_up(site, in_place=mesh.in_place):
            return [variables.look_up(self, site)]
        if not mesh.is_outer and op.is_named(SPARSE_GRADIENT) and not is_sharded(inputs[0].layout):
            return [self.convert(inputs[0], REPLICATED, op, "sparse gradient")]
        if not mesh.is_outer and op.is_named(SLICE_MEAN):
            return [self._slice_mean(site)]
        if op.type in _COPIES and all(value.empty for value in inputs):
            return inputs[:1]
        if op.type == "Sum" and inputs[1].known is None and inputs[1].reduces_to is not None:
            # Its rank would be unknown, and a gradient only ever reshapes it.
            attrs = {**op.attrs, "keep_dims": functions.AttrValue(b=True)}
            site.op = dataclasses.replace(op, attrs=attrs, shapes=())

        known = constants.evaluate(site)
        made = [
            None if each is None or dtype == tf.variant else self.shapes.array(each, dtype)
            for each, dtype in zip(known, op.dtypes, strict=True)
        ]
        outputs = self.computed(site) if None in made or not made else [None] * len(made)
        values = []
        for index, (output, entries, tensor) in enumerate(zip(outputs, known, made, strict=True)):
            if tensor is not None and entries is not None:
                output = Value(tensor, entries.shape)
            assert output
            output.known = entries
            if op.type == "BroadcastGradientArgs":
                with contextlib.suppress(NoRuleError):
                    given = site.entries(index)
                    given[:0] = [1] * (len(site.entries(1 - index)) - len(given))
                    output.reduces_to = None if None in given else tuple(given)  # type: ignore[arg-type]
            values.append(output)
        return values

    def computed(self, site: Site) -> Sequence[Value]:
        """The outputs of an op that runs on the devices."""
        op, inputs = site.op, site.inputs
        if op.type == "Const":
            tensor = Tensor(Node("Const", self.builder.root, [], op.dtypes, op.attrs, op.name))
            return [Value(tensor, tuple(dim.size for dim in op.attr("value").tensor_shape.dim))]
        self._merge_partial_sums(site)
        rule, shapes = self._rule(site)
        if layouts := partial_sums.input_layouts(site):
            tensors = [
                self.convert(*pair, op).tensor for pair in zip(site.inputs, layouts, strict=True)
            ]
            outputs = self._values(site, self.add(site, tensors), shapes, PARTIAL)
            for value in outputs:
                is_of_examples = any(operand.whole_batch for operand in inputs)
                value.whole_batch = is_of_examples and len(value.shape or ()) > 1
            return outputs
        if op.type in SHAPE_READERS or op.type == "Assert":  # these can do with what a device has
            tensors = [value.tensor for value in inputs]
            if op.type == "Assert":
                tensors[0] = self.convert(inputs[0], REPLICATED, op).tensor
            else:
                for index, value in enumerate(inputs):
                    if isinstance(value.layout, Split) and value.dtype != tf.variant:
                        tensors[index] = self.convert(value, REPLICATED, op).tensor
            return self._values(site, self.add(site, tensors), shapes, REPLICATED)
        if op.type in _CARRY_WORKSPACES and any(value.layout is PRIVATE for value in inputs):
            held = [v if v.dtype != tf.variant else self.convert(v, PRIVATE) for v in inputs]
            return self._values(site, self.add(site, [v.tensor for v in held]), shapes, PRIVATE)

        splits = [(i, v.layout) for i, v in enumerate(inputs) if isinstance(v.layout, Split)]
        splits = [(i, split) for i, split in splits if not is_sharded(split)]
        splits.sort(key=lambda way: -sizes.elements(inputs[way[0]].shape))
        if op.type in random.STREAMS and (fresh := self._batch_split(shapes[0])):
            splits.append((len(inputs), fresh))
        ways = itertools.chain(splits, self._shardings(site, shapes), self._resplits(site))
        if rule and (plan := self._choose(site, rule, ways, shapes)):
            outputs = self._on_slices(site, rule, plan, shapes)
            goes_on = not (splits and is_sharded(plan.split))
            return outputs if goes_on else [self._split_again(site, v) for v in outputs]
        outputs = self.whole(site, shapes)
        if op.type in resplitting.SEGMENT_SUMS and outputs[0].shape in self.shardings:
            return [self.convert(outputs[0], self.shardings[outputs[0].shape], op)]
        if not splits and op.type not in _SOURCES:
            return outputs
        return [self._split_again(site, value) for value in outputs]

    def _choose(
        self, site: Site, rule: Rule, ways: Iterable[tuple[int, Split]], shapes: list[PartlyKnown]
    ) -> OpPlan | None:
        plans = filter(None, (self._plan(site, rule, *way) for way in ways))
        if self.builder.mesh.in_place:
            return in_place.cheapest(site, plans, shapes, self.mirrored)
        return next(plans, None)

    def _shardings(self, site: Site, shapes: list[PartlyKnown]) -> list[tuple[int, Split]]:
        """The ways to run an op on shards. A sum that is shaped like a variable is its gradient."""
        if self.builder.mesh.in_place:
            layouts = enumerate(value.layout for value in site.inputs)
            return [(i, s) for i, s in layouts if isinstance(s, Split) and is_sharded(s)]
        found = []
        for index, value in enumerate(site.inputs):
            split = self.shardings.get(value.shape) if value.layout is PARTIAL else value.layout
            if isinstance(split, Split) and is_sharded(split):
                found.append((index, split))
        found.sort(key=lambda way: -sizes.elements(site.inputs[way[0]].shape))
        # A weight is gathered before it is broadcast over the batch.
        most = max((sizes.elements(value.shape) for value in site.inputs), default=0)
        grows = any(sizes.elements(tuple(n or 1 for n in s or ())) > most for s in shapes)
        return [] if grows and site.op.type != "ConcatV2" else found

    def _resplits(self, site: Site) -> Iterable[tuple[int, Split]]:
        return self.resplitter.ways(site) if self.resplitter else ()

    def _plan(self, site: Site, rule: Rule, operand: int, split: Split) -> OpPlan | None:
        if is_sharded(split) and tf.string in (*site.op.dtypes, *(v.dtype for v in site.inputs)):
            return None
        try:
            plan = rule.plan(operand, split) if self.splits else None
            if plan is None or (PRIVATE in plan.outputs and not self._split_lists):
                return None
            return plan if resplitting.allows(site, plan) else None
        except NoRuleError:
            return None

    def _rule(self, site: Site) -> tuple[Rule | None, list[PartlyKnown]]:
        """The op's rule, and its outputs' shapes."""
        op, mesh = site.op, self.builder.mesh
        usable = op.type in RULES
        usable &= not (mesh.same_draws and op.type in random.STREAMS)
        # Devices that share a slice of the batch would each draw other numbers for it.
        usable &= not (len(mesh.axes) > 1 and op.effect is Effect.DRAW)
        if tf.variant in (*op.dtypes, *(value.dtype for value in site.inputs)):
            usable &= self._split_lists and op.type.startswith(_ON_LISTS)
        if usable:
            with contextlib.suppress(NoRuleError):
                # XLA pairs up the numbers of a normal draw in a way that depends on its shape.
                is_xla_normal = op.type == "StatelessRandomNormalV2" and self._is_for_xla(op)
                rule = random.sliced(site) if is_xla_normal else RULES[op.type](site)
                return rule, inference.output_shapes(site, rule.shapes())
        return None, inference.output_shapes(site, None)

    def _merge_partial_sums(self, site: Site) -> None:
        """Of several gradients of one weight, only the total need be all-reduced."""
        pending = [value for value in site.inputs if partial_sums.is_pending(value, site)]
        if (
            site.op.type == "AddN"
            and 1 < len(pending) < len(site.inputs)
            and not site.block.repeats
        ):
            total = self.builder.op("AddN", [value.tensor for value in pending])
            others = [value for value in site.inputs if value not in pending]
            site.inputs[:] = [Value(total, pending[0].shape, PARTIAL), *others]
            attrs = {**site.op.attrs, "N": functions.AttrValue(i=len(site.inputs))}
            site.op = dataclasses.replace(site.op, attrs=attrs)

    def _on_slices(
        self, site: Site, rule: Rule, plan: OpPlan, shapes: list[PartlyKnown]
    ) -> list[Value]:
        pairs = zip(site.inputs, plan.inputs, strict=True)
        tensors = [self.convert(value, layout, site.op).tensor for value, layout in pairs]
        for index, (position, size) in plan.entries.items():
            own = self.shapes.share(size, plan.split.division, tensors[index].dtype)
            tensors[index] = self.shapes.replace(tensors[index], site.entries(index), position, own)
        on_examples = 0 if is_sharded(plan.split) else work.of(site, shapes)
        fields = {**self.fields(site), "split_work": on_examples}
        outputs = rule.emit(Local(self.builder, self.shapes, site, plan, tensors, fields))
        values = [
            self.value(tensor, shape, layout=layout, origin=site)
            for tensor, shape, layout in zip(outputs, shapes, plan.outputs, strict=True)
        ]
        for value in values:
            value.is_weight = in_place.is_weight(site, value)
            if self.resplitter and value.layout is PARTIAL and not is_sharded(plan.split):
                value.whole_batch = self.resplitter.sums_to_examples(value)
        return values

    def whole(self, site: Site, shapes: list[PartlyKnown]) -> list[Value]:
        """Run an op on all of each input."""
        op = site.op
        inputs = [self.convert(value, REPLICATED, op) for value in site.inputs]
        node = self._add(site, [value.tensor for value in inputs])
        resources = [value for value in inputs if value.dtype == tf.resource]
        # Each device updates its own copies of the variables. Every other effect happens once.
        has_effect = op.effect not in (Effect.NONE, Effect.CHECK)
        node.once = any(value.shared for value in resources) or (has_effect and not resources)
        # All devices would leave text to the same CPU.
        node.once |= not resources and tf.string in (*op.dtypes, *(v.dtype for v in inputs))
        if node.once and op.is_stateful and not all(value.shared for value in resources):
            raise UnsplittableError(f"{op.name} uses variables with one copy and with several")
        outputs = self._values(site, node.outputs, shapes, REPLICATED)
        if self.resplitter and any(map(self.resplitter.holds_examples, inputs)):
            if self.resplitter.is_work(site, outputs):
                node.whole_work = work.of(site, shapes)
            for value in outputs:
                value.whole_batch = value.shape != () and value.dtype != tf.resource
        if op.type in lists.EMPTY and self._split_lists:
            outputs[0].empty = True
            outputs[0].shape = lists.reserved(site)
        is_own = node.once and (not resources or op.type.startswith("Iterator"))
        if worker_values.is_data(site) or (op.is_stateful and is_own):
            worker_values.agree(self.builder, site, outputs)
        elif not op.is_stateful:
            site.whole = outputs
        return outputs

    def _split_again(self, site: Site, value: Value) -> Value:
        """After an op that ran whole, go on with slices if its output has the batch's axis."""
        if not self.splits or value.shape is None or value.dtype in (tf.resource, tf.variant):
            return value
        for operand in site.inputs:
            split = operand.layout
            if not (isinstance(split, Split) and operand.shape and split.fits(value.shape)):
                continue
            if operand.shape[split.axis] == value.shape[split.axis] and not is_sharded(split):
                return self.convert(value, split, site.op)
        fresh = self._batch_split(value.shape)
        return self.convert(value, fresh, site.op) if fresh else value

    def _batch_split(self, shape: PartlyKnown) -> Split | None:
        """The layout for a tensor whose first axis is as long as a batch."""
        return next((Split(0, d) for d in self.divisions if shape and shape[0] == d.size), None)

    def _redo(self, value: Value, split: Split) -> None:
        """Make a replicated value split from the start, and not whole and then sliced."""
        site = value.origin
        if site and in_place.may_be_gradient(value, split, self.shardings, self.builder.mesh):
            self._split_otherwise(site, value, split)
        if site is None or value.empty or value not in site.whole:
            return
        rule = self._rule(site)[0]
        plan = rule and self._plan(site, rule, len(site.inputs) + site.whole.index(value), split)
        if rule and plan:
            shapes: list[PartlyKnown] = [whole.shape for whole in site.whole]
            for whole, part in zip(
                site.whole, self._on_slices(site, rule, plan, shapes), strict=True
            ):
                part.converted, part.known = whole.converted, whole.known
                whole.converted.setdefault(REPLICATED, whole)
                whole.converted.setdefault(part.layout, part)

    def _split_otherwise(self, site: Site, value: Value, split: Split) -> None:
        """Make a weight's gradient again as the weight is split, and gather activations for it."""
        rule = self._rule(site)[0]
        plan = rule and self._plan(site, rule, len(site.inputs), split)
        is_new = split != value.layout and split not in value.converted
        if rule and plan and is_new and site.inputs and in_place.moves_no_weight(site, plan):
            terms, wanted = site.inputs[0], plan.inputs[0]
            if in_place.sums_products(site) and terms.origin and isinstance(wanted, Split):
                self._split_otherwise(terms.origin, terms, wanted)
            [part] = self._on_slices(site, rule, plan, [value.shape])
            part.converted = value.converted
            value.converted.update({value.layout: value, part.layout: part})

    def _slice_mean(self, site: Site) -> Value:
        [value], op = site.inputs, self.builder.op
        layout = value.layout
        if not isinstance(layout, Split) or layout.axis or is_sharded(layout):
            split = self._batch_split(value.shape)
            value = self.convert(value, split or REPLICATED, site.op)
        mean = op("Mean", value.tensor, self.builder.constant(0), keep_dims=True)
        return Value(op("BroadcastTo", mean, op("Shape", value.tensor)), value.shape, value.layout)

    def fields(self, site: Site) -> dict[str, Any]:
        """What a node takes over from the op that it stands for."""
        op = site.op
        return {
            "name": op.name,
            "after": list(site.after),
            "compiled": op.compiled or (self._is_for_xla(op) and op.type in random.STATELESS),
            "on_host": op.on_cpu
            and self._has_gpus
            and all(v.dtype != tf.resource for v in site.inputs),
            "placed": not any(value.shared for value in site.inputs),
        }

    def _is_for_xla(self, op: Op) -> bool:
        return op.compiled or (self._compiled and MAPS not in op.name)

    def add(self, site: Site, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Add the op as it is, for each device's own inputs."""
        return self._add(site, tensors).outputs

    def _add(self, site: Site, tensors: Sequence[Tensor]) -> Node:
        op = site.op
        return site.block.add(op.type, tensors, op.dtypes, attrs=op.attrs, **self.fields(site))

    def _values(
        self, site: Site, tensors: Sequence[Tensor], shapes: list[PartlyKnown], layout: Layout
    ) -> list[Value]:
        return [
            self.value(
                t, shape, layout=layout, origin=site, shared=t.dtype == tf.resource and t.node.once
            )
            for t, shape in zip(tensors, shapes, strict=True)
        ]
