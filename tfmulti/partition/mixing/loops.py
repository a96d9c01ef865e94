"""Recognize a loop with one pass for each example, as `tf.map_fn` makes it."""

from typing import NamedTuple

import tensorflow as tf

from tfmulti.partition.layouts import Site, Split, Value
from tfmulti.partition.mixing.numbering import is_batch, scalar
from tfmulti.partition.traced import Op, Output


class ExampleLoop(NamedTuple):
    """A loop whose passes know neither their number nor anything of each other."""

    lists: list[int]  # the outputs that get one element in each pass
    batches: list[Value]  # each pass reads its own example of these
    others: list[Value]  # and all of these


def over_examples(site: Site, batch: Split) -> ExampleLoop | None:
    """What a While reads and writes, if it is such a loop."""
    test, body = site.op.bodies
    given = dict(zip(body.arguments, site.inputs, strict=True))
    moving = {old: new for old, new in zip(body.arguments, body.results, strict=True) if old != new}
    counters = {
        old for old, new in moving.items() if scalar(given[old]) == 0 and _adds_one(new.op, old)
    }
    writes = {old: new.op for old, new in moving.items() if old not in counters}
    for old, op in writes.items():
        is_write = op.type == "TensorListSetItem" and op.inputs[0] == old
        if not (is_write and op.inputs[1] in counters and given[old].empty):
            return None
        if given[old].shape != (batch.period,):
            return None

    bounds = {each for each in given if each not in moving and scalar(given[each]) == batch.period}
    in_body = dict(zip(test.arguments, body.arguments, strict=True))
    for op in test.ops:
        left, right = (in_body.get(each) for each in (*op.inputs, None, None)[:2])  # type: ignore[arg-type]
        compares = op.type == "Less" and left in counters and right in bounds
        if not (compares or (op.type == "LogicalAnd" and left is None and right is None)):
            return None

    reads = [op for op in body.ops if op.type == "TensorListGetItem" and op.inputs[1] in counters]
    batches = []
    for op in reads:
        maker = given[op.inputs[0]].origin if op.inputs[0] in given.keys() - moving.keys() else None
        if not (
            maker and maker.op.type == "TensorListFromTensor" and is_batch(maker.inputs[0], batch)
        ):
            return None
        batches.append(maker.inputs[0])

    plumbing = {*reads, *(new.op for new in moving.values())}
    used = {each for op in body.ops if op not in plumbing for each in op.inputs}
    used |= {op.inputs[2] for op in writes.values()}
    if not test.ops or used & {*moving.keys(), *moving.values()}:
        return None
    lists = [index for index, each in enumerate(body.arguments) if each in writes]
    return ExampleLoop(lists, batches, [value for each, value in given.items() if each in used])


def _adds_one(op: Op, counter: Output) -> bool:
    if op.type != "AddV2" or op.inputs[0] != counter or op.inputs[1].op.type != "Const":
        return False
    return bool(tf.make_ndarray(op.inputs[1].op.attr("value")).tolist() == 1)
