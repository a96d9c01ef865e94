"""Prove that the workers were given one source of data, or each its own part of it.

The workers go through their pipelines together, from the sources to the last stage. No pipeline is
run for this. What the proof leaves open, the user has to say.
"""

import dataclasses
import enum
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfmulti import digests
from tfmulti.aliases import Array, Tensor
from tfmulti.data.maps import draws
from tfmulti.data.sources.base import printable
from tfmulti.errors import Error
from tfmulti.input import files, stages
from tfmulti.input.files import File, Files
from tfmulti.input.stages import DatasetStage
from tfmulti.multiworker import fingerprints, peers, random_state
from tfmulti.multiworker.fingerprints import Fingerprints
from tfmulti.multiworker.peers import are_equal

SHUFFLED_SHARD = (
    "The dataset is shuffled before its `shard`, in another order on each worker, so some "
    "examples would come twice and others never. Drop the `shard`, since tfmulti divides the "
    "batches itself, or move it above the shuffle. `list_files` shuffles too, unless it is given "
    "shuffle=False."
)

_LONGEST_RANGE = 10**8  # whose numbers are compared one by one
_PERIODS = 16  # that are tried
# After these, an example does not depend on its place.
_BY_CONTENT = stages.READERS | {"filter", "interleave", "map", "range", "shuffle", "tensorslice"}


class Relation(enum.IntEnum):
    """What the workers' examples have in common. Up to `REORDERED` they are one source."""

    ALIGNED = enum.auto()  # the same examples in the same order
    DRAWN = enum.auto()  # the same pipeline, with other random draws
    REORDERED = enum.auto()  # the same examples, listed in another order
    UNPROVED = enum.auto()  # only their batches can show that they are equal
    UNCLEAR = enum.auto()  # they differ, and are not shown to be separate
    SEPARATE = enum.auto()  # no example is on two workers


@dataclasses.dataclass(frozen=True)
class Likeness:
    relation: Relation
    cause: str = ""  # why it is unproved or unclear
    file: str | None = None  # one of the files that make it separate
    is_varied: bool = False  # it is made of arrays that do not merely repeat a few values
    is_built_alike: bool = False  # the stages are equal, whatever they hide


def refusal(cause: str) -> Error:
    return Error(
        f"tfmulti cannot tell whether the workers have the same data or each its own: {cause}.\n"
        "If it is one source, perhaps split, shuffled or augmented at random, pass "
        'worker_data="same" to tfmulti.scope() or init(), and worker 0\'s data is used.\n'
        'If each worker has its own part, pass worker_data="own", and every worker\'s is used.\n'
        "The flag --worker_data and the variable TFMULTI_WORKER_DATA take the same values."
    )


def of(last: DatasetStage) -> Likeness:
    """Compare the workers' pipelines. All workers get the same finding."""
    tensors = [tensor for stage in last.walk() for tensor in (*stage.columns, *stage.constants())]
    known = Files(tensors)
    found = _Comparison(known, all(_everyones(stages.reads_records(last)))).of(last)
    columns = (column for stage in last.walk() for column in stage.columns)
    lists = (
        constant for stage in last.walk() for constant in stage.constants() if constant.shape.rank
    )
    has_files = any(map(known.named_by, itertools.chain(columns, lists)))
    hidden = next(filter(None, _everyones(stages.hidden_source(last, has_files))), None)
    found = dataclasses.replace(found, is_built_alike=found.relation <= Relation.DRAWN)
    if hidden and found.relation <= Relation.UNPROVED:
        return dataclasses.replace(found, relation=Relation.UNPROVED, cause=hidden)
    return found


