"""Split the work on a tensor of examples that has become whole, as after an all-gather.

Such a tensor need not be as long as the batch: it may be two unequal batches, or a graph's edges.
It is split at the first product or convolution that takes it. The cheap ops before that one are
then made again on slices, as far as their rules allow.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from tfmulti.devices import slices
from tfmulti.partition import work
from tfmulti.partition.layouts import Division, Site, Split, Value
from tfmulti.partition.nodes import Builder
from tfmulti.partition.rules import elementwise
from tfmulti.partition.rules.base import OpPlan
from tfmulti.partition.shapes import sizes
from tfmulti.partition.shapes.shape_tensors import ShapeTensors
from tfmulti.partition.shapes.sizes import Shape, Size
from tfmulti.partition.traced import Function

SEGMENT_SUMS = ("ScatterNd", "UnsortedSegmentSum")

# These give the right result for a slice with no entries, on every device.
_FOR_NO_ENTRIES = frozenset(
    f"""
    {elementwise.ELEMENTWISE} BatchMatMulV2 BiasAdd BiasAddGrad BroadcastTo ConcatV2 ExpandDims Fill
    GatherNd GatherV2 LogSoftmax MatMul OneHot ResourceGather ScatterNd Softmax Tile Transpose
    UnsortedSegmentSum
    """.split()
)


class Resplitter:
    """Knows which whole tensors hold examples, and divides their axes evenly."""

    def __init__(
        self,
        builder: Builder,
        shapes: ShapeTensors,
        batches: list[Division],
        weights: Collection[Shape | None],
    ) -> None:
        """`weights` has the shapes of the step's variables. `batches` grows with each new one."""
        self._builder, self._shapes = builder, shapes
        self._batches, self._weights = batches, weights
        self._lengths: set[Size] = {division.size for division in batches}
        self._graph_lengths: set[Size] = set()
        self._divisions: dict[Size, Division] = {}
        self.given: dict[sizes.Symbol, int] = {}  # the varying sizes, as the present call has them
        self.assumed: list[Size] = []  # these have an entry for each device in that call

    def find_graphs(self, function: Function) -> None:
        """Note the numbers of a graph's edges and nodes, since its features may be constants."""
        for op in function.ops:
            if op.type != "UnsortedSegmentSum" or op.name.startswith("gradient") or not op.shapes:
                continue
            maker, nodes = op.inputs[0], op.shapes[0]
            if not nodes or not nodes[0] or nodes in self._weights:
                continue
            edges = maker.op.shapes[maker.position] if maker.op.shapes else None
            for shape in (edges, nodes):
                if shape and len(shape) > 1 and shape[0]:
                    self._graph_lengths.add(shape[0])

    def holds_examples(self, value: Value) -> bool:
        """Whether a value that is not split has an entry for each example, edge or node."""
        return value.whole_batch or self._rows(value) in self._graph_lengths

    def sums_to_examples(self, value: Value) -> bool:
        """Whether a partial sum is such a tensor, and not the gradient of a weight."""
        rows = self._rows(value)
        by_segment = value.origin is not None and value.origin.op.type in SEGMENT_SUMS
        return rows is not None and (by_segment or rows in self._lengths)

    def _rows(self, value: Value) -> Size | None:
        """The first of two or more axes, unless the value is shaped like a weight."""
        shape = value.shape
        return None if shape is None or len(shape) < 2 or shape in self._weights else shape[0]

    def is_work(self, site: Site, outputs: Sequence[Value]) -> bool:
        """Whether an op on such tensors counts as work on examples, and not as an update."""
        is_update = all(not value.shape or value.shape in self._weights for value in outputs)
        return work.is_heavy(site.op.type) or not is_update

    def ways(self, site: Site) -> Iterator[tuple[int, Split]]:
        """The operands of an op that are worth splitting, and how."""
        if not work.is_heavy(site.op.type):
            return
        for axis in (0, 1):  # a fused RNN has the time first
            for index, value in enumerate(site.inputs):
                shape = value.shape or ()
                is_large = len(shape) > axis + 1 and self.holds_examples(value)
                if is_large and (split := self._split(shape[axis])):
                    yield index, split.on(axis)

    def of_batch(self, size: Size) -> Split | None:
        """The layout for a batch that the step has fetched itself, unless it is too short."""
        split = self._split(size)
        if split and not split.division.may_be_empty and split.division not in self._batches:
            self.add_batch(split.division)
        return split

    def add_batch(self, division: Division) -> None:
        """Treat tensors of this length as those of a batch that the step was handed."""
        self._batches.append(division)
        self._lengths.add(division.size)

    def _split(self, size: Size) -> Split | None:
        for division in self._batches:
            inner = sizes.quotient(size, division.size)
            if inner and sizes.lower_bound(inner) > 0:
                return Split(0, division, inner)
        count = self._builder.mesh.count
        known = sizes.value_of(size, self.given)
        if size == sizes.UNKNOWN or sizes.lower_bound(size) < 0:
            return None
        if known is not None and known < count:
            return None
        if size not in self._divisions:
            self._divisions[size] = self._even(size, may_be_empty=known is None)
            self._lengths.add(size)
            if known is not None and sizes.lower_bound(size) < count:
                self.assumed.append(size)
        return Split(0, self._divisions[size])

    def _even(self, size: Size, *, may_be_empty: bool) -> Division:
        builder, shapes, count = self._builder, self._shapes, self._builder.mesh.count
        if isinstance(size, int):
            return shapes.division(size, builder.constant(slices.counts(size, count)))
        rounded_up = shapes.op(
            "AddV2", shapes.scalar(size), builder.constant(np.arange(count)[::-1])
        )
        counts = shapes.op("FloorDiv", rounded_up, builder.constant(count))
        return shapes.division(size, counts, may_be_empty=may_be_empty)


def allows(site: Site, plan: OpPlan) -> bool:
    """Whether the op can run so, though some devices may have no entries."""
    op_type = site.op.type
    if not plan.split.division.may_be_empty or op_type in _FOR_NO_ENTRIES:
        return True
    if op_type == "Reshape":  # a size of -1 cannot be worked out from no elements
        [result] = plan.outputs
        others = [n for i, n in enumerate(site.entries(1)) if i != getattr(result, "axis", None)]
        return all(n is not None and sizes.lower_bound(n) > 0 for n in others)
    if op_type in ("Sum", "Mean") and site.inputs[1].known is not None:
        return op_type == "Sum" or isinstance(plan.outputs[0], Split)
    return False
