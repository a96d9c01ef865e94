"""What the ops of a step's trace would cost, for where no GPU's load tells that."""

import dataclasses
import math
from collections.abc import Iterator

import tensorflow as tf

from tfmulti.aliases import Function
from tfmulti.compat.graph import reading
from tfmulti.partition import traced, work

# Rough seconds on one core of a CPU, of which the proportions matter most.
_CALL, _OP = 4e-4, 1.5e-6
_MULTIPLICATION, _ELEMENT, _VARIABLE_ELEMENT = 4e-11, 5e-10, 3e-9
_FREE = ("Const", "ExpandDims", "Reshape", "Squeeze", "StopGradient")
_OPEN_SIZE = 16  # stands for one that is not the batch's


@dataclasses.dataclass(frozen=True)
class Costs:
    """Estimated seconds of one step, as if its devices took turns."""

    host: float  # to call the step and start its ops
    examples: float  # of the work that grows with the batch
    copy: float  # to read and update one copy of the variables


def of(trace: Function, batch_size: int, devices: int) -> Costs:
    """A loop is taken to run once for each entry of the trace's longest sequence."""

    def shape(tensor: tf.Tensor) -> tuple[int, ...] | None:
        if tensor.shape.rank is None:
            return None
        return tuple(n or (_OPEN_SIZE if i else batch_size) for i, n in enumerate(tensor.shape))

    step = traced.read(trace)
    lists = (op.source for op in step.walk() if op.type == "TensorListFromTensor" and op.source)
    passes = max((found[0] for op in lists if (found := shape(op.inputs[0]))), default=1)
    of_variables = [tuple(v.shape) for v in trace.variables if v.shape.is_fully_defined()]
    like_variables, calls, examples = set(of_variables), 0, 0.0
    for op, times in _runs(step, passes):
        outputs = list(map(shape, op.outputs))
        amount = times * work.count(op.type, list(map(shape, op.inputs)), outputs)
        calls += times
        if work.is_heavy(op.type):
            examples += amount * _MULTIPLICATION
        elif like_variables.isdisjoint(outputs):
            examples += amount * _ELEMENT
    copy = sum(map(math.prod, of_variables)) * _VARIABLE_ELEMENT
    return Costs(_CALL + devices * calls * _OP, examples, copy)


def _runs(
    function: traced.Function, passes: int, times: int = 1
) -> Iterator[tuple[tf.Operation, int]]:
    """The ops that cost something, each with how often it runs."""
    for op in function.ops:
        if op.source is not None and op.type not in _FREE:
            yield op.source, times
        for body in op.bodies:
            yield from _runs(body, passes, passes if op.type in reading.WHILES else times)
