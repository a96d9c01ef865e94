"""Split a loop that has one pass for each example, as `tf.map_fn` makes it.

Each device makes the passes for its own examples. They need nothing of the other devices, so their
ops are copied as they are, and their branches may differ between the devices.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tfmulti.partition.effects import Effect
from tfmulti.partition.layouts import REPLICATED, Site, Split, Value, is_sharded
from tfmulti.partition.nesting import Inherited
from tfmulti.partition.nodes import Block, Builder, Node, Tensor
from tfmulti.partition.rules import random
from tfmulti.partition.rules.numbering import batch_of, scalar
from tfmulti.partition.rules.partitioning import Partitioning
from tfmulti.partition.shapes.sizes import Size
from tfmulti.partition.traced import Function, Op, Output

_HARMLESS = (Effect.NONE, Effect.CALL, Effect.CHECK, Effect.READ)


@dataclasses.dataclass(frozen=True)
class _Loop:
    """A loop whose passes know nothing of each other."""

    batch: Split
    counters: set[Output]  # the body's arguments that hold the number of the pass
    reads: dict[Op, Value]  # each of these ops takes the pass's own example of a batch
    writes: dict[Output, Op]  # by the body's argument: the op that puts a result into that list


class ExampleLoops:
    """Remembers the lists that such loops fill, for the ops that stack them."""

    def __init__(self, step: Partitioning) -> None:
        self._step = step
        self._stacked: dict[Value, Value] = {}

    def outputs(self, site: Site) -> list[Value] | None:
        """Those of such a loop or of stacking its results, and None for any other op."""
        op = site.op
        if op.type == "TensorListStack" and (own := self._stacked.get(site.inputs[0])):
            assert own.shape
            told = (op.shapes[0] if op.shapes else None) or own.shape
            shape = [size or has for size, has in zip(told[1:], own.shape[1:], strict=True)]
            return [self._step.value(own.tensor, [own.shape[0], *shape], layout=own.layout)]
        if not op.is_loop or not self._can_copy(site):
            return None
        loop = _recognized(site)
        return self._split(site, loop) if loop else None

    def _can_copy(self, site: Site) -> bool:
        mesh = self._step.builder.mesh
        streams = () if mesh.same_draws or len(mesh.axes) > 1 else random.STREAMS
        ops = [op for body in site.op.bodies for op in body.walk()]
        if any(isinstance(op, Inherited) for op in ops):
            return False
        return not any(is_sharded(value.layout) for value in site.inputs) and all(
            (op.effect in _HARMLESS or op.type in streams) and not op.compiled for op in ops
        )

    def _split(self, site: Site, loop: _Loop) -> list[Value]:
        step, body, batch = self._step, site.op.bodies[1], loop.batch
        op, constant, count = step.builder.op, step.builder.constant, batch.division.count
        block, test = Block(site.block.depth + 1, repeats=True), Block(site.block.depth + 1)
        dtypes = [write.inputs[2].dtype for write in loop.writes.values()]
        empty = [op("TensorListReserve", constant(-1), count, element_dtype=d) for d in dtypes]
        carried = [constant(0), *empty]
        number, *lists = (block.argument(value.dtype) for value in carried)
        tested, *_ = (test.argument(value.dtype) for value in carried)
        test.results = [op("Less", tested, count)]

        given = dict(zip(loop.writes, lists, strict=True))
        given |= dict.fromkeys(loop.counters, op("AddV2", number, batch.division.start))
        for argument, value in zip(body.arguments, site.inputs, strict=True):
            if argument not in given:
                given[argument] = step.convert(value, REPLICATED, site.op).tensor
        own = {write: {1: number} for write in loop.writes.values()}
        for read, examples in loop.reads.items():
            part = step.convert(examples, batch, site.op).tensor
            own[read] = {0: op("TensorListFromTensor", part, constant(-1)), 1: number}
        results = _copy(
            step.builder, body, [given[argument] for argument in body.arguments], block, own
        )
        block.results = [op("AddV2", number, constant(1))]
        block.results += [results[body.arguments.index(write)] for write in loop.writes]
        node = site.block.add(
            "While",
            carried,
            [value.dtype for value in carried],
            bodies=[test, block],
            attrs=_kept(site.op),
            local=True,
            **{**step.fields(site), "placed": True},
        )
        filled = dict(zip(loop.writes, node.outputs[1:], strict=True))
        outputs = list(site.inputs)
        for index, argument in enumerate(body.arguments):
            if argument in loop.counters:
                outputs[index] = Value(batch.division.total, ())
            elif argument in filled:
                outputs[index] = self._list(site, filled[argument], loop.writes[argument], batch)
        return outputs

    def _list(self, site: Site, own: Tensor, write: Op, batch: Split) -> Value:
        """The list of all examples, which is made only if an op does more than stack it."""
        step, item = self._step, _original(write.inputs[2])
        unknown = step.builder.constant(-1)
        tensor = step.builder.op("TensorListStack", own, unknown, element_dtype=item.dtype)
        shape = [batch.period, *(item.op.shapes[item.position] or ())]
        stacked = step.value(tensor, shape, layout=batch)
        whole = step.convert(stacked, REPLICATED, site.op).tensor
        made = Value(step.builder.op("TensorListFromTensor", whole, unknown), stacked.shape)
        self._stacked[made] = stacked
        return made


def _recognized(site: Site) -> _Loop | None:
    test, body = site.op.bodies
    given = dict(zip(body.arguments, site.inputs, strict=True))
    pairs = zip(body.arguments, map(_original, body.results), strict=True)
    moving = {old: new for old, new in pairs if old != new}
    counters = {old for old, new in moving.items() if _counts(given[old], old, new.op)}
    writes = {old: new.op for old, new in moving.items() if old not in counters}
    lists = {each: value.origin for each, value in given.items() if each not in moving}
    reads = {
        op: maker.inputs[0]
        for op in body.ops
        if op.type == "TensorListGetItem" and op.inputs[1] in counters
        if (maker := lists.get(op.inputs[0])) and maker.op.type == "TensorListFromTensor"
    }
    batch = next(filter(None, map(batch_of, reads.values())), None)
    if batch is None or any((read.shape or ())[:1] != (batch.period,) for read in reads.values()):
        return None
    for old, op in writes.items():
        if op.type != "TensorListSetItem" or op.inputs[0] != old or op.inputs[1] not in counters:
            return None
        item = _original(op.inputs[2])
        has_rank = item.op.shapes and item.op.shapes[item.position] is not None
        is_new = given[old].empty and given[old].shape == (batch.period,)
        if not (has_rank and is_new) or item.dtype == tf.variant:
            return None
    others = (op for op in body.ops if op.type != "Identity" and op not in writes.values())
    used = {_original(operand) for op in others for operand in op.inputs}
    if used & {*writes, *(moving[old] for old in writes)}:
        return None
    in_test = dict(zip(body.arguments, test.arguments, strict=True))
    limits = {in_test[each]: scalar(value) for each, value in given.items() if each not in moving}
    ends = _ends_at(
        test.results[0], batch.period, {in_test[counter] for counter in counters}, limits
    )
    return _Loop(batch, counters, reads, writes) if ends else None


def _original(tensor: Output) -> Output:
    return _original(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor


def _constant(tensor: Output) -> object:
    return tf.make_ndarray(tensor.op.attr("value")).tolist() if tensor.op.type == "Const" else None


def _counts(first: Value, counter: Output, op: Op) -> bool:
    adds_one = op.type == "AddV2" and op.inputs[0] == counter and _constant(op.inputs[1]) == 1
    return adds_one and scalar(first) == 0 and counter.dtype == tf.int32


def _ends_at(
    test: Output, size: Size, counters: set[Output], limits: Mapping[Output, Size | None]
) -> bool:
    op = _original(test).op
    if op.type == "LogicalAnd":
        return all(_ends_at(operand, size, counters, limits) for operand in op.inputs)
    if op.type != "Less" or op.inputs[0] not in counters:
        return False
    return size in (limits.get(op.inputs[1]), _constant(op.inputs[1]))


def _kept(op: Op) -> dict[str, tf.compat.v1.AttrValue]:
    return {name: value for name, value in op.attrs.items() if name == "parallel_iterations"}


def _copy(
    builder: Builder,
    function: Function,
    arguments: Sequence[Tensor],
    block: Block,
    replaced: Mapping[Op, Mapping[int, Tensor]],
) -> list[Tensor]:
    """Add a function's ops to `block`, with some inputs `replaced`, and return its results."""
    tensors = dict(zip(function.arguments, arguments, strict=True))
    nodes: dict[Op, Node] = {}
    for op in function.ops:
        inputs = [replaced.get(op, {}).get(i, tensors[each]) for i, each in enumerate(op.inputs)]
        if op.type == "Const":
            node = Node("Const", builder.root, [], op.dtypes, op.attrs, op.name)
            outputs = node.outputs
        elif op.bodies:
            node, outputs = _copy_control_flow(builder, op, inputs, block)
        else:
            node = block.add(op.type, inputs, op.dtypes, attrs=op.attrs, name=op.name)
            node.placed = all(operand.dtype != tf.resource for operand in inputs)
            node.on_host = op.on_cpu and node.placed
            outputs = node.outputs
            if op.type in random.STREAMS:
                random.reseed(node, op, builder.mesh)
        if op.type != "Const":
            node.after, nodes[op] = (
                [nodes[earlier] for earlier in op.after if earlier in nodes],
                node,
            )
        tensors.update(zip(op.outputs, outputs, strict=True))
    block.effects += [node for op, node in nodes.items() if op in function.effects]
    return [tensors[result] for result in function.results]


