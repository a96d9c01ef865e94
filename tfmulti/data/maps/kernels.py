"""Which ops of a program a GPU can run."""

import tensorflow as tf

from tfmulti.compat.graph import graphs, reading
from tfmulti.data.maps import op_kinds, programs
from tfmulti.data.maps.programs import MapProgram, Replay
from tfmulti.partition.effects import PYTHON
from tfmulti.partition.rules import random

SMALL = (tf.bool, tf.uint8, tf.int8, tf.uint16, tf.int16)
_WIDENED = op_kinds.MOVES | op_kinds.RESIZES | {"CropAndResize"}


class _Widened(Replay):
    def emit(self, op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        key = "Tparams" if op.type.startswith("Gather") else "T"
        dtype = op.get_attr(key) if op.type in _WIDENED else None
        if dtype not in SMALL or graphs.has_gpu_kernel(op):
            return super().emit(op, inputs)
        new = graphs.create_op(
            op.type,
            [
                tf.cast(operand, tf.float32) if operand.dtype == dtype else operand
                for operand in inputs
            ],
            [tf.float32] * len(op.outputs),
            {**programs.attrs(op), key: tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)},
            op.type,
        )
        return [tf.cast(wide, old.dtype) for wide, old in zip(new.outputs, op.outputs, strict=True)]


def widened(program: MapProgram) -> MapProgram:
    """The same program, with 8- and 16-bit integers moved as float32 where a GPU needs that.

    GPUs have no kernel to crop, gather or resize uint8, and float32 holds every such value exactly.
    """
    if not missing(program):
        return program
    return program.retraced(lambda tensors: program.play(_Widened(), tensors))


def _is_bookkeeping(op: tf.Operation) -> bool:
    """Whether `op` handles only a shape, an order of the examples or a check's message."""
    if op.type in random.STREAMS:  # the step runs another op in its place
        return True
    if op.type.endswith("Shuffle"):
        return bool(op.outputs[0].dtype.is_integer and op.outputs[0].shape.rank == 1)
    shapes = (out.dtype == tf.int32 and out.shape.is_fully_defined() for out in op.outputs)
    return op.type in ("Const", "Identity", "NoOp") or (op.type in op_kinds.MOVES and all(shapes))


def missing(program: MapProgram) -> list[str]:
    """The ops of a program that a GPU cannot run."""
    return sorted(
        {
            op.type
            for op in reading.operations(program.function.graph)
            if op.type in PYTHON or not (graphs.has_gpu_kernel(op) or _is_bookkeeping(op))
        }
    )
