"""Prove that a program for a batch treats each row alone, so that slices give the same result.

Every tensor is followed as one of four things. An op with no rule here counts as mixing rows.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfmulti.compat import datasets
from tfmulti.data.maps import draws, op_kinds, programs
from tfmulti.data.maps.programs import Program, Replay


class _Kind(enum.Enum):
    SHARED = "does not depend on the batch"
    ROWS = "has the rows in order along its first axis, each depending on no other"


SHARED, ROWS = _Kind.SHARED, _Kind.ROWS


@dataclasses.dataclass(frozen=True, eq=False)
class _Size:
    """A piece of a shape. `counts` is 1 where it holds the number of rows, or a multiple."""

    counts: Any

    @property
    def leads(self) -> bool:
        return bool(self.counts.ndim == 1 and self.counts[0] == self.counts.sum() == 1)


@dataclasses.dataclass(frozen=True)
class _Mixed:
    """Depends on other rows, or on how many there are, because of this op."""

    op_type: str


_Fact = _Kind | _Size | _Mixed


def mixing_op(program: Program) -> str | None:
    """The op because of which slices might give another result than the batch, if there is one."""
    captured = [SHARED] * len(program.function.captured_inputs)
    for fact in _follow(program.function.graph, [ROWS] * len(program.arguments) + captured):
        if fact is not ROWS:
            return fact.op_type if isinstance(fact, _Mixed) else "a result that has no rows"
    return None


def _follow(graph: Any, inputs: Sequence[_Fact]) -> list[_Fact]:
    facts = {tensor.name: fact for tensor, fact in zip(graph.inputs, inputs, strict=True)}
    for op in programs.needed(graph):
        results = _results(op, [facts[tensor.name] for tensor in op.inputs])
        facts.update(zip((tensor.name for tensor in op.outputs), results, strict=True))
    return [facts[tensor.name] for tensor in graph.outputs]


def _results(op: tf.Operation, given: list[_Fact]) -> list[_Fact]:
    count, mixed = len(op.outputs), _Mixed(op.type)
    if all(fact is SHARED for fact in given):
        return [SHARED] * count
    if op.type in programs.IFS | programs.CASES and given[0] is SHARED:
        arms = [_follow(arm, given[1:]) for arm in programs.branches(op)]
        return [_either(facts, mixed) for facts in zip(*arms, strict=True)]
    if earlier := [fact for fact in given if isinstance(fact, _Mixed)]:
        return [earlier[0]] * count
    if op.type == "Shape" and given[0] is ROWS and op.inputs[0].shape.rank:
        return [_Size(np.eye(op.inputs[0].shape.rank, dtype=np.int64)[0])]
    if op.type in ("Rank", "Shape"):
        return [SHARED if op.type == "Rank" or given[0] is not ROWS else mixed]
    if op.type == "Prod" and isinstance(given[0], _Size) and given[0].counts.sum() == 1:
        # As in `tensordot`, which lays each row out as several.
        return [_Size(np.ones((), np.int64)) if op.outputs[0].shape.rank == 0 else mixed]
    if op.type in op_kinds.SHAPE_MOVES and ROWS not in given:
        return _moved(op, given) or [mixed] * count
    known = all(tensor.shape.rank is not None for tensor in (*op.inputs, *op.outputs))
    has_rows = known and all(tensor.shape.rank for tensor in op.outputs)
    return [ROWS if has_rows and _keeps_rows(op, given) else mixed] * count


def _either(facts: Sequence[_Fact], otherwise: _Mixed) -> _Fact:
    mixed = [fact for fact in facts if isinstance(fact, _Mixed)]
    return facts[0] if len(set(facts)) == 1 else (*mixed, otherwise)[0]


def _moved(op: tf.Operation, given: list[_Fact]) -> list[_Fact] | None:
    """Follow the number of rows through an op that rearranges shapes, by running it on marks."""
    data = {"Pack": len(given), "ConcatV2": len(given) - 1}.get(op.type, 1)
    inputs = []
    for at, (tensor, fact) in enumerate(zip(op.inputs, given, strict=True)):
        if at >= data:
            inputs.append(tf.get_static_value(tensor) if fact is SHARED else None)
        elif isinstance(fact, _Size):
            inputs.append(fact.counts)
        else:
            inputs.append(np.zeros(tensor.shape) if tensor.shape.is_fully_defined() else None)
    if any(value is None for value in inputs) or not op.outputs[0].dtype.is_integer:
        return None

    def run() -> list[Any]:
        pairs = zip(inputs, op.inputs, strict=True)
        typed = [tf.constant(np.asarray(value, old.dtype.as_numpy_dtype)) for value, old in pairs]
        return Replay().emit(op, typed)

    with tf.init_scope(), tf.device("CPU:0"):
        marks = [result.numpy() for result in tf.compat.v1.wrap_function(run, [])()]
    return [_Size(np.asarray(mark)) if mark.any() else SHARED for mark in marks]


def _value(op: tf.Operation, at: int) -> Any:
    """An input's value as a flat array, with NaN, which equals nothing, where it is not known."""
    tensor = op.inputs[at]
    if tensor.op.type == "Reshape":
        return _value(tensor.op, 0)
    return np.array(tf.get_static_value(tensor, partial=True), float).ravel()


