"""The partitioned step: one list of nodes that stands for the ops of every device."""

import contextlib
import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfmulti.aliases import Array
from tfmulti.compat.graph import functions
from tfmulti.compat.graph.functions import AttrValue
from tfmulti.devices.grid import Axis, Grid
from tfmulti.partition import effects
from tfmulti.partition.shapes.sizes import Shape
from tfmulti.partition.traced import Op

ARGUMENT = "Argument"  # of the step, or of a loop's body
ALL_REDUCE = "AllReduce"  # until `scheduling` gives it a place in a collective
ALL_GATHER = "AllGather"  # of shards, likewise
REDUCE_SCATTER = "ReduceScatter"
FROM_CHIEF = "FromChief"  # until the step is partitioned along its last axis
FENCE = "tfmulti_fence"  # the name of a node that no stretch for XLA may span
DEVICE_NUMBER = "device_number"  # the name of the node that gives it to compiled functions
BARRIER = "XlaOptimizationBarrier"  # returns its inputs, once all are there
IMPOSSIBLE = "Impossible"  # a conversion that cannot be made, which is harmless if nothing uses it

Made = TypeVar("Made")

_serials = itertools.count()
_FOLDED: dict[str, Callable[..., Array]] = {
    "AddV2": np.add,
    "Cast": lambda x: x,
    "Equal": np.equal,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "GatherV2": np.take,
    "Maximum": np.maximum,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Sub": np.subtract,
}


@dataclasses.dataclass(frozen=True)
class Mesh:
    """The devices that a step is partitioned for, and how they communicate."""

    devices: tuple[str, ...]  # this worker's
    host: str
    workers: int = 1
    worker: int = 0
    own_memory: bool = False  # each device has a memory of its own, as GPUs have
    all_reduce: str = "one_device"  # or "nccl" or "ring"
    group_key: int = 0  # under which TensorFlow knows these devices' collectives
    packs: int | None = None  # how many collectives share the gradients, if not by size
    same_draws: bool = False  # stateful random ops draw whole, so that they equal one device's
    xla_order: tuple[int, ...] = ()  # if the collectives run inside XLA, the device of each rank

    compares_data: bool = False  # workers check that an iterator gives all of them the same
    grid: Grid | None = None  # how the devices are arranged, unless they all share the batch
    along: Axis | None = None  # the axis that is being partitioned along, unless it has them all
    in_place: bool = False  # sharded weights are multiplied where they lie, and not gathered

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.grid.axes if self.grid else (self.everyone,)

    @functools.cached_property
    def everyone(self) -> Axis:
        return Axis.of_all(len(self.devices) * self.workers)

    @property
    def axis(self) -> Axis:
        return self.along or self.everyone

    @property
    def is_outer(self) -> bool:
        """Whether the result will be partitioned again, along another axis."""
        return self.axis in self.axes[:-1]

    @property
    def count(self) -> int:
        """Devices along the axis, over all workers."""
        return self.axis.size

    @property
    def own(self) -> range:
        """This worker's devices, among all."""
        return range(self.worker * len(self.devices), (self.worker + 1) * len(self.devices))

    @functools.cached_property
    def numbers(self) -> list[int]:
        """Their places along the axis."""
        return list(map(self.axis.place, self.own))


class Unsplit(enum.Enum):
    """The layouts of a tensor that is not split."""

    REPLICATED = "every device has all of it"
    PARTIAL = "it is the sum of what the devices have"
    PRIVATE = "each device has a kernel's own workspace, which has no whole"


class Tensor(NamedTuple):
    node: "Node"
    position: int = 0

    @property
    def dtype(self) -> tf.DType:
        return self.node.dtypes[self.position]


@dataclasses.dataclass(frozen=True)
class Transfer:
    """What a node that communicates carries, and for whom."""

    # "all-reduce", "all-gather", "sparse gradient" or "result". For the sake of sharded variables,
    # "reduce-scatter" or "shards".
    kind: str
    shape: Shape | None
    dtype: tf.DType
    op: Op | None = None
    # It is split along a later axis. The verifier could not follow it in a bucket with whole ones.
    of_slices: bool = False


