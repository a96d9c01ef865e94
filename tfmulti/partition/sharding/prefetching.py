"""Gather each sharded weight shortly before its use, and again if it is used much later.

A bucket of weights starts when the bucket before it comes into use, so a device holds two at most.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tfmulti.partition.lowering import collectives
from tfmulti.partition.nodes import ALL_GATHER, ARGUMENT, Block, Builder, Node, Tensor, needs
from tfmulti.partition.sharding import transfers


@dataclasses.dataclass
class _Request:
    """One gather, and the places in the block of the nodes that use it."""

    node: Node
    ready: int  # the first place at which its shard can be there
    places: list[int]


def insert(builder: Builder, block: Block, ranks: transfers.Ranks | None, limit: int) -> None:
    """Replace a scheduled block's all-gathers of shards by buckets of about `limit` bytes."""
    if not any(node.type == ALL_GATHER for node in block.nodes):
        return
    order = [node for node in block.nodes if node.type != ALL_GATHER]
    ready, movable = _earliest(block.nodes, order)
    requests = _requests(block, order, ready, limit)
    starts, ends = collections.defaultdict(list), collections.defaultdict(list)
    previous = order.index(ranks.ranks.node) + 1 if ranks and ranks.collective else 0
    for members in _buckets(requests, limit):
        bucket = transfers.Bucket(builder, [request.node for request in members], ranks)
        starts[max(previous, *(request.ready for request in members))].append(bucket)
        previous = members[0].places[0]
        ends[previous].append(bucket)

    users = {place for request in requests for place in request.places}
    block.nodes, done = [], set[Node]()
    last: Node | None = None  # that communicates
    anchor: list[Node] = []  # the latest user of a gathered tensor

    def append(node: Node) -> None:
        if node not in done:
            done.add(node)
            for earlier in filter(movable.__contains__, needs(node)):
                append(earlier)
            block.nodes.append(node)

    for place, node in enumerate([*order, None]):
        for bucket in starts[place]:
            for member in bucket.nodes:
                if member.inputs[0].node in movable:
                    append(member.inputs[0].node)
            last = bucket.start(last, anchor)
        for bucket in ends[place]:
            bucket.finish()
        if node is None:
            break
        if collectives.communicates(node):
            node.after += [last] if last else []
            last = node
        append(node)
        anchor = [node] if place in users else anchor


def _earliest(nodes: Sequence[Node], order: Sequence[Node]) -> tuple[dict[Node, int], set[Node]]:
    """The first place after each node, and the nodes that only prepare weights and may move."""
    places = {node: place for place, node in enumerate(order)}
    ready: dict[Node, int] = {}
    movable: set[Node] = set()

    def is_weight(tensor: Tensor) -> bool:
        is_variable = tensor.node.type == ARGUMENT and tensor.dtype == tf.resource
        return tensor.node in movable or tensor.node.type == "Const" or is_variable

    for node in nodes:
        is_plain = node.type != ALL_GATHER and not (node.bodies or collectives.communicates(node))
        if is_plain and node.dtypes and node.inputs and all(map(is_weight, node.inputs)):
            movable.add(node)
        if node in movable or node.type == ALL_GATHER:
            ready[node] = max((ready.get(needed, 0) for needed in needs(node)), default=0)
        else:
            ready[node] = places[node] + 1
    return ready, movable


def _requests(
    block: Block, order: Sequence[Node], ready: Mapping[Node, int], limit: int
) -> list[_Request]:
    """By their first use. A tensor is dropped once `limit` bytes of others have been used."""
    requests: list[_Request] = []
    latest: dict[Node, tuple[_Request, int]] = {}
    used = 0
    for place, node in enumerate([*order, None]):
        given = [tensor.node for tensor in block.results] if node is None else needs(node)
        for gather in dict.fromkeys(operand for operand in given if _is_gather(operand, block)):
            request, then = latest.get(gather, (None, 0))
            if request is None or used - then > limit:
                made = dataclasses.replace(gather) if request else gather
                requests.append(request := _Request(made, ready[gather], []))
                used += transfers.size_of(gather)
            request.places.append(place)
            latest[gather] = (request, used)
            if node is None:
                block.results = _redirected(block.results, gather, request.node)
            else:
                _redirect(node, gather, request.node)
    return requests


def _is_gather(node: Node, block: Block) -> bool:
    return node.type == ALL_GATHER and node.block is block


def _buckets(requests: Sequence[_Request], limit: int) -> list[list[_Request]]:
    buckets: list[list[_Request]] = []
    size = limit
    for request in requests:
        size += transfers.size_of(request.node)
        if size > limit or request.ready > buckets[-1][0].places[0]:
            buckets.append([])
            size = transfers.size_of(request.node)
        buckets[-1].append(request)
    return buckets


def _redirect(node: Node, old: Node, new: Node) -> None:
    node.inputs = _redirected(node.inputs, old, new)
    for body in node.bodies:
        body.results = _redirected(body.results, old, new)
        for inner in body.nodes:
            _redirect(inner, old, new)


def _redirected(tensors: Sequence[Tensor], old: Node, new: Node) -> list[Tensor]:
    return [Tensor(new) if tensor.node is old else tensor for tensor in tensors]