def _spares_rows(axes: Any, rank: int) -> bool:
    return bool(np.all(np.asarray(axes) % rank > 0))


def _leads(fact: _Fact) -> bool:
    return isinstance(fact, _Size) and fact.leads


def _broadcasts(tensor: tf.Tensor, fact: _Fact, rank: int) -> bool:
    """Whether broadcasting to `rank` axes lines rows up with rows, and repeats what is shared."""
    if fact is ROWS:
        return bool(tensor.shape.rank == rank)
    return fact is SHARED and (tensor.shape.rank < rank or tensor.shape[0] == 1)


def _keeps_rows(op: tf.Operation, given: list[_Fact]) -> bool:
    """Whether the results have rows along their first axis, each from the same row of inputs."""
    kind, first, rank = op.type, op.inputs[0].shape, op.outputs[0].shape.rank
    rest_shared = all(fact is SHARED for fact in given[1:])
    if kind in op_kinds.ELEMENTWISE:
        return all(_broadcasts(*pair, rank) for pair in zip(op.inputs, given, strict=True))
    if kind in op_kinds.FILLS:
        # A constant seed gives row 0 of every slice the numbers of the batch's row 0.
        seeded = not kind.startswith("Stateless") or draws.is_fresh(op.inputs[1])
        return _leads(given[0]) and rest_shared and seeded
    if kind == "BroadcastTo":
        return _leads(given[1]) and _broadcasts(op.inputs[0], given[0], rank)
    if kind == "Tile" and given[0] is SHARED:
        return _leads(given[1]) and first[0] == 1
    if kind == "Reshape" and given[0] is ROWS:
        each = first[1:].num_elements()
        same = each is not None and each == op.outputs[0].shape[1:].num_elements()
        return _leads(given[1]) or (same and op.outputs[0].shape[0] is None)
    if kind in ("ConcatV2", "Pack"):
        parts, axis = (
            (given, op.get_attr("axis")) if kind == "Pack" else (given[:-1], _value(op, -1))
        )
        return all(fact is ROWS for fact in parts) and _spares_rows(axis, rank)
    if kind in ("GatherV2", "ResourceGather") and given[1] is ROWS:
        if given[0] is ROWS:
            return bool(op.get_attr("batch_dims") > 0)
        table = given[0] is SHARED and op.get_attr("batch_dims") == 0
        return table and (kind == "ResourceGather" or _value(op, 2)[0] == 0)
    if kind == "ImageProjectiveTransformV3":
        transforms = _broadcasts(op.inputs[1], given[1], 2)
        return given[0] is ROWS and transforms and given[2:] == [SHARED] * 2
    if kind in ("BatchMatMulV2", "BatchMatMul"):
        return rank > 2 and all(
            _broadcasts(*pair, rank) for pair in zip(op.inputs, given, strict=True)
        )
    if kind == "Split":
        return given == [SHARED, ROWS] and _spares_rows(_value(op, 0), rank)
    if kind == "Slice" and given[:2] == [ROWS, SHARED]:
        return _value(op, 1)[0] == 0 and (_leads(given[2]) or _value(op, 2)[0] == -1)
    return given[0] is ROWS and rest_shared and _spares_first_axis(op, first.rank, rank)


