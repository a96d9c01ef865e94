"""Give XLA the stretches between a device's collectives, each as one function.

Unlike the clusters that TensorFlow would find, such functions update variables in place.
"""

import collections
import dataclasses

import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.partition.lowering import loop_variables, tensor_lists
from tfmulti.partition.lowering.collectives import COLLECTIVES, GATHERS
from tfmulti.partition.lowering.recomputation import Place, recompute
from tfmulti.partition.lowering.scheduling import prune
from tfmulti.partition.nodes import (
    ARGUMENT,
    FENCE,
    Block,
    Node,
    Tensor,
    captures,
    needed_everywhere,
    needs,
)
from tfmulti.partition.rules import random
from tfmulti.partition.traced import MAPS

STRETCH = "StatefulPartitionedCall"

_ON_VARIABLES = ("ReadVariableOp", "AssignVariableOp", "AssignAddVariableOp")


def compile_stretches(block: Block, *, everything: bool, collectives: bool = False) -> None:
    """With `everything`, all that XLA can take; else the ops of the user's own XLA functions.

    With `collectives`, those are compiled too, and end no stretch.
    """
    _compile(block, _sized_by_data(block), everything, frozenset() if collectives else COLLECTIVES)


def _compile(block: Block, unsized: set[Node], everything: bool, borders: frozenset[str]) -> None:
    chosen = {node for node in block.nodes if _is_compiled(node, unsized, everything, borders)}
    if everything and block.repeats:
        chosen -= loop_variables.left_out(block)
    last = _first_devices_own(block) if everything and not block.depth else set()
    chosen |= set(filter(_uses_own_variable, last)) - unsized
    maps = of_maps(block)
    chosen -= maps
    rest = dataclasses.replace(block, nodes=[node for node in block.nodes if node not in maps])
    if with_lists := tensor_lists.users(rest):
        fits = everything and with_lists <= chosen and tensor_lists.have_fixed_shapes(rest)
        if not (fits and tensor_lists.stay_within(rest, _places(block, chosen, last, borders))):
            chosen -= with_lists
    for node in block.nodes:
        for body in node.bodies if node not in chosen else ():
            is_pass = (
                everything and loop_variables.is_compiled_in_parts(node) and body is node.bodies[1]
            )
            _compile(body, unsized, is_pass, COLLECTIVES)
    if not chosen:
        return
    groups = collections.defaultdict(list)
    places = _places(block, chosen, last, borders)
    recompute(block, places, chosen)
    prune(block)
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
        call.once = not last.isdisjoint(body.nodes)
        for node in body.nodes:
            node.block, calls[node] = body, call
    _connect(block, calls)


def of_maps(block: Block) -> set[Node]:
    """The nodes of a dataset's maps, with those that partitioning has added for them."""
    found = {node for node in block.nodes if MAPS in node.name}
    for node in reversed(block.nodes):
        if node in found:
            found.update(tensor.node for tensor in (*node.inputs, *captures(node)))
    return found


def _sized_by_data(block: Block) -> set[Node]:
    """The nodes that take or give a tensor whose size depends on the data.

    XLA pads such a tensor within one function. Between two it would need its size to compile.
    """
    making: set[Node] = set()
    found: set[Node] = set()
    for node in block.walk():
        takes = any(tensor.node in making for tensor in node.inputs)
        if takes if node.sized_by_data is None else node.sized_by_data:
            making.add(node)
        if takes or node in making:
            found.add(node)
        making.update(
            argument
            for body in node.bodies
            for argument in body.arguments
            if argument.sized_by_data
        )
    return found


def _is_compiled(node: Node, unsized: set[Node], everything: bool, borders: frozenset[str]) -> bool:
    if node in unsized and node.type not in random.STATELESS:  # XLA draws numbers of its own
        return False
    if not (everything or node.compiled) or node.type in borders or not node.placed:
        return False
    if node.once or node.across or node.spans or node.on_host:
        return False
    if node.name == FENCE or node.type == "VarHandleOp":
        return False
    if any(t.dtype == tf.string for t in (*node.inputs, *captures(node), *node.outputs)):
        return False
    if node.bodies:
        inside = (inner for body in node.bodies for inner in body.nodes)
        return all(_is_compiled(inner, unsized, True, borders) for inner in inside)
    return node.compiled or node.type in COLLECTIVES or functions.has_xla_kernel(node.type)


def _first_devices_own(block: Block) -> set[Node]:
    """The nodes that only the metrics and results need.

    They get a stretch of their own. In the first device's others they would change how XLA rounds,
    and its copies of the weights would drift from the rest.
    """
    everywhere, awaited = needed_everywhere(block, ()), set[Node]()
    for node in reversed(block.nodes):
        if node in awaited or node.spans or (node in everywhere and not node.once):
            awaited.update([node, *needs(node)])
    return set(block.nodes) - awaited


def _uses_own_variable(node: Node) -> bool:
    """Whether it reads or writes a variable whose only copy is on the first device."""
    variable = node.inputs[0].node if node.type in _ON_VARIABLES else None
    return variable is not None and variable.type == ARGUMENT and variable.placed


def _places(
    block: Block, chosen: set[Node], last: set[Node], borders: frozenset[str]
) -> dict[Node, Place]:
    """Each node goes where the scheduler put it, except that updates wait for the last bucket.

    A stretch starts only when it has all its inputs. With an update in it, the rest of the backward
    pass would wait for a bucket, and not run beside it.
    """
    collectives = [node for node in block.nodes if node.type in borders]
    awaited: set[Node] = set()  # by a later collective, for more than its turn
    for node in reversed(block.nodes):
        if node.type in borders:
            awaited.update(tensor.node for tensor in node.inputs)
            awaited.update(before for before in node.after if before.type not in COLLECTIVES)
        elif node in awaited:
            awaited.update(needs(node))
    late = {node for node in collectives if node.type != GATHERS} - awaited
    places: dict[Node, Place] = {}
    begun = 0
    for node in block.nodes:
        if node.type in borders:
            begun += 1
        phase, earlier = begun, needs(node)
        if node in last:
            phase = len(collectives) + 1
        elif node.type not in borders and node not in awaited and late.intersection(earlier):
            phase = len(collectives)
            late.add(node)
        turn = max((places[n][1] for n in earlier if places.get(n, (-1,))[0] == phase), default=0)
        fits = (turn % 2 == 1) == (node in chosen)  # compiled nodes take the odd turns
        places[node] = (phase, turn if fits else turn + 1)
    _postpone_idle(block, chosen, places, len(collectives))
    return places


def _postpone_idle(
    block: Block, chosen: set[Node], places: dict[Node, Place], last_shared: int
) -> None:
    """What depends on variables and constants alone can wait for its first user.

    But the phase after `last_shared` runs on the first device only.
    """
    users = collections.defaultdict(list)
    busy: set[Node] = set()
    for node in block.nodes:
        earlier = needs(node)
        for before in earlier:
            users[before].append(node)
        given = (n for n in earlier if n.type == ARGUMENT and n.dtypes != [tf.resource])
        if node not in chosen or any(given) or busy.intersection(earlier):
            busy.add(node)
    for node in reversed(block.nodes):
        if node not in busy and users[node]:
            phase, turn = min(places[user] for user in users[node])
            if turn and (phase <= last_shared or places[node][0] == phase):
                places[node] = (phase, turn if turn % 2 else turn - 1)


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
