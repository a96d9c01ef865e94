"""Model parallelism."""

from tfmulti.model_parallel.split import is_split as is_split