def _spares_first_axis(op: tf.Operation, before: int, after: int) -> bool:
    """Whether an op on one tensor, whose rank goes from `before` to `after`, leaves rows alone."""
    if op.type in op_kinds.LAST_AXES:
        return before > op_kinds.LAST_AXES[op.type]
    if op.type in op_kinds.ALONG_AXES:
        return _spares_rows(_value(op, 1), before)
    match op.type:
        case "Roll" | "SplitV":
            return _spares_rows(_value(op, 2), before)
        case "GatherV2":
            return _spares_rows(_value(op, 2), before) and op.get_attr("batch_dims") == 0
        case "ExpandDims":
            return _spares_rows(_value(op, 1), after)
        case "OneHot":
            return _spares_rows(op.get_attr("axis"), after)
        case "Unpack":
            return _spares_rows(op.get_attr("axis"), before)
        case "Squeeze":  # with no axes named, it would drop the rows of a slice that has one
            axes = op.get_attr("squeeze_dims")
            return bool(axes) and _spares_rows(axes, before)
        case "Transpose":
            return bool(_value(op, 1)[0] == 0)
        case "Tile":
            return bool(_value(op, 1)[0] == 1)
        case "Pad" | "PadV2" | "MirrorPad":
            return bool(np.all(_value(op, 1)[:2] == 0))
        case "MatMul":
            return not op.get_attr("transpose_a")
        case "EnsureShape":
            return not tf.TensorShape(op.get_attr("shape"))[:1].is_fully_defined()
        case "StridedSlice":
            return _slices_within_rows(op, before)
    return False


def _slices_within_rows(op: tf.Operation, rank: int) -> bool:
    def first(mask: str) -> bool:
        return bool(op.get_attr(f"{mask}_mask") & 1)

    if first("ellipsis"):  # it must stand for at least one axis
        named = op.inputs[1].shape[0] - 1 - op.get_attr("new_axis_mask").bit_count()
        return bool(named < rank)
    whole = (first("begin") or _value(op, 1)[0] == 0) and first("end") and _value(op, 3)[0] == 1
    return bool(whole and not first("new_axis") and not first("shrink_axis"))


class _AnySize(Replay):
    """Puts the slice's size wherever a traced batch size leads a shape or a repeated constant."""

    def __init__(self, traced: int, actual: tf.Tensor) -> None:
        self._traced, self._actual = traced, actual

    def shape(self, old: tf.Tensor) -> tf.TensorShape:
        if old.shape.rank and old.shape[0] == self._traced:
            return tf.TensorShape([None, *old.shape[1:]])
        return old.shape

    def _resized(self, shape: Any, dtype: tf.DType) -> tf.Tensor:
        return tf.stack([tf.cast(self._actual, dtype), *shape[1:]])

    def emit(self, op: tf.Operation, inputs: list[Any]) -> list[Any]:
        at = (
            0
            if op.type in op_kinds.FILLS
            else {"BroadcastTo": 1, "Reshape": 1, "Slice": 2}.get(op.type)
        )
        if op.type == "EnsureShape":
            return [tf.ensure_shape(inputs[0], self.shape(op.outputs[0]))]
        if at is not None:
            result = op.outputs[0].shape
            if result.rank and result[0] == self._traced and op.inputs[at].shape != [0]:
                inputs[at] = self._resized(tf.unstack(inputs[at]), inputs[at].dtype)
        elif op.type == "Const" and op.outputs[0].shape[:1] == [self._traced]:
            value = tf.get_static_value(op.outputs[0])
            if op.outputs[0].dtype.is_floating and np.all(value == value[:1]):
                return [tf.broadcast_to(value[:1], self._resized(value.shape, tf.int32))]
        return super().emit(op, inputs)


def for_any_size(program: Program) -> Program | None:
    """A program traced for one batch size, rewritten for any, or None if its shapes then clash.

    On a whole batch both compute the same, so if `mixing_op` passes the new one, it is right.
    """
    size = program.arguments[0].shape[0]
    if size is None:
        return program
    takes, gives = (
        datasets.batch_spec(datasets.example_spec(s)) for s in (program.takes, program.gives)
    )
    try:
        return program.retraced(
            lambda tensors: program.play(_AnySize(size, tf.shape(tensors[0])[0]), tensors),
            takes=takes,
            gives=gives,
        )
    except ValueError:
        return None
