"""An unbatched `tf.data.Dataset` as a source."""

from typing import Any

import tensorflow as tf

from tfmulti.compat import datasets
from tfmulti.data import draws, op_kinds, programs
from tfmulti.data.sharding import Part
from tfmulti.data.sources import Order, Streamed, buffer_rows, shuffle_rows

# These links, and these ops inside a function, draw numbers or hide what they do.
_UNKNOWABLE = frozenset({"random", "variant", "directedinterleave", "dataservice"})
_UNKNOWABLE_OPS = ("GeneratorDataset", "RandomDataset", "RandomShuffle", "ShuffleDataset")
# With these, a function decides which rows there are.
_CHOOSING = frozenset({"filter", "flatmap", "interleave", "takewhile"})
# These choose or group rows by their place, so another order gives other rows.
_BY_PLACE = frozenset({"batch", "scan", "shard", "skip", "take", "takewhile", "window", "zip"})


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
    functions = [each.function for link in links for each in datasets.functions(link)]
    ops = [op for function in functions for op in programs.operations(function.graph)]
    types = {op.type for op in ops}
    captured = {tensor.dtype for function in functions for tensor in function.captured_inputs}
    random = any(function.graph.variables for function in functions) or any(map(draws.is_draw, ops))
    nested = tf.variant in captured or any(name.startswith(_UNKNOWABLE_OPS) for name in types)
    if nested or kinds & _UNKNOWABLE or (random and kinds & _CHOOSING):
        return None
    if "shuffle" not in kinds and all(map(datasets.keeps_order, links)):
        return part.by_position(rows)
    if random or types & op_kinds.PYTHON or kinds & _BY_PLACE:
        return None
    return _by_content(rows, part)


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
        return shuffle_rows(own, _buffer(source.element_spec), order.seed, part)

    return rows
