"""What a partitioned step communicates, and how much of its work is split."""

import collections
import dataclasses
import math

from tfmulti.devices.grid import Axis
from tfmulti.partition.lowering.collectives import COLLECTIVES
from tfmulti.partition.nodes import Block, Transfer
from tfmulti.partition.shapes import sizes
from tfmulti.partition.traced import Op


@dataclasses.dataclass(frozen=True)
class GatheredTensor:
    """A split tensor that an op needs whole."""

    op: Op | None
    size: int  # in bytes


@dataclasses.dataclass
class Summary:
    """For one run of a step. Sizes that only the run knows, and passes of loops, are estimates."""

    collectives: int = 0
    reduced: int = 0  # bytes that are all-reduced
    sparse: int = 0  # bytes of sparse gradients that are all-gathered
    scattered: int = 0  # bytes that are reduce-scattered
    shards: int = 0  # bytes that are all-gathered because variables are sharded
    # All of those bytes, and those of `gathers`, by the name of the mesh's axis.
    by_axis: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    gathers: list[GatheredTensor] = dataclasses.field(default_factory=list)
    batch_parts: int = 1  # into which a large enough batch is divided
    split_work: int = 0
    whole_work: int = 0
    traffic: list[int] = dataclasses.field(default_factory=list)  # bytes; 0 begins a collective
    fallback: str = ""  # why less is split than the rules would allow
    inside_xla: bool = False  # the collectives are compiled with the rest
    why_outside: str = ""

    @property
    def split_share(self) -> float:
        """Of the work on examples. The optimizer's is left out, since every device repeats it."""
        total = self.split_work + self.whole_work
        return self.split_work / total if total else math.nan

    def count(self, block: Block, last: Axis, repeats: int = 1) -> "Summary":
        """Add the nodes of a scheduled block. `last` is the last axis of the mesh."""
        for node in block.nodes:
            if node.type in COLLECTIVES or node.leads:
                self.collectives += repeats
            if node.type in COLLECTIVES:
                self.traffic.append(0)
            self.split_work += repeats * node.split_work
            self.whole_work += repeats * node.whole_work
            if node.transfer:
                self._carry(node.transfer, node.axis or last, repeats)
            for body in node.bodies:
                self.count(body, last, repeats * node.repeats)
        return self

    def _carry(self, transfer: Transfer, axis: Axis, repeats: int) -> None:
        size = repeats * sizes.elements(transfer.shape) * transfer.dtype.size
        self.traffic.append(size)
        self.by_axis[axis.name] += 0 if transfer.kind == "result" else size
        match transfer.kind:
            case "all-reduce":
                self.reduced += size
            case "sparse gradient":
                self.sparse += size
            case "reduce-scatter":
                self.scattered += size
            case "shards":
                self.shards += size
            case "all-gather":
                self.gathers.append(GatheredTensor(transfer.op, size))
