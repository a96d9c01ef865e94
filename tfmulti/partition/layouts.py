"""How the devices hold a tensor of the step."""

import dataclasses
from typing import TypeAlias

import tensorflow as tf

from tfmulti.aliases import Array
from tfmulti.partition.nodes import Block, Node, Tensor, Unsplit
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.sizes import Shape, Size
from tfmulti.partition.traced import Op

REPLICATED, PARTIAL, PRIVATE = Unsplit


@dataclasses.dataclass(frozen=True, eq=False)
class Division:
    """How a batch's examples, or an axis of sharded variables, are divided."""

    size: Size
    total: Tensor
    counts: Tensor  # for the devices of all workers
    count: Tensor  # each device's own
    start: Tensor
    of_shards: bool = False
    may_be_empty: bool = False  # its size depends on the data, so a device may have no entries


@dataclasses.dataclass(frozen=True)
class Split:
    """Each device has the entries of `axis` that belong to its examples.

    An example has `inner` entries in a row, as when [batch, time] is flattened. The axis may run
    through the batch several times, as when two batches are concatenated.
    """

    axis: int
    division: Division
    inner: Size = 1

    @property
    def period(self) -> Size:
        """The entries of one run through the batch."""
        return sizes.product([self.division.size, self.inner])

    def on(self, axis: int) -> "Split":
        return Split(axis, self.division, self.inner)

    def fits(self, shape: Shape | None) -> bool:
        """Whether a tensor of this shape can have this layout."""
        if shape is None or self.axis >= len(shape):
            return False
        return bool(sizes.quotient(shape[self.axis], self.period))


Layout: TypeAlias = Unsplit | Split


def is_sharded(layout: Layout) -> bool:
    """Whether it is split as variables are, and not by examples."""
    return isinstance(layout, Split) and layout.division.of_shards


class UnsplittableError(Exception):
    """The step needs a plainer plan, as when a tensor list was split and is needed whole."""


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """A tensor of the one-device step. For a tensor list or an optional, what it holds."""

    tensor: Tensor  # what each device has of it
    shape: Shape | None  # of the whole
    layout: Layout = REPLICATED
    known: Array | None = None  # the entries of a shape or the like: sizes, or None for unknown
    # For the axes along which a gradient is summed to undo a broadcast: its first sizes after that.
    reduces_to: Shape | None = None
    empty: bool = False  # a list or an optional that holds nothing yet
    shared: bool = False  # a resource of which the devices have no copies
    whole_batch: bool = False  # it is not split, though it has an entry for each example
    is_weight: bool = False  # a sharded variable's value, or a cast or the like of that
    holds: tf.DType | None = None  # for the handle of a mirrored or sharded variable
    snapshot: "Value | None" = None  # that variable's whole value, in a loop that only reads it
    uses: int = 0
    origin: "Site | None" = None
    converted: dict[Layout, "Value"] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        node, position = self.tensor
        node.layouts[position] = None if isinstance(self.layout, Split) else self.layout
        axis = self.layout.axis if isinstance(self.layout, Split) else None
        node.wholes[position] = (self.shape, axis)

    @property
    def dtype(self) -> tf.DType:
        return self.tensor.dtype


class NoRuleError(Exception):
    """Too little is known of an op's inputs to apply its rule."""


@dataclasses.dataclass(eq=False, repr=False)
class Site:
    """An op with its inputs, as a rule sees it. What is not known raises `NoRuleError`."""

    op: Op
    inputs: list[Value]
    block: Block
    after: list[Node] = dataclasses.field(default_factory=list)
    whole: list[Value] = dataclasses.field(default_factory=list)  # its outputs, if it ran unsplit

    def shape(self, index: int) -> Shape:
        if (shape := self.inputs[index].shape) is None:
            raise NoRuleError
        return shape

    def rank(self, index: int) -> int:
        return len(self.shape(index))

    def entries(self, index: int) -> list[Size | None]:
        """The entries of an input that spells out a shape."""
        value = self.inputs[index]
        if value.known is not None:
            return list(value.known.flat)
        length = sizes.product(self.shape(index))
        if not isinstance(length, int):
            raise NoRuleError
        return [None] * length

    def ints(self, index: int) -> list[int]:
        """The entries of a constant input."""
        entries = self.entries(index)
        numbers = [entry for entry in entries if isinstance(entry, int)]
        if len(numbers) < len(entries):
            raise NoRuleError
        return numbers

    def axes(self, index: int, rank: int) -> list[int]:
        """The entries of a constant input that names axes, which may count from the end."""
        if not all(-rank <= axis < rank for axis in self.ints(index)):
            raise NoRuleError
        return [axis % rank for axis in self.ints(index)]