class _Comparison:
    def __init__(self, known: Files, has_records: bool) -> None:
        self._known, self._has_records = known, has_records

    def of(self, stage: DatasetStage) -> Likeness:
        outline, order, seeds, unseeded, code = zip(
            *_everyones(
                [
                    [stage.kind, len(stage.inputs), len(stage.columns)],
                    stage.order,
                    stage.seeds,
                    stage.is_unseeded,
                    [self._code(stage), stage.span],
                ]
            ),
            strict=True,
        )
        if not are_equal(outline):
            return Likeness(Relation.UNPROVED, "their pipelines are built from other stages")
        if stage.inputs:
            found = _together(stage.kind, list(map(self.of, stage.inputs)))
        elif stage.kind == "range" and not are_equal(code):
            return _of_ranges(range(*map(int, stage.arguments)))
        else:
            found = self._of_columns(stage) if stage.columns else Likeness(Relation.ALIGNED)
        if not are_equal(code) and found.relation < Relation.UNCLEAR:
            return self._of_selections(stage, found)
        if not are_equal(order):
            return _at_least(found, Relation.REORDERED)
        return _at_least(found, Relation.DRAWN) if any(unseeded) or not are_equal(seeds) else found

    def _code(self, stage: DatasetStage, without: tf.Operation | None = None) -> str:
        """A fingerprint of what a stage does to its input."""
        tensors = [*filter(fingerprints.is_data, stage.arguments), *stage.constants(without)]
        numbers = [self._of_column(tensor).tobytes() for tensor in tensors]
        shapes = repr([tensor.shape.as_list() for tensor in tensors]).encode()
        return digests.of_bytes([fingerprints.of_ops(stage.operations()), shapes, *numbers])

    def _of_selections(self, stage: DatasetStage, earlier: Likeness) -> Likeness:
        """A stage that differs. It may give each worker its own part of one input."""
        compared = stage.compared_with()
        if stage.kind == "shard":
            rule, part = (int(argument) for argument in stage.arguments)
            is_apart = _are_classes(rule, part)
        elif stage.kind == "filter":
            kept = compared and repr(tf.make_ndarray(compared.get_attr("value")).tolist())
            is_apart = _are_classes(self._code(stage, compared), kept)
            is_by_content = all(
                earlier.kind in _BY_CONTENT and not any(map(draws.is_draw, earlier.operations()))
                for earlier in stage.walk()
            )
            if all(_everyones(is_by_content)) and earlier.relation <= Relation.REORDERED:
                earlier = Likeness(Relation.ALIGNED)
        elif stage.kind == "span":
            spans = sorted(_everyones(stage.span))
            is_apart = all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
        else:
            name = "`parse`" if stage.kind == stages.OURS else f"the `{stage.kind}` stage"
            return Likeness(Relation.UNPROVED, f"{name} holds other numbers or code on each worker")
        name = "`skip` and `take`" if stage.kind == "span" else f"`{stage.kind}`"
        if not is_apart:
            cause = f"the parts left by {name} are neither equal nor provably separate"
            return Likeness(
                Relation.UNPROVED if stage.kind == "filter" else Relation.UNCLEAR, cause
            )
        if earlier.relation is Relation.ALIGNED:
            return Likeness(Relation.SEPARATE)
        if earlier.relation is Relation.DRAWN and stage.kind == "shard":
            return Likeness(Relation.UNCLEAR, SHUFFLED_SHARD)
        cause = f"the examples reach {name} in another order on each worker, so its parts overlap"
        return Likeness(Relation.UNCLEAR, cause)

    def _of_column(self, column: "Array | Tensor") -> Fingerprints:
        """A number for each example, which covers the files that it names."""
        numbers = fingerprints.of_column(column)
        if named := self._known.named_by(column):
            numbers = numbers + self._known.contents(named).reshape(len(numbers), -1).sum(1)
        return numbers

    def _of_columns(self, stage: DatasetStage) -> Likeness:
        """A source of arrays or of files."""
        columns = list(map(self._of_column, stage.columns))
        ordered = _everyones([digests.of_bytes([column.tobytes()]) for column in columns])
        varied = [not _repeats(column) for column in columns]
        if are_equal(ordered):
            return Likeness(Relation.ALIGNED, is_varied=any(varied))
        named = [self._known.named_by(column) for column in stage.columns]
        if all(_everyones(any(named))):
            return self._of_files(stage, columns, named)
        examples = fingerprints.joined(columns)
        if are_equal(_everyones(fingerprints.in_any_order(examples))):
            return Likeness(Relation.REORDERED)
        equal = map(are_equal, zip(*ordered, strict=True))
        if any(_everyones(any(a and b for a, b in zip(equal, varied, strict=True)))):
            return _PARTLY_EQUAL
        found = _of_examples(examples, "examples")
        if found.relation is Relation.SEPARATE and random_state.drew_apart():
            return Likeness(
                Relation.UNCLEAR,
                "their arrays differ, and they drew other random numbers before the scope "
                "opened, as an unseeded split does. Open the scope first to make those equal",
            )
        return found

    def _of_files(
        self, stage: DatasetStage, columns: Sequence[Fingerprints], named: Sequence[list[File]]
    ) -> Likeness:
        """Files count by their content, since copies may lie under other names."""
        contents = [
            self._known.contents(some).reshape(len(column), -1).sum(1) if some else column
            for column, some in zip(columns, named, strict=True)
        ]
        examples, first = fingerprints.joined(contents), next(filter(None, named))
        ordered, unordered, sizes, names = zip(
            *_everyones(
                [
                    digests.of_bytes([examples.tobytes()]),
                    fingerprints.in_any_order(examples),
                    sum(file.size for file in first),
                    printable(first[0].path),
                ]
            ),
            strict=True,
        )
        if are_equal(ordered) and stage.hides_names:
            return Likeness(Relation.ALIGNED)
        if are_equal(unordered):
            return Likeness(Relation.REORDERED)
        # Each worker may have written the same records in an order of its own.
        if (
            self._has_records
            and are_equal(sizes)
            and are_equal(_everyones(files.of_records(first)))
        ):
            return Likeness(Relation.REORDERED)
        found = _of_examples(self._known.contents(first) + files.of_names(first), "files")
        return dataclasses.replace(found, file=names[0])


