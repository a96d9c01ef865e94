"""Follow `tf.range(batch_size)`, with which each example often picks from its own entries.

The numbers depend on an example's place in the batch, but what it picks with them does not. That is
how `tf.vectorized_map` and `tf.gather_nd` with `batch_dims` work.
"""

from tfmulti.partition.layouts import REPLICATED, Site, Split, Value
from tfmulti.partition.nodes import Tensor
from tfmulti.partition.propagation import Propagation
from tfmulti.partition.rules.base import PartlyKnown
from tfmulti.partition.shapes.sizes import Size

_COPIES = ("BroadcastTo", "ExpandDims", "Identity", "Reshape", "Squeeze", "Tile", "Transpose")


class Numbering:
    """Knows the tensors in which each entry is the number of the example that it belongs to."""

    def __init__(self, propagation: Propagation, batch: Split) -> None:
        self._propagation, self._batch = propagation, batch
        # Each such tensor has a twin, which depends on the same things except the numbers.
        self._numbers: dict[Tensor, Tensor] = {}
        self._indices: dict[Tensor, Tensor] = {}  # likewise, where only the first column has them

    def output(self, site: Site) -> Value | None:
        """The output of an op that makes the numbers or picks with them, and else None."""
        op, inputs, batch = site.op, site.inputs, self._batch
        if op.type == "Range" and list(map(scalar, inputs)) == [0, batch.period, 1]:
            numbers = self._value(site, [batch.division.start], batch)
            self._numbers[numbers.tensor] = Tensor(site.block.add(op.type, [], op.dtypes))
            return numbers
        if op.type == "SelectV2" and inputs[1].tensor in self._numbers and self._spares_one(site):
            return inputs[1]
        if op.type not in ("CropAndResize", "GatherNd", "GatherV2") or not is_batch(
            inputs[0], batch
        ):
            return None
        chooser = inputs[2 if op.type == "CropAndResize" else 1]
        twin, layout = self._numbers.get(chooser.tensor), chooser.layout
        if op.type == "GatherNd":
            is_column = (chooser.shape or ())[-1:] == (1,)
            twin = twin if is_column else self._indices.get(chooser.tensor)
        if twin is None or not isinstance(layout, Split) or not op.shapes or op.shapes[0] is None:
            return None
        if op.type == "GatherV2" and (scalar(inputs[2]) != 0 or op.attr("batch_dims")):
            return None
        used = [inputs[0].tensor, twin]
        if op.type == "CropAndResize":
            if (inputs[1].shape or ())[:1] != chooser.shape:
                return None
            convert = self._propagation.convert
            used += [
                convert(inputs[1], layout, op).tensor,
                convert(inputs[3], REPLICATED, op).tensor,
            ]
        leading = (chooser.shape or ())[: -1 if op.type == "GatherNd" else None]
        rest = op.shapes[0][len(leading) :]
        if rest and op.type != "CropAndResize":
            rest = (inputs[0].shape or ())[-len(rest) :]  # type: ignore[assignment]
        return self._value(site, used, layout, [*leading, *rest])

    def follow(self, site: Site, output: Value) -> None:
        """Note whether the output of an op that has run on slices holds the numbers too."""
        op, node = site.op, output.tensor.node
        if not isinstance(output.layout, Split) or node.type != op.type or not node.inputs:
            return
        first, *rest = node.inputs
        is_copy = op.type in _COPIES or (op.type == "Pack" and not rest)
        is_copy |= op.type == "Cast" and output.dtype.is_integer and output.dtype.size >= 4
        is_copy |= op.type == "Mul" and _is_ones(site.inputs[1])  # as in `tf.meshgrid`
        known, twin = self._numbers, self._numbers.get(first)
        if not is_copy:
            axis = op.attr("axis") if op.type == "Pack" else scalar(site.inputs[-1])
            if op.type not in ("ConcatV2", "Pack") or axis not in (-1, len(output.shape or ()) - 1):
                return
            known = self._indices
        if twin:
            known[output.tensor] = Tensor(
                site.block.add(op.type, [twin, *rest], op.dtypes, name=op.name)
            )

    def _spares_one(self, site: Site) -> bool:
        """Whether this is `where(batch_size > 1, numbers, 0)`, which equals the numbers."""
        test = site.inputs[0].origin
        if test is None or test.op.type != "Greater" or scalar(site.inputs[2]) != 0:
            return False
        return list(map(scalar, test.inputs)) == [self._batch.period, 1]

    def _value(
        self, site: Site, inputs: list[Tensor], layout: Split, shape: PartlyKnown = None
    ) -> Value:
        node = site.block.add(site.op.type, inputs, site.op.dtypes, name=site.op.name)
        return self._propagation.value(Tensor(node), shape or [layout.period], layout=layout)


def scalar(value: Value) -> Size | None:
    """The value of a scalar, if it is known."""
    return None if value.known is None or value.known.ndim else value.known.item()


def is_batch(value: Value, batch: Split) -> bool:
    """Whether the first axis has one entry for each example."""
    return value.layout == batch and (value.shape or ())[:1] == (batch.period,)


def _is_ones(value: Value) -> bool:
    maker = value.origin or value.converted.get(REPLICATED, value).origin
    return maker is not None and maker.op.type == "Fill" and scalar(maker.inputs[1]) == 1
