"""Does a traced function treat each example alone? `split_model` and vectorized maps ask here."""

from tfmulti.partition.mixing.proof import Mixing, Verdict, examine

__all__ = ["Mixing", "Verdict", "examine"]
