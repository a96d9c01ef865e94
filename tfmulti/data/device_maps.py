"""Maps that run inside the step, on each replica's slice and device."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfmulti.compat import datasets

# Links that never look inside an element, so a map means the same before and after them.
BLIND = frozenset({"prefetch", "options", "take", "skip", "repeat", "assertcardinality"})


@dataclasses.dataclass(frozen=True)
class Deferred:
    """The note on a dataset that equals `source` with `maps` applied."""

    source: tf.data.Dataset
    maps: Callable[[Any], Any]


def detach(dataset: tf.data.Dataset) -> tuple[tf.data.Dataset, Callable[[Any], Any] | None]:
    """The dataset without its on-device maps, and a function that applies them to an element."""
    found = datasets.find_note(dataset, Deferred, BLIND)
    if found is None:
        return dataset, None
    deferred, redo = found
    return redo(deferred.source), deferred.maps