@dataclasses.dataclass(frozen=True)
class Cut:
    """The shards of a tensor. They have equal `counts` along `axis`, except a smaller last one."""

    shape: tuple[int, ...]
    axis: int
    counts: tuple[int, ...]

    @property
    def is_even(self) -> bool:
        return self.counts[-1] == self.counts[0]

    @property
    def leading(self) -> int:
        """The product of the axes before `axis`."""
        return math.prod(self.shape[: self.axis])

    @property
    def padded(self) -> int:
        """The elements of a shard that has the full count."""
        return math.prod(self.with_length(self.counts[0]))

    def with_length(self, length: int) -> list[int]:
        return [length if axis == self.axis else size for axis, size in enumerate(self.shape)]

    def along(self, entry: int, others: int) -> list[int]:
        return [entry if axis == self.axis else others for axis in range(len(self.shape))]

    def margins(self, missing: int) -> list[list[int]]:
        return [[0, after] for after in self.along(missing, 0)]


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An op that each device runs on its own inputs, unless it runs `once` on the first."""

    type: str
    block: "Block"
    inputs: list[Tensor]
    dtypes: list[tf.DType]
    attrs: Mapping[str, AttrValue] = dataclasses.field(default_factory=dict)
    name: str = ""
    after: list["Node"] = dataclasses.field(default_factory=list)
    bodies: list["Block"] = dataclasses.field(default_factory=list)
    once: bool = False
    across: bool = False  # its first input stands for that tensor of each device in its line
    axis: Axis | None = None  # along which it communicates, unless that is the last one
    on_host: bool = False
    placed: bool = True  # else it goes wherever its resource lies
    compiled: bool = False
    # Attributes that differ between this worker's devices.
    varying: Mapping[str, Sequence[AttrValue]] = dataclasses.field(default_factory=dict)
    values: Sequence[Array] = ()  # of a constant: one, or one for each of this worker's devices
    length: int | None = None  # of the vector that a collective sends
    spans: bool = False  # a branch or loop in which the devices work together: one op for all
    local: bool = False  # a loop that each device runs by itself, over its own examples
    repeats: int = 1  # an estimate of how often a loop runs
    is_counted: bool = False  # a loop that XLA can see to run a fixed number of times
    transfer: Transfer | None = None
    cut: Cut | None = None  # of what an all-gather or a reduce-scatter carries
    leads: bool = False  # the first of the sums that one device adds up at one time
    elements: int | None = None  # an estimate for its largest output, over all devices
    # For the outputs that stand for tensors of the step: their layouts, with None for a split one.
    layouts: dict[int, Unsplit | None] = dataclasses.field(default_factory=dict)
    # For the same outputs: the shape of the whole, and the axis that is split.
    wholes: dict[int, tuple[Shape | None, int | None]] = dataclasses.field(default_factory=dict)
    sized_by_data: bool | None = None  # whether such an output has a size that only the run knows
    split_work: int = 0  # over all devices
    whole_work: int = 0  # on the examples of the whole batch
    serial: int = dataclasses.field(default_factory=lambda: next(_serials))

    @property
    def outputs(self) -> list[Tensor]:
        return [Tensor(self, position) for position in range(len(self.dtypes))]

    @property
    def nested(self) -> list["Node"]:
        """The nodes of its branches or loop, at any depth."""
        return [inner for body in self.bodies for inner in body.walk()]

    def become(self, other: "Node") -> None:
        """Compute what `other` does, for the users that this node has."""
        self.type, self.inputs, self.attrs = other.type, other.inputs, other.attrs


@dataclasses.dataclass(eq=False, repr=False)
class Block:
    """The nodes of the step, a branch or a loop. They may use tensors of the blocks around it."""

    depth: int = 0
    nodes: list[Node] = dataclasses.field(default_factory=list)
    repeats: bool = False  # it is a loop's body, or lies inside one
    arguments: list[Node] = dataclasses.field(default_factory=list)
    results: list[Tensor] = dataclasses.field(default_factory=list)
    effects: list[Node] = dataclasses.field(default_factory=list)

    def add(
        self, op_type: str, inputs: Sequence[Tensor], dtypes: Iterable[tf.DType], **fields: Any
    ) -> Node:
        self.nodes.append(Node(op_type, self, list(inputs), list(dtypes), **fields))
        return self.nodes[-1]

    def identity(self, tensor: Tensor, **fields: Any) -> Node:
        """A copy in this very block, wherever `tensor` was made."""
        attrs = functions.to_attrs("Identity", T=tensor.dtype)
        return self.add("Identity", [tensor], [tensor.dtype], attrs=attrs, **fields)

    def argument(self, dtype: tf.DType, *, once: bool = False, placed: bool = False) -> Tensor:
        self.arguments.append(Node(ARGUMENT, self, [], [dtype], once=once, placed=placed))
        return Tensor(self.arguments[-1])

    def walk(self) -> Iterator[Node]:
        """The nodes here and in all blocks inside."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


