"""Check the functions that TensorFlow will run: their writes and their collectives."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.compat.graph.functions import Definition
from tfmulti.compat.xla import programs
from tfmulti.partition import effects
from tfmulti.partition.lowering.collectives import COLLECTIVES
from tfmulti.partition.verification.fault import FaultError

_BODIES = {
    "Case": ("branches",),
    "If": ("then_branch", "else_branch"),
    "StatefulPartitionedCall": ("f",),
    "While": ("cond", "body"),
}


class Copy(NamedTuple):
    """One device's copy or shard of a variable."""

    variable: int
    device: int


_Copies = frozenset[Copy]  # those that a tensor may give access to
_NONE: _Copies = frozenset()


def check(
    definitions: Sequence[Definition], arguments: Sequence[Copy | None], devices: Sequence[str]
) -> None:
    """Raise `FaultError` unless all devices write and communicate alike."""
    reader = _DefinitionReader(
        {definition.signature.name: definition for definition in definitions}, devices
    )
    given = [frozenset([copy]) if copy else _NONE for copy in arguments]
    reader.read(definitions[-1], given)
    for variable in {copy.variable for copy in reader.writes}:
        counts = [reader.writes[Copy(variable, device)] for device in range(len(devices))]
        if len(set(counts)) > 1:
            raise FaultError("a write reaches only some of a variable's copies")


@dataclasses.dataclass
class _DefinitionReader:
    library: Mapping[str, Definition]
    devices: Sequence[str]
    writes: collections.Counter[Copy] = dataclasses.field(default_factory=collections.Counter)

    def read(
        self, definition: Definition, given: Sequence[_Copies], compiled: bool = False
    ) -> tuple[list[_Copies], bool]:
        """Count a function's writes. Returns its results' copies, and whether it communicates."""
        compiled |= functions.must_compile(definition)
        names = (argument.name for argument in definition.signature.input_arg)
        held = {name: copies for name, copies in zip(names, given, strict=True) if copies}
        order = _Order([""] if compiled else self.devices)  # XLA runs a function on one device
        for node, inputs in _running(definition):
            taken = [held.get(name, _NONE) for name in inputs if name[0] != "^"]
            made: list[_Copies] = []
            communicates = _is_collective(node)
            if node.op in _BODIES:
                made, communicates = self._control_flow(node, taken, compiled)
            elif any(taken):
                made = self._op(node, _NONE.union(*taken))
            if any(made):
                outputs = (
                    f"{node.name}:{name}" for name in functions.outputs(node.op, node.attr)[0]
                )
                held.update(zip(outputs, made, strict=True))
            if communicates and node.name not in definition.control_ret:
                raise FaultError(f"TensorFlow may prune {node.name} on some devices")
            order.add(node, inputs, communicates)
        results = [definition.ret[result.name] for result in definition.signature.output_arg]
        return [held.get(name, _NONE) for name in results], order.finish()

    def _op(self, node: tf.compat.v1.NodeDef, taken: _Copies) -> list[_Copies]:
        runs_function = any(attr.HasField("func") for attr in node.attr.values())
        if runs_function or effects.changes_state(node.op):
            self.writes.update(taken)
        dtypes = functions.outputs(node.op, node.attr)[1]
        return [taken if dtype in (tf.resource, tf.variant) else _NONE for dtype in dtypes]

    def _control_flow(
        self, node: tf.compat.v1.NodeDef, taken: list[_Copies], compiled: bool
    ) -> tuple[list[_Copies], bool]:
        attrs = (node.attr[name] for name in _BODIES[node.op])
        bodies = [self.library[f.name] for attr in attrs for f in attr.list.func or [attr.func]]
        if node.op == "While":
            test, body = bodies
            if self.read(test, taken, compiled)[1]:
                raise FaultError(f"the condition of the loop {node.name} has a collective")
            results, communicates = self.read(body, taken, compiled)
            return [
                first | later for first, later in zip(taken, results, strict=True)
            ], communicates
        passed = taken[1:] if node.op in ("Case", "If") else taken  # the first chooses the branch
        arms = [self.read(body, passed, compiled) for body in bodies]
        columns = zip(*(results for results, _ in arms), strict=True)
        return [_NONE.union(*column) for column in columns], any(sends for _, sends in arms)


class _Order:
    """The collectives of one function. A branch or loop that has some counts as one on all.

    A compiled function that has some counts as one on its device, and all must call that function.
    """

    def __init__(self, devices: Sequence[str]) -> None:
        self._issued: dict[str, list[tuple[str, int | str]]] = {device: [] for device in devices}
        self._behind: dict[str, int] = {}  # for each node, how many of them it is sure to follow

    def add(self, node: tf.compat.v1.NodeDef, inputs: Sequence[str], communicates: bool) -> None:
        behind = 0
        if self._behind:
            behind = max((self._behind.get(_maker(name), 0) for name in inputs), default=0)
        if communicates:
            is_one, is_call = _is_collective(node), functions.MUST_COMPILE in node.attr
            kind = node.attr["f"].func.name if is_call else 0
            kind = node.attr["T"].type if node.op in COLLECTIVES else kind
            for device in [node.device] if is_one or is_call else self._issued:
                issued = self._issued.setdefault(device, [])
                if behind < len(issued):
                    raise FaultError(f"{node.name} need not wait for the collective before it")
                issued.append((node.op, kind))
            behind = len(issued)
        if behind:
            self._behind[node.name] = behind

    def finish(self) -> bool:
        """Whether there were any."""
        first, *others = self._issued.values()
        if any(other != first for other in others):
            raise FaultError("the devices do not issue the same collectives")
        return bool(first)


def _is_collective(node: tf.compat.v1.NodeDef) -> bool:
    if node.op == programs.STABLEHLO:
        return any(name in node.attr["module"].s for name in (b"all_gather", b"reduce_scatter"))
    return node.op in COLLECTIVES


def _running(definition: Definition) -> list[tuple[tf.compat.v1.NodeDef, list[str]]]:
    """The nodes that TensorFlow will not prune, with their inputs. They stand inputs first."""
    needed = {*map(_maker, definition.ret.values()), *definition.control_ret.values()}
    found = []
    for node in reversed(definition.node_def):
        if node.name in needed:
            found.append((node, list(node.input)))
            needed.update(map(_maker, found[-1][1]))
    return found[::-1]


def _maker(edge: str) -> str:
    return edge.lstrip("^").partition(":")[0]
