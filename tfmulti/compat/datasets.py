"""Read a tf.data pipeline backwards, and redo its last transformations on another input.

A pipeline is a tree of datasets, here called nodes, each of which is one transformation of its
inputs. A note is an object that tfmulti attaches to a node, to find it again in `fit`.
"""

import math
import os
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

import tensorflow as tf

from tfmulti.aliases import Function, Nest, NestFunction, Tensor
from tfmulti.compat.graph import reading
from tfmulti.compat.patching.hooks import find

Note = TypeVar("Note")
Transformation = Callable[[tf.data.Dataset], tf.data.Dataset]

# tf.data has no public way to ask what a dataset does, or to trace as `map` traces.
_Wrapper = find("tensorflow.python.data.ops.structured_function:StructuredFunctionWrapper")
# Its functions take ragged and sparse values in an encoding of its own.
to_tensors = find("tensorflow.python.data.util.structure:to_tensor_list")
tensor_specs = find("tensorflow.python.data.util.structure:get_flat_tensor_specs")
from_tensors = find("tensorflow.python.data.util.structure:from_compatible_tensor_list")

# Tensors of a node that have no effect on which examples it gives.
_NO_ARGUMENTS = {
    *("_variant_tensor_attr", "_tensors", "_filenames", "_seed", "_seed2", "_cycle_length"),
    *("_buffer_size", "_buffer_output_elements", "_prefetch_input_elements"),
    *("_num_parallel_calls", "_num_parallel_reads"),
}
# The functions of these nodes decide which examples there are.
CHOOSING = frozenset({"filter", "flatmap", "interleave", "takewhile"})
# After these nodes, a padded batch is still padded as it was.
_KEEPING = {
    *("assertcardinality", "cache", "options", "prefetch", "repeat"),
    *("shard", "shuffle", "skip", "take"),
}

_REAPPLY: dict[str, Callable[[tf.data.Dataset, tf.data.Dataset], tf.data.Dataset]] = {
    "prefetch": lambda old, new: new.prefetch(int(tf.get_static_value(old._buffer_size))),
    "options": lambda old, new: new.with_options(old.options()),
    "take": lambda old, new: new.take(old._count),
    "skip": lambda old, new: new.skip(old._count),
    "repeat": lambda old, new: new.repeat(old._count),
    "assertcardinality": lambda old, new: new.apply(
        tf.data.experimental.assert_cardinality(old._expected_cardinality)
    ),
    "batch": lambda old, new: new.batch(
        old._batch_size, old._drop_remainder, getattr(old, "_num_parallel_calls", None)
    ),
}


class Traced(Protocol):
    """A function of a dataset as tf.data has traced it."""

    function: Function
    output_structure: Nest  # of specs
    _func: NestFunction


def kind(dataset: tf.data.Dataset) -> str:
    """A pipeline's last transformation in lower case, such as "map", "batch" or "shuffle"."""
    name = type(dataset).__name__.strip("_").removesuffix("V2").removesuffix("Dataset")
    return name.removeprefix("Parallel").lower()


