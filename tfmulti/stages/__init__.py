"""Model parallelism."""

from tfmulti.stages.split import is_split as is_split
