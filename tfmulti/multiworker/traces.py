"""Each worker traces the step for itself. This makes sure that they all run the chief's."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

import tensorflow as tf

from tfmulti import digests
from tfmulti.compat.graph.functions import AttrValue
from tfmulti.errors import Error
from tfmulti.log import logger
from tfmulti.multiworker import fingerprints, peers
from tfmulti.partition.effects import Effect
from tfmulti.partition.summary import Summary
from tfmulti.partition.traced import Function, Op

_KEPT = {Effect.CHECK, Effect.WRITE}
_NOT_NUMBERS = (tf.resource, tf.variant, tf.string)


def agree(name: str, function: Function, captures: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Give `function` the chief's constants, and return its `captures` with the chief's values.

    They differ after an unseeded NumPy draw, for one. A step that computes otherwise is refused.
    """
    ops = list(_deciding(function))
    others = peers.program()
    if not others.agree(name, digests.of([(op.type, op.dtypes, op.shapes) for op in ops])):
        raise differing(name)
    constants = [op for op in ops if op.type == "Const" and op.dtypes[0] not in _NOT_NUMBERS]
    used = {*function.results, *(operand for op in ops for operand in op.inputs)}
    arguments = function.arguments[len(function.arguments) - len(captures) :]
    places = [
        i for i, a in enumerate(arguments) if a in used and a.op.dtypes[0] not in _NOT_NUMBERS
    ]
    own = [digests.of_bytes([op.attrs["value"].SerializeToString()]) for op in constants]
    own += [fingerprints.of_tensor(captures[i]) for i in places]
    agreed = list(captures)
    if others.agree(name, digests.of(own)):
        return agreed
    logger.warning(
        "%s holds other numbers on each worker, as after an unseeded NumPy draw. All use the "
        "chief's. To make them equal outside the step too, call keras.utils.set_random_seed.",
        name,
    )
    for index, everyones in enumerate(zip(*others.exchange(name, own), strict=True)):
        if peers.are_equal(everyones):
            continue
        if index < len(constants):
            op = constants[index]
            chiefs = others.share(name, op.attrs["value"].SerializeToString())
            op.attrs = {**op.attrs, "value": AttrValue.FromString(chiefs)}
        else:
            place = places[index - len(constants)]
            [agreed[place]] = others.share_tensors(name, [captures[place]])
    return agreed


def communicate_alike(name: str, summary: Summary) -> bool:
    """Whether all workers' partitioned steps send the same tensors in the same collectives."""
    return peers.program().agree(name, digests.of(list(summary.traffic)))


def without_logging(name: str, function: Function) -> Iterator[Function]:
    """`function` less its prints and summaries, then less all that no variable or table needs."""
    logger.warning(
        "%s prints or logs, on some workers only, a value that needs the examples of all, so its "
        "prints and summaries are left out. To keep them, run those lines on every worker.",
        name,
    )
    for kept in (_KEPT | {Effect.PYTHON, Effect.OTHER}, _KEPT):
        yield dataclasses.replace(function, effects=[op for op in function.ops if _has(op, kept)])


def differing(name: str) -> Error:
    return Error(
        f"{name} computes something else on each worker. Keep `tfmulti.is_chief()` and unseeded "
        "Python draws out of its `if`s and shapes: call keras.utils.set_random_seed(0), or draw "
        "with keras.random."
    )


def _deciding(function: Function) -> Iterator[Op]:
    """The ops that the results and the variables depend on, in branches and loops too."""
    needed = {result.op for result in function.results}
    for op in reversed(function.ops):
        if op in needed or _has(op, [Effect.WRITE]):
            needed.update(operand.op for operand in op.inputs)
            yield op
            for body in op.bodies:
                yield from _deciding(body)


def _has(op: Op, effects: Collection[Effect]) -> bool:
    return any(inner.effect in effects for inner in (op, *op.nested))
