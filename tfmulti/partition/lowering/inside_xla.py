"""Leave a step's collectives inside XLA, so that each device makes one call for all its work."""

import tensorflow as tf

from tfmulti.compat.graph.functions import AttrValue
from tfmulti.devices.xla.team import OutsideError
from tfmulti.partition import effects
from tfmulti.partition.effects import Effect
from tfmulti.partition.lowering import collectives, identical
from tfmulti.partition.lowering.collectives import COLLECTIVES, SUMS, communicates
from tfmulti.partition.lowering.stretches import STRETCH
from tfmulti.partition.nodes import ALL_REDUCE, BARRIER, FENCE, Block, Builder, Node, Tensor, needs
from tfmulti.partition.traced import SHAPE_READERS

CALL = "tfmulti_program"  # the name of that call

_HARMLESS = (Effect.NONE, Effect.CALL, Effect.READ, Effect.CHECK)


def gains(step: Block) -> bool:
    """Whether a step that is not yet scheduled has more collectives than its gradients' buckets."""
    behind_a_sum: set[Node] = set()
    for node in step.nodes:
        if node.cut or any(inner.transfer for inner in node.nested):
            return True
        follows = not behind_a_sum.isdisjoint(needs(node))
        if follows and node.type == ALL_REDUCE:
            return True
        if follows or node.type == ALL_REDUCE:
            behind_a_sum.add(node)
    return False


def name_the_group(builder: Builder, step: Block) -> None:
    """TensorFlow tells XLA of the other devices only if the function has an all-reduce."""
    if not any(node.type == SUMS for node in step.nodes):
        last = next(filter(communicates, reversed(step.nodes)), None)
        collectives.issue(builder, SUMS, builder.constant([0], tf.float32), 1, last)


def finish(step: Block) -> None:
    """Find the stretch that has the collectives, and fix their order. Or raise `OutsideError`."""
    call, *others = filter(communicates, step.nodes)
    if others or call.type != STRETCH:
        earlier = _ancestors(step, (others or [call])[-1])
        between = (n for n in reversed(step.nodes) if n in earlier and n.type != STRETCH)
        cause = next((n for n in (*others, call, *between) if n.type != STRETCH), call)
        raise OutsideError(f"{_name(cause)} cannot be compiled with them")
    for node in _ancestors(step, call):  # these run before it is known whether the call can
        for nested in (node, *node.nested):
            if effects.of(nested.type) not in _HARMLESS:
                raise OutsideError(f"{_name(nested)} has an effect outside XLA before them")
    for node in call.bodies[0].walk():
        if effects.of(node.type) is Effect.DRAW:
            raise OutsideError(f"{_name(node)} takes no seed, and would draw alike on all GPUs")
        if any(map(identical.differs, node.inputs)):
            raise OutsideError(f"{_name(node)} is not the same op on all GPUs")
    call.name = CALL
    _chain(call.bodies[0])


def _name(node: Node) -> str:
    return "tf.recompute_grad" if node.name == FENCE else f"the op {node.name or node.type}"


def _ancestors(block: Block, last: Node) -> set[Node]:
    found = set(needs(last))
    for node in reversed(block.nodes):
        if node in found:
            found.update(needs(node))
    return found


def _chain(block: Block) -> None:
    """XLA follows only data, so what a collective must wait for passes a barrier with its input.

    Otherwise XLA would join the buckets into one, and gather all sharded weights at the start.
    """
    nodes, block.nodes = block.nodes, []
    last: Node | None = None
    behind: set[Node] = set()  # the nodes that take data from `last`
    for node in nodes:
        for body in node.bodies:
            _chain(body)
        if node.type in COLLECTIVES and not node.inputs[0].node.values:
            awaited = [n for n in node.after if n.type not in COLLECTIVES and not n.bodies]
            awaited += [last] if last and node.inputs[0].node not in behind else []
            given = [t for n in awaited for t in n.outputs[:1] if t.dtype.is_floating]
            if given:
                given.insert(0, node.inputs[0])
                types = AttrValue(list={"type": [t.dtype.as_datatype_enum for t in given]})
                barrier = block.add(BARRIER, given, (t.dtype for t in given), attrs={"T": types})
                node.inputs = [Tensor(barrier), *node.inputs[1:]]
            last, behind = node, {node}
        elif node.type not in SHAPE_READERS and any(t.node in behind for t in node.inputs):
            behind.add(node)
        block.nodes.append(node)
