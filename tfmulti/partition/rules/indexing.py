"""Slices, gathers, scatters and segment sums."""

from collections.abc import Hashable
from typing import Any

from tfmulti.partition.layouts import PARTIAL, REPLICATED, Layout, NoRuleError, Site, Split
from tfmulti.partition.nodes import Tensor
from tfmulti.partition.rules.base import Axes, Local, OpPlan, PartlyKnown, Rule, rule
from tfmulti.partition.rules.tables import AddedToRows
from tfmulti.partition.shapes import constants, sizes
from tfmulti.partition.shapes.sizes import Size


class _Window:
    """A slice, or its gradient. Along the split axis it may take whole runs through the batch."""

    def __init__(self, site: Site, whole: PartlyKnown, index: list[Any], first: int) -> None:
        """`index` is as Python writes it, and `first` is the input that holds its beginnings."""
        assert whole is not None
        self._site, self._whole, self._first = site, whole, first
        self._is_gradient = site.op.type.endswith("Grad")
        self._part: list[Size | None] = []
        # For each axis that stays: its numbers in the whole and in the part, and its item.
        self._kept: list[tuple[int, int, int | None]] = []
        self._index = index
        spare = len(whole) - sum(item is not None and item is not ... for item in index)
        axis = 0
        for place, item in enumerate(index if ... in index else [*index, ...]):
            if item is None:
                self._part.append(1)
            for _ in range(spare if item is ... else item is not None):
                if item is ... or isinstance(item, slice):
                    self._kept.append((axis, len(self._part), None if item is ... else place))
                    self._part.append(whole[axis] if item is ... else _length(item, whole[axis]))
                axis += 1

    def shapes(self) -> list[PartlyKnown]:
        return [self._whole if self._is_gradient else self._part]

    def plan(self, operand: int, split: Split) -> OpPlan | None:
        count = len(self._site.inputs)
        data = count - 1 if self._is_gradient else 0
        if operand not in (data, count):
            return None
        side = (operand == data) == self._is_gradient  # 0 for the whole, 1 for the part
        kept = next((kept for kept in self._kept if kept[side] == split.axis), None)
        if kept is None:
            return None
        size, place = self._whole[kept[0]], kept[2]
        item = slice(None, None, 1) if place is None else self._index[place]
        ends = {at: end for at, end in enumerate((item.start, item.stop), self._first) if end}
        lengths = [size, self._part[kept[1]], *ends.values()]
        if item.step != 1 or not all(_is_runs(length, split) for length in lengths):
            return None
        whole, part = split.on(kept[0]), split.on(kept[1])
        inputs: list[Layout] = [REPLICATED] * count
        inputs[data] = part if self._is_gradient else whole
        if not inputs[data].fits(self._site.shape(data)):  # type: ignore[union-attr]
            return None
        entries: dict[int, Any] = {0: (whole.axis, size)} if self._is_gradient else {}
        if self._site.op.type == "Slice" and self._first + 1 in ends:  # it takes a length
            ends[self._first + 1] = self._part[kept[1]]
        entries |= {at: (place, end) for at, end in ends.items()}
        return OpPlan(split, inputs, [whole if self._is_gradient else part], entries)

    def emit(self, local: Local) -> list[Tensor]:
        return local.run()


def _is_runs(size: Size | None, split: Split) -> bool:
    return bool(size and sizes.lower_bound(size) > 0 and sizes.quotient(size, split.period))


def _length(item: slice, size: Size | None) -> Size | None:
    ends = (item.start, item.stop)
    if size is None or sizes.UNKNOWN in ends:
        return None
    if all(not isinstance(number, sizes.Product) for number in (size, *ends)):
        return len(range(size)[item])  # type: ignore[arg-type]
    if abs(item.step) == 1 and ends == (None, None):
        return size
    if item.step != 1 or any(
        isinstance(e, sizes.Product) and sizes.lower_bound(e) < 0 for e in ends
    ):
        return None

    def clamped(end: Size) -> Size:
        assert size is not None
        if isinstance(end, int) and end < 0:
            return sizes.maximum(sizes.total([size, end]), 0)
        return sizes.minimum(end, size)

    stop = size if item.stop is None else clamped(item.stop)
    return sizes.maximum(sizes.difference(stop, clamped(item.start or 0)), 0)


