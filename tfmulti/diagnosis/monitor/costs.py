"""What the ops of a step's trace would cost, for where no GPU's load tells that."""

import dataclasses
import math

import tensorflow as tf

from tfmulti.aliases import Function
from tfmulti.compat.graph import reading
from tfmulti.partition import work

# Rough seconds on one core of a CPU, of which the proportions matter most.
_CALL, _OP = 4e-4, 1.5e-6
_MULTIPLICATION, _ELEMENT, _VARIABLE_ELEMENT = 4e-11, 5e-10, 2e-9
_FREE = ("Const", "ExpandDims", "Identity", "NoOp", "Reshape", "Squeeze", "StopGradient")
_OPEN_SIZE = 16  # stands for one that is not the batch's


@dataclasses.dataclass(frozen=True)
class Costs:
    """Estimated seconds of one step, as if its devices took turns."""

    host: float  # to call the step and start its ops
    examples: float  # of the work that grows with the batch
    copy: float  # to read and update one copy of the variables


def of(trace: Function, batch_size: int, devices: int) -> Costs:
    """The body of a loop counts once."""

    def shape(tensor: tf.Tensor) -> tuple[int, ...] | None:
        if tensor.shape.rank is None:
            return None
        return tuple(n or (_OPEN_SIZE if i else batch_size) for i, n in enumerate(tensor.shape))

    ops = [op for op in reading.operations(trace.graph) if op.type not in _FREE]
    of_variables = [tuple(v.shape) for v in trace.variables if v.shape.is_fully_defined()]
    like_variables, examples = set(of_variables), 0.0
    for op in ops:
        outputs = list(map(shape, op.outputs))
        amount = work.count(op.type, list(map(shape, op.inputs)), outputs)
        if work.is_heavy(op.type):
            examples += amount * _MULTIPLICATION
        elif like_variables.isdisjoint(outputs):
            examples += amount * _ELEMENT
    copy = sum(map(math.prod, of_variables)) * _VARIABLE_ELEMENT
    return Costs(_CALL + devices * len(ops) * _OP, examples, copy)
