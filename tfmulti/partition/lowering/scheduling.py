"""Drop the nodes that nothing needs, and put the all-reduces into as few collectives as can be."""

import heapq
import math
from collections.abc import Collection, Mapping

from tfmulti.partition.layouts import UnsplittableError
from tfmulti.partition.lowering import collectives
from tfmulti.partition.lowering.collectives import communicates
from tfmulti.partition.nodes import (
    ALL_GATHER,
    ALL_REDUCE,
    IMPOSSIBLE,
    REDUCE_SCATTER,
    Block,
    Builder,
    Node,
    needs,
)
from tfmulti.partition.sharding import prefetching, transfers

# Large enough to fill the links, small enough that reducing starts during the backward pass.
BUCKET_BYTES = 32 << 20
_SUMS = (ALL_REDUCE, REDUCE_SCATTER)


def prune(block: Block) -> None:
    """Keep what the results and effects depend on."""
    live = {*block.effects, *(tensor.node for tensor in block.results)}
    waiting = list(live)
    while waiting:
        node = waiting.pop()
        if node.block is not block:
            continue
        if node.type == IMPOSSIBLE:
            raise UnsplittableError("an op needs all of a tensor list or a workspace")
        for body in node.bodies:
            prune(body)
        new = set(needs(node)) - live
        live |= new
        waiting += new
    block.nodes = [node for node in block.nodes if node in live]
    block.effects = [node for node in dict.fromkeys(block.effects) if node.block is block]


def schedule(builder: Builder, block: Block) -> None:
    """Order the nodes, also of the blocks inside, and give the all-reduces their collectives."""
    for node in [node for node in block.nodes if node.bodies]:
        for body in node.bodies:
            schedule(builder, body)
        inside = [inner for body in node.bodies for inner in body.nodes]
        node.spans = any(n.once or n.across or n.spans for n in inside)
        node.spans |= not builder.mesh.xla_order and any(map(communicates, inside))
        if communicates(node):  # or TensorFlow may prune the collectives of some devices only
            block.effects.append(node)
    _Scheduler(builder, block).run()


class _Scheduler:
    """Takes the nodes in the order of the trace, as far as their inputs are there.

    A sum that a later sum waits for, as in batch norm, goes once nothing else can run. The others,
    which are gradients and metrics, go when they fill a bucket and at the end. So do the
    reduce-scatters of gradients, and the all-gathers of updates to whole variables.
    """

    def __init__(self, builder: Builder, block: Block) -> None:
        self._builder, self._block = builder, block
        nodes, block.nodes = block.nodes, []
        self._users: dict[Node, list[Node]] = {node: [] for node in nodes}
        earlier = {node: self._users.keys() & needs(node) for node in nodes}
        for node in nodes:
            for needed in earlier[node]:
                self._users[needed].append(node)
        self._missing = {node: len(earlier[node]) for node in nodes}
        self._updates = {
            node for node in nodes if node.type == ALL_GATHER and _are_writes(self._users[node])
        }
        meetings = [node for node in nodes if communicates(node) or node in self._updates]
        self._left = len(meetings)
        self._awaited = _closure(meetings, earlier)
        self._limit = _bucket_bytes(builder, [n for n in meetings if n not in self._awaited])
        # Counters and seeds would move on before the rest of the step has had its chance to fail.
        writes = {node for node in block.effects if node.type.startswith("Assign")}
        self._held = writes - self._awaited - _closure(meetings, self._users)
        self._ranks = None
        if builder.mesh.all_reduce != "one_device" and any(node.cut for node in nodes):
            self._ranks = transfers.find_ranks(builder, block)
        self._last = self._ranks.collective if self._ranks else None  # that communicates
        self._scattering: list[transfers.Bucket] = []
        self._scattered: list[Node] = []  # the end of each of those buckets
        self._ready: list[tuple[bool, int, Node]] = []
        for node in nodes:
            self._offer(node)

    def run(self) -> None:
        urgent: list[Node] = []
        bucket: list[Node] = []
        delayed: list[Node] = []
        shards: dict[str, list[Node]] = {REDUCE_SCATTER: [], ALL_GATHER: []}
        while True:
            if not self._ready:
                if urgent:
                    self._flush(urgent)
                elif waiting := shards[REDUCE_SCATTER] or shards[ALL_GATHER]:
                    self._transfer(waiting)
                elif self._scattering:
                    self._receive()
                elif bucket:
                    self._flush(bucket)
                elif delayed:
                    self._append(delayed.pop(0))
                else:
                    break
                continue
            node = heapq.heappop(self._ready)[-1]
            if node.type == ALL_REDUCE:
                (urgent if node in self._awaited else bucket).append(node)
                if sum(map(collectives.size_of, bucket)) >= self._limit:
                    self._flush(bucket)
            elif node.type == REDUCE_SCATTER or node in self._updates:
                shards[node.type].append(node)
                if sum(map(transfers.size_of, shards[node.type])) >= BUCKET_BYTES:
                    self._transfer(shards[node.type])
            elif node in self._held and self._left:
                delayed.append(node)
            else:
                self._append(node)
        prefetching.insert(self._builder, self._block, self._ranks, BUCKET_BYTES)

    def _offer(self, node: Node) -> None:
        """A sum was made when its first user was, but should start as soon as it can."""
        if not self._missing[node]:
            sends = any(related.type in _SUMS for related in (node, *self._users[node]))
            heapq.heappush(self._ready, (not sends, node.serial, node))

    def _transfer(self, nodes: list[Node]) -> None:
        scatters = nodes[0].type == REDUCE_SCATTER
        bucket = transfers.Bucket(self._builder, nodes, self._ranks)
        self._last, self._left = bucket.start(self._last), self._left - len(nodes)
        nodes.clear()
        if scatters:
            self._scattering.append(bucket)
            self._scattered.append(self._last)
        else:
            self._arrive(bucket)

    def _receive(self) -> None:
        """Only after the backward pass, which would otherwise wait for each bucket under XLA."""
        while self._scattering:
            self._arrive(self._scattering.pop(0))

    def _arrive(self, bucket: transfers.Bucket) -> None:
        bucket.finish()
        for node in bucket.nodes:
            self._finish(node)

    def _append(self, node: Node) -> None:
        if self._last and (node in self._held or communicates(node)):
            node.after.append(self._last)
        if node.split_work:  # or the whole gradients would pile up before slow links
            node.after += self._scattered[-2:-1]
        if communicates(node):
            self._last, self._left = node, self._left - 1
        self._block.nodes.append(node)
        self._finish(node)

    def _flush(self, sums: list[Node]) -> None:
        # Workers may first ask for the sums in different orders, as when only the chief logs one.
        sums.sort(key=lambda node: (node.inputs[0].node.serial, node.inputs[0].position))
        self._last = collectives.lower(self._builder, sums, self._last)
        self._left -= len(sums)
        while sums:
            self._finish(sums.pop())

    def _finish(self, node: Node) -> None:
        for user in self._users[node]:
            self._missing[user] -= 1
            self._offer(user)


def _are_writes(nodes: Collection[Node]) -> bool:
    return bool(nodes) and all(node.type.startswith("Assign") for node in nodes)


def _closure(start: list[Node], edges: Mapping[Node, Collection[Node]]) -> set[Node]:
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
