"""An unbatched `tf.data.Dataset` as a source."""

from typing import Any

import tensorflow as tf

from tfmulti.compat import datasets
from tfmulti.data import draws, op_kinds, programs
from tfmulti.data.sharding import Part
from tfmulti.data.sources import Order, Streamed, buffer_rows

# These links draw numbers, or hide what they do.
_UNKNOWABLE = frozenset({"random", "variant", "directedinterleave", "dataservice"})


def _by_content(rows: tf.data.Dataset, part: Part) -> tf.data.Dataset:
    """A worker's rows, of a stream that holds the same rows everywhere, in any order."""

    @tf.autograph.experimental.do_not_convert
    def mine(*row: Any) -> tf.Tensor:
        parts = [tf.io.serialize_tensor(each) for each in tf.nest.flatten(row, True)]
        return part.owns(tf.strings.to_hash_bucket_fast(tf.strings.join(parts), part.batch_size))

    return rows.filter(mine)


def _own_rows(rows: tf.data.Dataset, part: Part) -> tf.data.Dataset | None:
    if part.count == 1:
        return rows
    links = list(datasets.links(rows))
    kinds = {datasets.kind(link) for link in links}
    traced = [each.function.graph for link in links for each in datasets.functions(link)]
    ops = [op for graph in traced for op in programs.operations(graph)]
    reordered = "shuffle" in kinds or not all(map(datasets.keeps_order, links))
    random = any(graph.variables for graph in traced) or any(map(draws.is_draw, ops))
    python = any(op.type in op_kinds.PYTHON for op in ops)
    nested = any("Shuffle" in op.type and "Dataset" in op.type for op in ops)
    # These choose or group rows by their place, and a filter may draw lots.
    selects = bool(kinds & {"take", "skip", "shard", "zip", "batch", "window", "scan"})
    if (
        kinds & _UNKNOWABLE
        or nested
        or (python and "flatmap" in kinds)
        or (random and "filter" in kinds)
    ):
        return None
    if not reordered:
        return part.by_position(rows)
    return None if random or python or selects else _by_content(rows, part)


def _buffer(spec: Any) -> int:
    parts = tf.nest.flatten(spec)
    if all(isinstance(part, tf.TensorSpec) and part.dtype != tf.string for part in parts):
        sizes = [(part.shape.num_elements(), part.dtype.size) for part in parts]
        if all(count is not None for count, _ in sizes):
            return buffer_rows(sum(count * size for count, size in sizes))
    return 10_000


def stream(source: tf.data.Dataset) -> Streamed:
    def rows(part: Part, order: Order | None) -> tf.data.Dataset | None:
        own = _own_rows(source, part)
        if own is None or order is None:
            return own
        return own.shuffle(_buffer(source.element_spec), draws.mix(order.seed, part.index))

    return rows