def inputs(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The datasets that the last node reads."""
    return list(dataset._inputs())


def with_input(dataset: tf.data.Dataset, source: tf.data.Dataset) -> tf.data.Dataset:
    """Record the input of a dataset made from a raw op, which also keeps that input alive."""
    dataset._inputs = lambda: [source]
    return dataset


def walk(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """Every node of a pipeline, from the last to the first."""
    yield dataset
    for earlier in inputs(dataset):
        yield from walk(earlier)


def repeats_for_ever(dataset: tf.data.Dataset) -> bool:
    """Whether the pipeline ends in `repeat()`, with at most prefetching and options after it."""
    while kind(dataset) in ("prefetch", "options") and not has_note(dataset):
        (dataset,) = inputs(dataset)
    return kind(dataset) == "repeat" and int(dataset._count) < 0


def reapply(node: tf.data.Dataset, source: tf.data.Dataset) -> tf.data.Dataset:
    """Do to `source` what `node`, which runs no function, did to its own input."""
    return _REAPPLY[kind(node)](node, source)


def functions(dataset: tf.data.Dataset) -> list[Traced]:
    """The functions of the last node as they were traced."""
    return list(dataset._functions())


def operations(dataset: tf.data.Dataset) -> list[tf.Operation]:
    """The ops that the functions of the last node run."""
    graphs = (traced.function.graph for traced in functions(dataset))
    return [op for graph in graphs for op in reading.operations(graph)]


def trace(fn: NestFunction, spec: Nest) -> Traced:
    """Trace `fn` as `map` would on elements of `spec`."""
    traced: Traced = _Wrapper(fn, "Dataset.map()", input_structure=spec)
    return traced


def python_function(traced: Traced) -> NestFunction:
    """The user's function behind a traced one."""
    return traced._func


def with_autograph(fn: NestFunction) -> NestFunction:
    """`fn` as `map` calls it. The public `to_graph` refuses partials and callable objects."""
    context = find("tensorflow.python.autograph.core.ag_ctx")
    enabled = context.ControlStatusCtx(context.Status.ENABLED)
    converted: NestFunction = find("tensorflow.python.autograph.impl.api:tf_convert")(fn, enabled)
    return converted


def is_parallel(node: tf.data.Dataset) -> bool:
    """Whether it was given `num_parallel_calls`."""
    return hasattr(node, "_num_parallel_calls")


def keeps_order(node: tf.data.Dataset) -> bool:
    """False if the node was allowed to hand on whichever element is ready first."""
    asked = getattr(node, "_deterministic", None)
    return asked != "false" and node.options().deterministic is not False


def sources(node: tf.data.Dataset) -> list[tf.data.Dataset]:
    """`inputs`, or for a reader the dataset of its files' names, which not all of them report."""
    names = vars(node).get("_filenames")
    return [names] if isinstance(names, tf.data.Dataset) else inputs(node)


def columns(node: tf.data.Dataset) -> list[Tensor]:
    """The dense, ragged and sparse arrays that a source was given, or the names of its files."""
    if tf.is_tensor(names := vars(node).get("_filenames")):
        return [tf.reshape(names, [-1])]
    if kind(node) not in ("tensor", "tensorslice"):
        return []
    spec = node.element_spec
    if any(isinstance(part, tf.data.DatasetSpec) for part in tf.nest.flatten(spec)):
        return []
    whole = from_tensors(batch_spec(spec) if kind(node) == "tensorslice" else spec, node._tensors)
    return [part for part in tf.nest.flatten(whole) if tf.is_tensor(part)]


def arguments(node: tf.data.Dataset) -> list[tf.Tensor]:
    """The other tensors that decide what a node gives, in the order of its parameters."""
    held = [value for name, value in vars(node).items() if name not in _NO_ARGUMENTS]
    held += node._tensors if kind(node) == "list" else []
    return [
        value
        for value in tf.nest.flatten([v for v in held if isinstance(v, tf.Tensor | list | tuple)])
        if isinstance(value, tf.Tensor)
    ]


def ordering(node: tf.data.Dataset) -> list[object]:
    """The numbers that change only the order of a node's examples. Some go by the machine."""
    names = [
        "_cycle_length",
        "_num_parallel_reads",
        *(["_buffer_size"] if kind(node) == "shuffle" else []),
    ]
    given = [int(number) for number in map(vars(node).get, names) if number is not None]
    return [os.cpu_count() if number == tf.data.AUTOTUNE else number for number in given]


def counts_from(node: tf.data.Dataset) -> int | None:
    """The first number, if this is the node from which `enumerate` takes its numbers."""
    if kind(node) != "variant" or node.element_spec != tf.TensorSpec([], tf.int64):
        return None
    graph = tf.compat.v1.GraphDef.FromString(node._as_serialized_graph().numpy())
    is_range = {op.op for op in graph.node} <= {"Const", "RangeDataset", "_Retval"}
    return int(next(iter(node), 0)) if is_range else None


def shuffle_seeds(node: tf.data.Dataset) -> list[int]:
    """The pair of seeds of a `shuffle`, both 0 if the user gave it none."""
    return [0, 0] if hasattr(node, "_tfmulti_unseeded") else [int(node._seed), int(node._seed2)]


def as_unseeded(node: tf.data.Dataset) -> tf.data.Dataset:
    """Note that a `shuffle` has its seed from tfmulti, and so only for this run."""
    node._tfmulti_unseeded = True
    return node


def undistributed(dataset: object) -> tf.data.Dataset | None:
    """The dataset from which a strategy has made this one."""
    if not isinstance(dataset, tf.distribute.DistributedDataset):
        return None
    return (vars(dataset).get("_datasets") or [vars(dataset).get("_original_dataset")])[0]


def is_auto_sharded(dataset: tf.distribute.DistributedDataset) -> bool:
    """Whether TensorFlow drops all but this worker's share of the dataset that it was given."""
    whole, off = vars(dataset).get("_original_dataset"), tf.data.experimental.AutoShardPolicy.OFF
    return whole is not None and whole.options().experimental_distribute.auto_shard_policy != off


def padding_values(dataset: object) -> list[tf.Tensor] | None:
    """What `padded_batch` pads each tensor with, if this distributed dataset ends in one."""
    node = undistributed(dataset)
    while node is not None and kind(node) in _KEEPING:
        (node,) = inputs(node)
    if node is None or kind(node) != "paddedbatch":
        return None
    return list(tf.nest.flatten(node._padding_values))


def without_prefetch(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Keras's dataset over Python code, such that the code runs only when a batch is asked for."""
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return (inputs(dataset)[0] if kind(dataset) == "prefetch" else dataset).with_options(options)


class Reader:
    """One pass over a dataset, in which no op fails at the end of the data.

    An eager op that fails passes its error to the copies between devices that other threads have
    under way. Keras would take such an OutOfRangeError for the end of the epoch.
    """

    def __init__(
        self, dataset: tf.data.Dataset, flatten: Callable[[Nest], list[Tensor]], length: int
    ) -> None:
        """`flatten` lists an element's tensors, and `length` is as `cardinality` gives it."""
        self._certain = math.inf if length == tf.data.INFINITE_CARDINALITY else length
        specs, leaves = tensor_specs(dataset.element_spec), tf.nest.flatten(dataset.element_spec)
        self._is_dense = leaves == specs and all(type(leaf) is tf.TensorSpec for leaf in leaves)
        self._spec, self._flatten = dataset.element_spec, flatten
        self._iterator = iter(dataset)
        self._resource = self._iterator._iterator_resource
        self._types = {
            "output_types": [spec.dtype for spec in specs],
            "output_shapes": [spec.shape for spec in specs],
        }

    def __iter__(self) -> "Reader":
        return self

    def __next__(self) -> list[Tensor]:
        self._certain -= 1
        tensors = self._next() if self._certain >= 0 else self._next_if_any()
        # Putting an element's structure together costs more than the read.
        return tensors if self._is_dense else self._flatten(from_tensors(self._spec, tensors))

    def _next(self) -> list[tf.Tensor]:
        try:
            return list(tf.raw_ops.IteratorGetNext(iterator=self._resource, **self._types))
        except tf.errors.OutOfRangeError:  # `repeat` calls even an empty dataset infinite
            raise StopIteration from None

    def _next_if_any(self) -> list[tf.Tensor]:
        with tf.device(self._resource.device):
            found = tf.raw_ops.IteratorGetNextAsOptional(iterator=self._resource, **self._types)
            if not tf.raw_ops.OptionalHasValue(optional=found):
                raise StopIteration
            return list(tf.raw_ops.OptionalGetValue(optional=found, **self._types))


def example_spec(spec: Nest) -> Nest:
    """The spec of one example of a batch."""
    return tf.nest.map_structure(lambda part: part._unbatch(), spec)


def batch_spec(spec: Nest) -> Nest:
    """The spec of a batch of any number of examples."""
    return tf.nest.map_structure(lambda part: part._batch(None), spec)


def with_note(dataset: tf.data.Dataset, note: object) -> tf.data.Dataset:
    """An equal dataset that carries `note`. Datasets made from it do not."""
    noted = dataset.with_options(tf.data.Options())
    noted._tfmulti_note = note
    return noted


def has_note(dataset: tf.data.Dataset) -> bool:
    return hasattr(dataset, "_tfmulti_note")


def find_note(
    dataset: object, wanted: type[Note], through: frozenset[str]
) -> tuple[Note, Transformation] | None:
    """The note behind trailing nodes of the kinds in `through`, and a way to redo those nodes."""
    note = getattr(dataset, "_tfmulti_note", None)
    if isinstance(note, wanted):
        return note, lambda source: source
    if not isinstance(dataset, tf.data.Dataset) or kind(dataset) not in through:
        return None
    found = find_note(inputs(dataset)[0], wanted, through)
    if found is None:
        return None
    earlier = found[1]
    return found[0], lambda source: reapply(dataset, earlier(source))
