"""An unbatched `tf.data.Dataset` as a source."""

import enum

import numpy as np
import tensorflow as tf

from tfmulti.aliases import Nest
from tfmulti.compat import datasets
from tfmulti.data.maps import draws
from tfmulti.data.order import Order, shuffled, with_length
from tfmulti.data.sharding import Part
from tfmulti.data.sources.base import Hidden, Streamed, buffer_examples
from tfmulti.data.sources.subsets import Subset
from tfmulti.errors import Error
from tfmulti.log import logger
from tfmulti.partition.effects import PYTHON

# These transformations, and these ops inside a function, draw numbers or hide what they do.
_UNKNOWABLE = frozenset({"random", "variant", "directedinterleave", "dataservice"})
_UNKNOWABLE_OPS = ("GeneratorDataset", "RandomDataset", "RandomShuffle", "ShuffleDataset")
# These choose or group examples by their place, so another order gives other examples.
_BY_PLACE = frozenset({"batch", "scan", "shard", "skip", "take", "takewhile", "window", "zip"})


class _Epochs(enum.Enum):
    """What all readings of a source have in common."""

    ORDER = "the same examples in the same order"
    EXAMPLES = "the same examples, in any order"
    UNKNOWN = "whatever its Python code or nested datasets give"
    NOTHING = "other examples each time"


def _content(example: Nest) -> tf.Tensor:
    return tf.strings.join(
        [tf.io.serialize_tensor(part) for part in tf.nest.flatten(example, True)]
    )


def _by_content(examples: tf.data.Dataset, part: Part) -> tf.data.Dataset:
    """A worker's examples, of a stream that holds the same examples everywhere, in any order."""

    @tf.autograph.experimental.do_not_convert
    def mine(*example: Nest) -> tf.Tensor:
        return part.owns(tf.strings.to_hash_bucket_fast(_content(example), part.batch_size))

    return examples.filter(mine)


def _what_repeats(examples: tf.data.Dataset) -> _Epochs:
    nodes = list(datasets.walk(examples))
    kinds = {datasets.kind(node) for node in nodes}
    functions = [function.function for node in nodes for function in datasets.functions(node)]
    ops = [op for node in nodes for op in datasets.operations(node)]
    types = {op.type for op in ops}
    captured = {tensor.dtype for function in functions for tensor in function.captured_inputs}
    random = any(function.graph.variables for function in functions) or any(map(draws.is_draw, ops))
    nested = tf.variant in captured or any(name.startswith(_UNKNOWABLE_OPS) for name in types)
    if nested or kinds & _UNKNOWABLE or (random and kinds & datasets.CHOOSING):
        return _Epochs.NOTHING if random else _Epochs.UNKNOWN
    if "shuffle" not in kinds and all(map(datasets.keeps_order, nodes)):
        return _Epochs.ORDER
    if random or kinds & _BY_PLACE:
        return _Epochs.NOTHING
    return _Epochs.UNKNOWN if types & PYTHON else _Epochs.EXAMPLES


def _only(examples: tf.data.Dataset, epochs: _Epochs, subset: Subset) -> tf.data.Dataset:
    length = int(examples.cardinality())
    if epochs is _Epochs.NOTHING or length == tf.data.INFINITE_CARDINALITY:
        raise Error(
            "validation_split cannot recognise this dataset's examples from one epoch to the next, "
            "because it repeats for ever, or is shuffled and then changed at random or cut. Pass "
            "it without those steps: use shuffle=True to shuffle, and `parse` or "
            "tfmulti.map_on_device to augment."
        )
    if epochs is _Epochs.UNKNOWN and subset.validation:
        logger.warning(
            "validation_split goes by the content of this dataset's examples. If its code changes "
            "them at random, validation will see examples that were trained on."
        )
    if epochs is not _Epochs.ORDER:
        inside = tf.autograph.experimental.do_not_convert(
            lambda *example: subset.holds(_content(example))
        )
        return examples.filter(inside)
    if length < 0:
        kept = examples.enumerate().filter(lambda at, _: subset.holds(tf.strings.as_string(at)))
        return kept.map(lambda _, example: example)
    chosen = np.zeros(length, bool)
    chosen[subset.numbers(length)] = True
    mask = tf.constant(chosen)
    kept = examples.enumerate().filter(lambda at, _: tf.gather(mask, at))
    return with_length(kept.map(lambda _, example: example), int(chosen.sum()))


def _buffer(spec: Nest) -> int:
    parts = tf.nest.flatten(spec)
    if all(isinstance(part, tf.TensorSpec) and part.dtype != tf.string for part in parts):
        sizes = [(part.shape.num_elements(), part.dtype.size) for part in parts]
        if all(count is not None for count, _ in sizes):
            return buffer_examples(sum(count * size for count, size in sizes))
    return 10_000


def stream(source: tf.data.Dataset) -> Streamed:
    """The source for a dataset of single examples."""
    epochs = _what_repeats(source)

    def examples(part: Part, order: Order | None, subset: Subset | None) -> tf.data.Dataset | None:
        if part.count > 1 and epochs not in (_Epochs.ORDER, _Epochs.EXAMPLES):
            return None
        own = _only(source, epochs, subset) if subset else source
        if part.count > 1:
            own = part.by_position(own) if epochs is _Epochs.ORDER else _by_content(own, part)
        return shuffled(own, _buffer(source.element_spec), order, part.index) if order else own

    return Streamed(examples, Hidden(dataset=source), repeats=epochs is _Epochs.ORDER)
