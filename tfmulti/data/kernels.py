"""Which ops of a program a GPU can run."""

from typing import Any

import tensorflow as tf

from tfmulti.compat import graphs
from tfmulti.data import op_kinds, programs
from tfmulti.data.programs import Program, Replay

SMALL = (tf.bool, tf.uint8, tf.int8, tf.uint16, tf.int16)


class _Widened(Replay):
    def emit(self, op: tf.Operation, inputs: list[Any]) -> list[Any]:
        key = "Tparams" if op.type.startswith("Gather") else "T"
        dtype = op.get_attr(key) if op.type in op_kinds.MOVES | op_kinds.RESIZES else None
        if dtype not in SMALL or graphs.has_gpu_kernel(op):
            return super().emit(op, inputs)
        new = tf.compat.v1.get_default_graph().create_op(
            op.type,
            [tf.cast(each, tf.float32) if each.dtype == dtype else each for each in inputs],
            [tf.float32] * len(op.outputs),
            attrs={**self.attrs(op), key: tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)},
        )
        return [tf.cast(wide, old.dtype) for wide, old in zip(new.outputs, op.outputs, strict=True)]


def widened(program: Program) -> Program:
    """The same program, with 8- and 16-bit integers moved as float32 where a GPU needs that.

    GPUs have no kernel to crop, gather or resize uint8, and float32 holds every such value exactly.
    """
    return program.retraced(lambda tensors: program.play(_Widened(), tensors))


def missing(program: Program) -> list[str]:
    """The ops of a program that a GPU cannot run."""
    found = set()
    for op in programs.operations(program.function.graph):
        # These also hold the text of a check's message, which never leaves the host.
        inert = op.type in ("Const", "Identity", "NoOp")
        if op.type in op_kinds.PYTHON or not (inert or graphs.has_gpu_kernel(op)):
            found.add(op.type)
    return sorted(found)
