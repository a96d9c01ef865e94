"""A pipeline as a tree of stages, with all that decides which examples each of them gives."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfmulti.aliases import Array, Function, Tensor
from tfmulti.compat import datasets
from tfmulti.compat.graph import reading
from tfmulti.data import builders
from tfmulti.data.maps import draws
from tfmulti.multiworker import fingerprints
from tfmulti.partition.effects import PYTHON
from tfmulti.partition.rules import random

READERS = frozenset({"csv", "fixedlengthrecord", "textline", "tfrecord"})
OURS = "tfmulti.dataset"

_UNCHANGING = frozenset({"assertcardinality", "cache", "options", "prefetch"})
_KNOWN_SOURCES = READERS | {OURS, "counter", "list", "random", "range", "tensor", "tensorslice"}
_READING_OPS = ("CSVDataset", "FixedLengthRecordDataset", "TextLineDataset", "TFRecordDataset")
_HIDING_OPS = ("GeneratorDataset", "LoadDataset", "MatchingFiles", "SqlDataset")
_DRAWING_OPS = ("RandomDataset", "ShuffleDataset")


@dataclasses.dataclass(frozen=True)
class DatasetStage:
    """One transformation, or with no inputs a source."""

    kind: str
    inputs: Sequence["DatasetStage"] = ()
    columns: Sequence["Array | Tensor"] = ()  # a source's examples, or the names of its files
    functions: Sequence[Function] = ()
    arguments: Sequence[Tensor] = ()
    order: object = None  # equal where the examples come in one order, given the same draws
    seeds: object = None  # the same for its random draws
    is_unseeded: bool = False  # it orders or chooses examples by chance
    span: tuple[int, int] | None = None  # the places that `skip` and `take` leave
    hides_names: bool = False  # of its files, from the user's functions

    def walk(self) -> Iterator["DatasetStage"]:
        yield self
        for earlier in self.inputs:
            yield from earlier.walk()

    def operations(self) -> list[tf.Operation]:
        return [op for function in self.functions for op in reading.operations(function.graph)]

    def constants(self, without: tf.Operation | None = None) -> list[Tensor]:
        """The tensors that its functions hold, and the values of their variables but for seeds."""
        found = [tensor for function in self.functions for tensor in function.captured_inputs]
        found += [
            variable.read_value()
            for function in self.functions
            for variable in function.variables
            if not random.is_generator(variable)
        ]
        found += [
            tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)
            for op in self.operations()
            if op.type == "Const" and op is not without and fingerprints.is_data(op.outputs[0])
        ]
        return list(filter(fingerprints.is_data, found))

    def compared_with(self) -> tf.Operation | None:
        """For a filter such as `f(x) == 3`, the constant."""
        if self.kind != "filter" or any(map(draws.is_draw, self.operations())):
            return None
        last = reading.origin(self.functions[0].graph.outputs[0]).op
        sides = [operand.op for operand in last.inputs] if last.type == "Equal" else []
        sides = [op for op in sides if op.type == "Const" and len(op.outputs[0].consumers()) == 1]
        return sides[0] if sides else None


def of_arrays(dataset: tf.data.Dataset) -> DatasetStage:
    """The one stage of the pipeline that reads the arrays which `fit` was given."""
    nodes = list(datasets.walk(dataset))
    (whole,) = (node for node in nodes if datasets.kind(node) == "tensor")
    batching = [
        fingerprints.exact(DatasetStage("map", functions=[function.function]).constants())
        for node in nodes
        for function in datasets.functions(node)
    ]
    return DatasetStage("tensorslice", columns=datasets.columns(whole), order=batching)


def of(dataset: tf.data.Dataset) -> DatasetStage:
    """The last stage of a pipeline."""
    if builder := builders.of(dataset):
        return _of_builder(dataset, builder)
    kind, earlier = datasets.kind(dataset), datasets.sources(dataset)
    if kind in _UNCHANGING:
        stage = of(earlier[0])
        return stage if datasets.keeps_order(dataset) else _out_of_order(stage)
    if (start := datasets.counts_from(dataset)) is not None:
        return DatasetStage("counter", arguments=[tf.constant(start, tf.int64)])
    stage = DatasetStage(
        kind,
        list(map(of, earlier)),
        datasets.columns(dataset),
        [function.function for function in datasets.functions(dataset)],
        datasets.arguments(dataset),
        datasets.ordering(dataset),
    )
    if kind in ("skip", "take"):
        return _with_span(stage)
    if kind in ("random", "shuffle"):
        seeds = datasets.shuffle_seeds(dataset)
        return dataclasses.replace(stage, seeds=seeds, is_unseeded=seeds == [0, 0])
    by_chance = kind in datasets.CHOOSING and any(
        draws.is_draw(op) or op.type.startswith(_DRAWING_OPS) for op in stage.operations()
    )
    return dataclasses.replace(stage, is_unseeded=by_chance or not datasets.keeps_order(dataset))


def _out_of_order(stage: DatasetStage) -> DatasetStage:
    """With `deterministic=False` among the options, any stage may change the order."""
    inputs = list(map(_out_of_order, stage.inputs))
    is_parallel = stage.kind in ("interleave", "map")
    return dataclasses.replace(stage, inputs=inputs, is_unseeded=stage.is_unseeded or is_parallel)


def _of_builder(dataset: tf.data.Dataset, builder: builders.PipelineBuilder) -> DatasetStage:
    """What the user gave `tfmulti.dataset`. The pipeline that it built follows from that."""
    plan, hidden = builder.plan, builder.plan.whole.hidden
    if hidden.dataset is not None:
        source = of(hidden.dataset)
    else:
        names = [np.array(hidden.files, object)] if hidden.files else []
        source = DatasetStage(OURS, columns=[*names, *hidden.arrays], hides_names=bool(names))
        source = (
            DatasetStage("tfrecord", [source]) if hidden.files and not hidden.arrays else source
        )
    traced = (function for node in datasets.walk(dataset) for function in datasets.functions(node))
    parse = [
        function.function for function in traced if datasets.python_function(function) is plan.parse
    ]
    given = repr((plan.subset, plan.batch_size, plan.key is None, plan.cache))
    seeds = plan.key and plan.key.seed  # the workers share the salt
    return DatasetStage(
        OURS, [source], functions=parse[:1], arguments=[tf.constant(given)], seeds=seeds
    )


def _with_span(stage: DatasetStage) -> DatasetStage:
    """One stage for a run of `skip`s and `take`s."""
    (earlier,), count = stage.inputs, int(stage.arguments[0])
    start, stop = earlier.span or (0, tf.int64.max)
    edge = stop if count < 0 else min(start + count, stop)
    span = (edge, stop) if stage.kind == "skip" else (start, edge)
    return DatasetStage("span", earlier.inputs if earlier.span else [earlier], span=span)


def reads_records(last: DatasetStage) -> bool:
    """Whether the pipeline takes files apart into records or lines."""
    return any(
        stage.kind in READERS or any(op.type.startswith(_READING_OPS) for op in stage.operations())
        for stage in last.walk()
    )


def hidden_source(last: DatasetStage, has_files: bool) -> str | None:
    """Why equal stages might still give other examples, given whether they name any files."""
    stages = list(last.walk())
    types = {op.type for stage in stages for op in stage.operations()}
    captured = {
        t.dtype for s in stages for function in s.functions for t in function.captured_inputs
    }
    if "GeneratorDataset" in types:
        return "they come from Python code, such as a generator or a PyDataset"
    if (
        any(not stage.inputs and stage.kind not in _KNOWN_SOURCES for stage in stages)
        or any(not stage.columns for stage in stages if stage.kind in ("tensor", "tensorslice"))
        or any(name.startswith(_HIDING_OPS) for name in types)
        or tf.variant in captured
    ):
        return "they come from a dataset whose source tfmulti cannot see"
    reads = reads_records(last)
    if has_files and not reads:  # each example is one of the files
        return None
    if types & PYTHON:
        return "they pass through Python code, which may open each worker's own files"
    if "ReadFile" in types or (reads and not has_files):
        return "they come from files whose names the pipeline computes"
    return None
