"""Let a compiled stretch compute again what it would cost memory to be handed.

Within one function XLA never stores a copy of a weight, or a cheap step between two activations.
Whatever one stretch returns to another must be stored, though.
"""

import collections
import dataclasses
import math
from collections.abc import Collection

import tensorflow as tf

from tfmulti.partition import effects
from tfmulti.partition.effects import Effect
from tfmulti.partition.nodes import ARGUMENT, Block, Node, Tensor, captures

Place = tuple[int, int]  # the collectives before a node, and its turn; odd turns are compiled

READ = "ReadVariableOp"
_VIEWS = frozenset({"ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient"})
_ARITHMETIC = """
    AddV2 BiasAdd BroadcastTo Cast Fill Greater GreaterEqual Less LessEqual Maximum Minimum Mul Neg
    OnesLike RealDiv Relu Relu6 Rsqrt SelectV2 Sigmoid Square SquaredDifference Sub Tile ZerosLike
"""
_CHEAP = _VIEWS.union(_ARITHMETIC.split())
# XLA fuses cheap ops into these. Any other user needs the result in memory.
_FUSING = _CHEAP | {"AddN", "BiasAddGrad", "Mean", "Relu6Grad", "ReluGrad", "RsqrtGrad", "Sum"}
_DEPTH = 8  # of a chain of cheap ops
_WORTHWHILE = 0.75  # the most that may be stored in a tensor's place, as a share of its cost


def recompute(block: Block, places: dict[Node, Place], compiled: set[Node]) -> None:
    """Add copies of cheap nodes to later stretches, and to `places` and `compiled`."""
    _Recomputation(block, places, compiled).run()


class _Recomputation:
    def __init__(self, block: Block, places: dict[Node, Place], compiled: set[Node]) -> None:
        self._block, self._places, self._compiled = block, places, compiled
        self._users: dict[Tensor, list[Node]] = collections.defaultdict(list)
        for node in block.nodes:
            for tensor in dict.fromkeys((*node.inputs, *captures(node))):
                self._users[tensor].append(node)
        self._inputs = {node: node.inputs for node in block.nodes}  # before any is a copy
        self._order = {node: index for index, node in enumerate(block.nodes)}
        self._times = {place: time for time, place in enumerate(sorted(set(places.values())))}
        self._stored: dict[Tensor, Place] = {}  # until which stretch
        self._copies: dict[Place, dict[Node, Node]] = collections.defaultdict(dict)

    def run(self) -> None:
        for node in self._block.nodes:
            for tensor in node.outputs:
                later = collections.defaultdict(list)
                for user in self._users[tensor]:
                    if self._places[user] > self._places[node]:
                        later[self._places[user]].append(user)
                for place in sorted(later, reverse=True):
                    self._provide(tensor, place, later[place])
        copies = [copy for made in self._copies.values() for copy in made.values()]
        self._block.nodes[:0] = copies  # each comes first in its stretch

    def _provide(self, tensor: Tensor, place: Place, users: Collection[Node]) -> None:
        node = tensor.node
        possible = all(user in self._compiled and not user.bodies for user in users)
        fuses = node.type in _VIEWS or all(user.type in _FUSING for user in users)
        if possible and not self._is_there(tensor, place):
            cost = self._cost_again(node, place, _DEPTH)
            if self._is_of_weights(node, place, _DEPTH) or (
                fuses and cost < _WORTHWHILE * self._cost_stored(tensor, place)
            ):
                copy = self._copy(node, place, _DEPTH)
                for user in users:
                    user.inputs = [Tensor(copy) if t == tensor else t for t in user.inputs]
                return
        self._store(tensor, place)

    def _store(self, tensor: Tensor, place: Place) -> None:
        self._stored[tensor] = max(place, self._stored.get(tensor, place))

    def _is_there(self, tensor: Tensor, place: Place) -> bool:
        is_given = tensor.node not in self._places  # a constant, or an argument
        return is_given or self._stored.get(tensor, (-1, -1)) >= place

    def _can_copy(self, node: Node, place: Place, depth: int) -> bool:
        if node not in self._compiled or node.once or not depth:
            return False
        if node.type != READ:
            return node.type in _CHEAP and not node.after
        variable = node.inputs[0]
        users = self._users[variable]
        if variable.node.type != ARGUMENT or any(tf.resource in user.dtypes for user in users):
            return False  # it may have another name
        return all(self._places[write] >= place for write in self._writes_after(node))

    def _writes_after(self, read: Node) -> list[Node]:
        later = (u for u in self._users[read.inputs[0]] if self._order[u] > self._order[read])
        return [user for user in later if effects.of(user.type) is not Effect.READ]

    def _is_of_weights(self, node: Node, place: Place, depth: int) -> bool:
        """Whether it is made of variables and constants alone."""
        if node.type == "Const":
            return True
        return self._can_copy(node, place, depth) and (
            node.type == READ
            or all(
                self._is_of_weights(earlier.node, place, depth - 1)
                for earlier in self._inputs[node]
            )
        )

    def _cost_stored(self, tensor: Tensor, place: Place) -> float:
        """Its bytes, times the further stretches for which it must be kept to be there."""
        since, elements = self._stored.get(tensor, self._places[tensor.node]), tensor.node.elements
        if elements is None:
            return math.inf
        return float(elements * tensor.dtype.size * (self._times[place] - self._times[since]))

    def _cost_again(self, node: Node, place: Place, depth: int) -> float:
        """The least cost of storing what it takes to run the node at `place`."""
        if not self._can_copy(node, place, depth):
            return math.inf
        return sum(
            min(self._cost_stored(earlier, place), self._cost_again(earlier.node, place, depth - 1))
            for earlier in dict.fromkeys(self._inputs[node])
            if not self._is_there(earlier, place)
        )

    def _copy(self, node: Node, place: Place, depth: int) -> Node:
        def given(tensor: Tensor) -> Tensor:
            if self._is_there(tensor, place):
                return tensor
            if self._cost_again(tensor.node, place, depth - 1) < self._cost_stored(tensor, place):
                return Tensor(self._copy(tensor.node, place, depth - 1))
            self._store(tensor, place)
            return tensor

        if node not in self._copies[place]:
            inputs = list(map(given, self._inputs[node]))
            copy = dataclasses.replace(node, inputs=inputs, after=list(node.after))
            self._copies[place][node], self._places[copy] = copy, place
            self._compiled.add(copy)
            for write in self._writes_after(node) if node.type == READ else ():
                write.after.append(copy)
        return self._copies[place][node]