def captures(node: Node) -> list[Tensor]:
    """The tensors that a node's bodies take from outside. They make their own constants."""
    found: dict[Tensor, None] = {}
    for body in node.bodies:
        used = [t for inner in body.nodes for t in (*inner.inputs, *captures(inner))]
        for tensor in (*used, *body.results):
            if tensor.node.block is not body and tensor.node.type != "Const":
                found[tensor] = None
    return list(found)


def needs(node: Node) -> list[Node]:
    """The nodes that must run first."""
    tensors = [*node.inputs, *captures(node)] if node.bodies else node.inputs
    return [*(tensor.node for tensor in tensors), *node.after]


def writes(node: Node) -> bool:
    """Whether it changes a resource, or a node inside it does."""
    return any(effects.of(inner.type) is effects.Effect.WRITE for inner in (node, *node.nested))


def needed_everywhere(block: Block, results: Iterable[Tensor]) -> set[Node]:
    """The nodes that every device must run, if each is to return `results`.

    Metrics and the step's results are the first device's affair, and so is what only they need.
    """
    found = {*block.effects, *filter(writes, block.nodes), *(tensor.node for tensor in results)}
    for node in reversed(block.nodes):
        if node.spans or node.across or (node in found and not node.once):
            found.update(needs(node))
    return found


class Builder:
    """Adds the ops that partitioning needs. Each goes outside as many loops as its inputs allow."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.root = Block()
        self._made: dict[Hashable, Any] = {}

    def remembered(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """What `make` returned when it was first given with this key."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def along(self, axis: Axis | None) -> Iterator[None]:
        """In this block, the devices communicate along another axis."""
        usual = self.mesh
        self.mesh = dataclasses.replace(usual, along=axis) if axis != usual.axis else usual
        try:
            yield
        finally:
            self.mesh = usual

    def constant(self, value: Any, dtype: tf.DType = tf.int32) -> Tensor:
        return self.for_each_device([value], dtype)

    def by_device(
        self, value_of: Callable[[int], npt.ArrayLike], dtype: tf.DType = tf.int32
    ) -> Tensor:
        """A constant that depends on the device's place along the axis."""
        return self.for_each_device([value_of(number) for number in self.mesh.numbers], dtype)

    def op(self, op_type: str, *inputs: Tensor | Sequence[Tensor], **attrs: object) -> Tensor:
        """The first output of a new op. Its dtypes and counts follow from the inputs."""
        definition = functions.op_def(op_type)
        flat: list[Tensor] = []
        for expected, given in zip(definition.input_arg, inputs, strict=True):
            tensors = [given] if isinstance(given, Tensor) else list(given)
            if expected.number_attr:
                attrs.setdefault(expected.number_attr, len(tensors))
            if expected.type_attr:
                attrs[expected.type_attr] = tensors[0].dtype
            flat += tensors
        made = {a.name: a.default_value for a in definition.attr if a.HasField("default_value")}
        made |= functions.to_attrs(op_type, **attrs)
        dtypes = functions.outputs(op_type, made)[1]
        if op_type in _FOLDED and all(tensor.node.values for tensor in flat):
            count = max(len(tensor.node.values) for tensor in flat)
            columns = (itertools.islice(itertools.cycle(t.node.values), count) for t in flat)
            return self.for_each_device(list(map(_FOLDED[op_type], *columns)), dtypes[0])
        block = max((t.node.block for t in flat), key=lambda b: b.depth, default=self.root)
        return Tensor(block.add(op_type, flat, dtypes, attrs=made))

    def cast(self, tensor: Tensor, dtype: tf.DType) -> Tensor:
        return tensor if tensor.dtype == dtype else self.op("Cast", tensor, DstT=dtype)

    def on_first_device(self, tensor: Tensor) -> Tensor:
        """`tensor` on the first device of each line, and zeros on the others."""
        first = self.by_device(lambda number: number == 0, tf.bool)
        return self.op("SelectV2", first, tensor, self.constant(0, tensor.dtype))

    def for_each_device(self, values: Sequence[npt.ArrayLike], dtype: tf.DType) -> Tensor:
        """A constant with one value for all of this worker's devices, or one for each."""
        arrays = [np.asarray(value).astype(dtype.as_numpy_dtype) for value in values]
        key = (dtype, *((array.shape, repr(array.tolist())) for array in arrays))

        def make() -> Tensor:
            protos = [AttrValue(tensor=tf.make_tensor_proto(array, dtype)) for array in arrays]
            attrs = {"dtype": AttrValue(type=dtype.as_datatype_enum)}
            node = Node("Const", self.root, [], [dtype], attrs, values=arrays)
            node.varying = {"value": protos}
            return Tensor(node)

        return self.remembered(key, make)
