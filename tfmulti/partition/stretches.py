"""Give XLA the stretches between a device's collectives, each as one function.

Unlike the clusters that TensorFlow would find, such functions update variables in place.
"""

import collections

import tensorflow as tf

from tfmulti.compat import functions
from tfmulti.partition.collectives import COLLECTIVE
from tfmulti.partition.nodes import Block, Node, Tensor, captures, needs

STRETCH = "StatefulPartitionedCall"

_Place = tuple[int, int]  # the collectives before a node, and its turn; odd turns are compiled


def compile_stretches(block: Block, *, everything: bool) -> None:
    """With `everything`, all that XLA can take; else the ops of the user's own XLA functions."""
    chosen = {node for node in block.nodes if _is_compiled(node, everything)}
    for node in block.nodes:
        for body in node.bodies if node not in chosen else ():
            compile_stretches(body, everything=False)
    if not chosen:
        return
    groups = collections.defaultdict(list)
    places = _places(block, chosen)
    for node in block.nodes:
        groups[places[node]].append(node)

    block.nodes = []
    calls: dict[Node, Node] = {}  # for each compiled node, the call that runs it
    for place in sorted(groups):
        if place[1] % 2 == 0:
            block.nodes += groups[place]
            continue
        body = Block(block.depth + 1, groups[place])
        call = block.add(STRETCH, [], [], bodies=[body], name="compiled")
        for node in body.nodes:
            node.block, calls[node] = body, call
    _connect(block, calls)


def _is_compiled(node: Node, everything: bool) -> bool:
    if not (everything or node.compiled) or node.type == COLLECTIVE or not node.placed:
        return False
    if node.once or node.across or node.spans or node.on_host:
        return False
    if {tf.string, tf.variant} & {
        *node.dtypes,
        *(t.dtype for t in (*node.inputs, *captures(node))),
    }:
        return False
    if node.bodies:
        return all(_is_compiled(n, True) for body in node.bodies for n in body.nodes)
    return node.compiled or functions.has_xla_kernel(node.type)


def _places(block: Block, chosen: set[Node]) -> dict[Node, _Place]:
    places: dict[Node, _Place] = {}
    users = collections.defaultdict(list)
    busy: set[Node] = set()  # the nodes that depend on more than variables and constants
    phase = 0
    for node in block.nodes:
        phase += node.type == COLLECTIVE
        earlier = needs(node)
        turn = max((places[n][1] for n in earlier if places.get(n, (-1,))[0] == phase), default=0)
        places[node] = (phase, turn + (turn % 2 != (node in chosen)))
        for each in earlier:
            users[each].append(node)
        given = (n for n in earlier if n.type == "Argument" and n.dtypes != [tf.resource])
        if node not in chosen or any(given) or busy.intersection(earlier):
            busy.add(node)
    # Reading or casting a weight can wait for its first user, and then takes no memory till then.
    for node in reversed(block.nodes):
        if node not in busy and users[node]:
            phase, turn = min(places[user] for user in users[node])
            if turn % 2 or turn:
                places[node] = (phase, turn - (turn % 2 == 0))
    return places


def _connect(block: Block, calls: dict[Node, Node]) -> None:
    """Lead every edge that crosses the border of a stretch through its call."""
    leaving: dict[Tensor, Tensor] = {}

    def outside(tensor: Tensor, home: Node | None) -> Tensor:
        call = calls.get(tensor.node)
        if call is None or call is home:
            return tensor
        if tensor not in leaving:
            leaving[tensor] = Tensor(call, len(call.dtypes))
            call.bodies[0].results.append(tensor)
            call.dtypes.append(tensor.dtype)
        return leaving[tensor]

    def redirect(node: Node, home: Node | None) -> None:
        node.inputs = [outside(tensor, home) for tensor in node.inputs]
        for body in node.bodies:
            body.results = [outside(tensor, home) for tensor in body.results]
            for inner in body.nodes:
                redirect(inner, home)

    stretches = set(calls.values())
    for node in [*calls, *(node for node in block.nodes if node not in stretches)]:
        home = calls.get(node)
        redirect(node, home)
        crossing = [n for n in node.after if home is None or calls.get(n) is not home]
        node.after = [n for n in node.after if n not in crossing]
        (home or node).after += dict.fromkeys(calls.get(n, n) for n in crossing)
    for node in block.effects:
        if node in calls:
            node.block.effects.append(node)
    block.effects = list(dict.fromkeys(calls.get(node, node) for node in block.effects))
    block.results = [outside(tensor, None) for tensor in block.results]
