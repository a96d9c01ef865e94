"""Does a traced function treat each example alone? `offload` and `split_model` ask here."""

from tfmulti.partition.mixing.proof import Mixing, Verdict, examine

__all__ = ["Mixing", "Verdict", "examine"]