@rule("StridedSlice")
def strided_slice(site: Site) -> Rule:
    return _Window(site, site.shape(0), constants.index(site), 1)


@rule("StridedSliceGrad")
def strided_slice_gradient(site: Site) -> Rule:
    return _Window(site, site.entries(0), constants.index(site), 1)


@rule("Slice")
def window(site: Site) -> Rule:
    def item(begin: Size | None, length: Size | None) -> slice:
        if begin is None or length is None:
            return slice(sizes.UNKNOWN, sizes.UNKNOWN, 1)
        return slice(begin, None if length == -1 else sizes.total([begin, length]), 1)

    return _Window(site, site.shape(0), list(map(item, site.entries(1), site.entries(2))), 1)


@rule("XlaDynamicUpdateSlice")
def update_slice(site: Site) -> Rule:
    """An update that is as long as an axis starts at 0 there, whatever start is given."""
    axes = list(range(site.rank(0)))
    return Axes(site, {0: axes, 1: axes}, [axes], given={0: site.shape(0)})


def _named(name: str, count: int) -> list[Hashable]:
    if count < 0:
        raise NoRuleError
    return [(name, number) for number in range(count)]


@rule("GatherV2 ResourceGather")
def gather(site: Site) -> Rule:
    rank, batch = site.rank(0), site.op.attr("batch_dims")
    batch = batch + site.rank(1) if batch < 0 else batch
    axis = site.axes(2, rank)[0] if site.op.type == "GatherV2" else batch
    shared, before = _named("shared", batch), _named("before", axis - batch)
    chosen, after = _named("chosen", site.rank(1) - batch), _named("after", rank - axis - 1)
    inputs = {0: [*shared, *before, None, *after], 1: [*shared, *chosen]}
    whole = inputs[0] if site.op.type == "ResourceGather" else ()
    return Axes(site, inputs, [[*shared, *before, *chosen, *after]], whole=whole)


def _depth(site: Site, indices: int) -> int:
    depth = site.shape(indices)[-1] if site.rank(indices) else None
    if not isinstance(depth, int):
        raise NoRuleError
    return depth


@rule("GatherNd ResourceGatherNd")
def gather_nd(site: Site) -> Rule:
    depth = _depth(site, 1)
    chosen, after = _named("chosen", site.rank(1) - 1), _named("after", site.rank(0) - depth)
    inputs = {0: [*[None] * depth, *after], 1: chosen}
    return Axes(
        site, inputs, [[*chosen, *after]], whole=[] if site.op.type == "GatherNd" else after
    )


@rule("ScatterNd")
def scatter_nd(site: Site) -> Rule:
    depth, shape = _depth(site, 0), site.entries(2)
    chosen, after = _named("chosen", site.rank(0) - 1), _named("after", len(shape) - depth)
    result = [*[None] * depth, *after]
    inputs = {0: chosen, 1: [*chosen, *after]}
    return Axes(site, inputs, [result], {2: result}, otherwise=PARTIAL, given={0: shape})


@rule("UnsortedSegmentSum")
def segment_sum(site: Site) -> Rule:
    chosen, after = _named("chosen", site.rank(1)), _named("after", site.rank(0) - site.rank(1))
    shape = [*site.entries(2), *site.shape(0)[len(chosen) :]]
    inputs = {0: [*chosen, *after], 1: chosen}
    table = [None, *after]
    return AddedToRows(
        site, inputs, [table], otherwise=PARTIAL, given={0: shape}, places=(1, 0), length=2
    )


@rule("Bincount DenseBincount")
def bincount(site: Site) -> Rule:
    axes = list(range(site.rank(0)))
    inputs = {0: axes} if site.shape(2) == (0,) else {0: axes, 2: axes}
    by_example = site.op.type == "DenseBincount" and len(axes) == 2
    shape = [*(site.shape(0)[:1] if by_example else ()), *site.entries(1)]
    sums = None if site.op.attr("binary_output") else PARTIAL
    return Axes(site, inputs, [[0] if by_example else []], otherwise=sums, given={0: shape})
