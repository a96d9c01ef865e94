"""The rules, by family. An op that has none here gets its inputs whole."""

from tfmulti.partition.rules import (
    contractions,
    elementwise,
    images,
    indexing,
    lists,
    random,
    reductions,
    sequences,
    shapes,
    strings,
    tables,
)
from tfmulti.partition.rules.base import RULES

__all__ = [
    "RULES",
    "contractions",
    "elementwise",
    "images",
    "indexing",
    "lists",
    "random",
    "reductions",
    "sequences",
    "shapes",
    "strings",
    "tables",
]
