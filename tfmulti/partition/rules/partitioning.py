"""What `propagation.py` offers to the modules that partition more than one op at a time."""

from collections.abc import Sequence
from typing import Any, Protocol

from tfmulti.partition.conversions import Converter
from tfmulti.partition.layouts import Site, Value
from tfmulti.partition.nodes import Block, Builder, Node, Tensor
from tfmulti.partition.rules.base import PartlyKnown
from tfmulti.partition.shapes.shape_tensors import ShapeTensors
from tfmulti.partition.traced import Function


class Partitioning(Protocol):
    """`Propagation` describes each of these."""

    builder: Builder
    shapes: ShapeTensors
    convert: Converter

    def run(
        self,
        function: Function,
        arguments: Sequence[Value],
        block: Block,
        waits: Sequence[Node] = (),
    ) -> list[Value]: ...
    def computed(self, site: Site) -> Sequence[Value]: ...
    def whole(self, site: Site, shapes: list[PartlyKnown]) -> list[Value]: ...
    def value(self, tensor: Tensor, shape: PartlyKnown, **fields: Any) -> Value: ...
    def fields(self, site: Site) -> dict[str, Any]: ...
    def add(self, site: Site, tensors: Sequence[Tensor]) -> list[Tensor]: ...
