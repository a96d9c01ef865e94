"""What an op does besides computing its outputs. TensorFlow only says whether it keeps state."""

import enum
import functools

import tensorflow as tf

from tfmulti.compat.graph import functions


class Effect(enum.Enum):
    NONE = "its outputs follow from its inputs"
    CALL = "it has the effects of the functions that it runs"
    READ = "it reads a variable or a table"
    DRAW = "it draws from a random stream of its own"
    CHECK = "it may raise an error"
    LOG = "it prints, or writes a summary"
    PYTHON = "it calls the Python interpreter"
    WRITE = "it changes a resource, such as a variable, a table or an iterator"
    OTHER = "it keeps some other state, or reaches outside the program"


_NAMED = {
    Effect.CALL: "Case If PartitionedCall StatefulPartitionedCall While",
    Effect.READ: """
        LookupTableExportV2 LookupTableFindV2 LookupTableSizeV2 ReadVariableOp ResourceGather
        ResourceGatherNd VarIsInitializedOp VariableShape
    """,
    Effect.CHECK: "Assert CheckNumerics CheckNumericsV2",
    Effect.LOG: "Print PrintV2",
    Effect.PYTHON: "EagerPyFunc PyFunc PyFuncStateless",
}
_BY_TYPE = {name: effect for effect, names in _NAMED.items() for name in names.split()}

PYTHON = frozenset(_NAMED[Effect.PYTHON].split())


@functools.cache
def of(op_type: str) -> Effect:
    """The effect of this type of op. One that is not named above is judged by its definition."""
    if op_type in _BY_TYPE:
        return _BY_TYPE[op_type]
    definition = functions.op_def(op_type)
    if definition is None:
        return Effect.NONE
    if any(attr.name == "seed2" for attr in definition.attr):  # not all count as stateful
        return Effect.DRAW
    if not definition.is_stateful:
        return Effect.NONE
    if "Summary" in op_type:
        return Effect.LOG
    resource = tf.resource.as_datatype_enum
    takes_resource = any(argument.type == resource for argument in definition.input_arg)
    return Effect.WRITE if takes_resource else Effect.OTHER


def changes_state(op_type: str) -> bool:
    """Whether running it twice, or not at all, leaves the program or its output otherwise."""
    return of(op_type) in (Effect.LOG, Effect.PYTHON, Effect.WRITE, Effect.OTHER)
