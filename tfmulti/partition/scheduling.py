"""Drop the nodes that nothing needs, and put the all-reduces into as few collectives as can be."""

import collections
import heapq
import math

from tfmulti.partition import collectives
from tfmulti.partition.layouts import UnsplittableError
from tfmulti.partition.nodes import ALL_REDUCE, IMPOSSIBLE, Block, Builder, Node, needs

# Large enough to fill the links, small enough that reducing starts during the backward pass.
BUCKET_BYTES = 32 << 20


def prune(block: Block) -> None:
    """Keep what the results and effects depend on."""
    live = {*block.effects, *(tensor.node for tensor in block.results)}
    waiting = list(live)
    while waiting:
        node = waiting.pop()
        if node.block is not block:
            continue
        if node.type == IMPOSSIBLE:
            raise UnsplittableError
        for body in node.bodies:
            prune(body)
        new = set(needs(node)) - live
        live |= new
        waiting += new
    block.nodes = [node for node in block.nodes if node in live]
    block.effects = [node for node in dict.fromkeys(block.effects) if node.block is block]


def schedule(builder: Builder, block: Block) -> None:
    """Order the nodes, and give the all-reduces their collectives.

    A sum that a later sum waits for, as in batch norm, goes once nothing else can run. The others,
    which are gradients and metrics, go when they fill a bucket and at the end.
    """
    for node in [node for node in block.nodes if node.bodies]:
        for body in node.bodies:
            schedule(builder, body)
        inside = [inner for body in node.bodies for inner in body.nodes]
        node.spans = any(n.once or n.across or n.spans or _communicates(n) for n in inside)

    nodes, block.nodes = block.nodes, []
    users: dict[Node, list[Node]] = {node: [] for node in nodes}
    missing: collections.Counter[Node] = collections.Counter()
    for node in nodes:
        for earlier in set(needs(node)) & users.keys():
            users[earlier].append(node)
            missing[node] += 1
    meetings = [node for node in nodes if _communicates(node)]
    awaited = _closure(meetings, {node: needs(node) for node in nodes})
    limit = _bucket_bytes(builder, [node for node in meetings if node not in awaited])
    # Counters and seeds would move on before the rest of the step has had its chance to fail.
    held = {n for n in block.effects if n.type.startswith("Assign")} - awaited
    held -= _closure(meetings, users)

    ready = [(node.serial, node) for node in nodes if not missing[node]]
    heapq.heapify(ready)
    urgent: list[Node] = []
    bucket: list[Node] = []
    delayed: list[Node] = []
    last: Node | None = None
    left = len(meetings)

    def finish(done: list[Node]) -> None:
        for user in (user for node in done for user in users[node]):
            missing[user] -= 1
            if not missing[user]:
                heapq.heappush(ready, (user.serial, user))
        done.clear()

    def flush(sums: list[Node]) -> None:
        nonlocal last, left
        # Workers may first ask for the sums in different orders, as when only the chief logs one.
        sums.sort(key=lambda node: (node.inputs[0].node.serial, node.inputs[0].position))
        last, left = collectives.lower(builder, sums, last), left - len(sums)
        finish(sums)

    while ready or urgent or bucket or delayed:
        if not ready:
            if urgent or bucket:
                flush(urgent or bucket)
            else:
                ready, delayed = sorted((node.serial, node) for node in delayed), []
            continue
        node = heapq.heappop(ready)[1]
        if node.type == ALL_REDUCE:
            (urgent if node in awaited else bucket).append(node)
            if node not in awaited and sum(map(collectives.size_of, bucket)) >= limit:
                flush(bucket)
        elif node in held and left:
            delayed.append(node)
        else:
            if last and (node in held or _communicates(node)):
                node.after.append(last)
            if _communicates(node):
                last, left = node, left - 1
            block.nodes.append(node)
            finish([node])


def _communicates(node: Node) -> bool:
    if node.bodies:
        return any(_communicates(inner) for body in node.bodies for inner in body.nodes)
    return node.type in (ALL_REDUCE, collectives.COLLECTIVE)


def _closure(start: list[Node], edges: dict[Node, list[Node]]) -> set[Node]:
    """The nodes that one or more edges lead to from `start`."""
    found: set[Node] = set()
    waiting = list(start)
    while waiting:
        new = set(edges.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found


def _bucket_bytes(builder: Builder, sums: list[Node]) -> int:
    if not builder.mesh.packs:
        return BUCKET_BYTES
    total = sum(collectives.size_of(node) for node in sums if node.type == ALL_REDUCE)
    return max(1, math.ceil(total / builder.mesh.packs))