def _copy_control_flow(
    builder: Builder, op: Op, inputs: list[Tensor], block: Block
) -> tuple[Node, list[Tensor]]:
    blocks = [Block(block.depth + 1, repeats=True) for _ in op.bodies]
    kind = op.type.removeprefix("Stateless")
    if kind != "While":
        for branch, inner in zip(op.bodies, blocks, strict=True):
            inner.results = _copy(builder, branch, inputs[1:], inner, {})
        node = block.add(kind, inputs[:1], op.dtypes, bodies=blocks, name=op.name)
        return node, node.outputs
    body = op.bodies[1]
    moving = [i for i, result in enumerate(body.results) if result != body.arguments[i]]
    for function, inner in zip(op.bodies, blocks, strict=True):
        given = [inner.argument(t.dtype) if i in moving else t for i, t in enumerate(inputs)]
        results = _copy(builder, function, given, inner, {})
        inner.results = [results[i] for i in moving] if function is body else results
    carried = [inputs[i] for i in moving]
    dtypes = [value.dtype for value in carried]
    node = block.add(kind, carried, dtypes, bodies=blocks, name=op.name, attrs=_kept(op))
    moved = dict(zip(moving, node.outputs, strict=True))
    return node, [moved.get(i, each) for i, each in enumerate(inputs)]