_PARTLY_EQUAL = Likeness(
    Relation.UNCLEAR,
    "some of their arrays are equal and others differ, as when the same examples are encoded or "
    "augmented in another way on each worker",
)


def _repeats(numbers: Fingerprints) -> bool:
    """Whether a column goes round, as the labels 0, 1, 2, 0, 1, 2 do. Its parts are then equal."""
    periods = 1 + np.flatnonzero(numbers[1 : len(numbers) // 2 + 1] == numbers[:1])[:_PERIODS]
    return len(numbers) < 2 or any(np.array_equal(numbers[p:], numbers[:-p]) for p in periods)


def _of_examples(examples: Fingerprints, noun: str) -> Likeness:
    """Sources that are known to differ."""
    common = int((fingerprints.holders(examples) > 1).sum())
    counts = _everyones([common, len(examples)])
    for worker, (common, total) in enumerate(counts):
        if common:
            cause = (
                f"{common} of worker {worker}'s {total} {noun} are also on another worker, but "
                f"the workers' {noun} are not all the same, as after an unseeded split"
            )
            return Likeness(Relation.UNCLEAR, cause)
    return Likeness(Relation.SEPARATE)


def _of_ranges(numbers: range) -> Likeness:
    if any(_everyones(bool(numbers[_LONGEST_RANGE:]))):
        return Likeness(Relation.UNCLEAR, "they count through other ranges of numbers")
    own = np.arange(numbers.start, numbers.stop, numbers.step).astype(np.uint64)
    return _of_examples(own, "examples")


def _together(kind: str, inputs: Sequence[Likeness]) -> Likeness:
    """What a stage reads, from the findings for its inputs."""
    if kind == "directedinterleave":  # its first input only says which of the others is next
        found = _together("concatenate", inputs[1:])
        return _at_least(found, min(inputs[0].relation, Relation.REORDERED))
    worst = max(inputs, key=lambda each: (each.relation, each.file is not None))
    is_varied = any(found.is_varied for found in inputs)
    if worst.relation is not Relation.SEPARATE:
        return dataclasses.replace(worst, is_varied=is_varied)
    if kind == "zip":
        return _PARTLY_EQUAL if is_varied and not worst.file else worst
    if all(found.relation is Relation.SEPARATE for found in inputs):
        return worst
    return Likeness(Relation.UNCLEAR, "only some of the datasets that they combine are separate")


def _at_least(found: Likeness, relation: Relation) -> Likeness:
    return dataclasses.replace(found, relation=max(found.relation, relation))


def _are_classes(rule: object, kept: object) -> bool:
    """Whether all workers sort examples into classes by one rule, and each keeps another class."""
    rules, classes = zip(*_everyones([rule, kept]), strict=True)
    return are_equal(rules) and None not in classes and len(set(classes)) == len(classes)


def _everyones(value: object) -> list[Any]:
    return peers.program().exchange("a comparison of datasets", value)
