"""TensorFlow's functions as protocol buffers: read them, describe their ops, and run new ones."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy.typing as npt
import tensorflow as tf

from tfmulti.compat.graph import graphs
from tfmulti.compat.patching.hooks import find

AttrValue: TypeAlias = tf.compat.v1.AttrValue
# TensorFlow exports no name for the class of a function's definition, which `FunctionDef` makes.
Definition: TypeAlias = Any
FunctionDef = find("tensorflow.core.framework.function_pb2:FunctionDef")

_context = find("tensorflow.python.eager.context:context")
_anonymous_name = find("tensorflow.python.eager.context:anonymous_name")
_GrapplerItem = find("tensorflow.python.grappler.item:Item")
_kernels = find("tensorflow.python.framework.kernels:get_registered_kernels_for_op")
_to_attr = find("tensorflow.python.framework.op_def_library:value_to_attr_value")

# An op's inputs, outputs and attributes.
op_def = functools.cache(find("tensorflow.python.framework.op_def_registry:get"))

MUST_COMPILE = "_XlaMustCompile"
# Without this a branch or loop runs as one op, which cannot span devices.
LOWERED = "_lower_using_switch_merge"


def to_attrs(op_type: str, /, **values: object) -> dict[str, AttrValue]:
    """Attributes of an op, from Python values."""
    kinds = {attr.name: attr.type for attr in op_def(op_type).attr}
    return {name: _to_attr(value, kinds[name], name) for name, value in values.items()}


def from_attr(attr: AttrValue) -> Any:
    """A number, text, dtype, shape or tensor, or a list of numbers."""
    kind = attr.WhichOneof("value")
    if kind in ("list", None):
        return list(attr.list.i)
    convert = {"s": bytes.decode, "type": tf.as_dtype, "shape": tf.TensorShape}.get(kind)
    return convert(getattr(attr, kind)) if convert else getattr(attr, kind)


def outputs(op_type: str, attrs: Mapping[str, AttrValue]) -> tuple[list[str], list[tf.DType]]:
    """How a function refers to each output of an op, and their dtypes."""
    names: list[str] = []
    dtypes: list[tf.DType] = []
    for output in op_def(op_type).output_arg:
        if output.type_list_attr:
            types = list(attrs[output.type_list_attr].list.type)
        else:
            count = attrs[output.number_attr].i if output.number_attr else 1
            types = [output.type or attrs[output.type_attr].type] * count
        names += [f"{output.name}:{i}" for i in range(len(types))]
        dtypes += map(tf.as_dtype, types)
    return names, dtypes


def anonymous_variable(
    dtype: tf.DType, shape: tf.TensorShape | Sequence[int | None] | None
) -> dict[str, AttrValue]:
    """The attributes of a `VarHandleOp` whose variable lives only as long as its handle."""
    return to_attrs("VarHandleOp", dtype=dtype, shape=shape, shared_name=_anonymous_name())


def callee(graph: tf.Graph | None, name: str) -> tuple[Definition, tf.Graph | None]:
    """The definition of a function that `graph` calls, and its own graph if that is still there."""
    function = graph._functions.get(name) if graph else None
    if function is None:
        return _context().get_function_def(name), None
    return function.definition, getattr(function, "graph", None)  # CTC's loops keep none


def must_compile(definition: Definition) -> bool:
    """Whether the function was traced with `jit_compile=True`."""
    return MUST_COMPILE in definition.attr and bool(definition.attr[MUST_COMPILE].b)


def operation(graph: tf.Graph | None, node: tf.compat.v1.NodeDef) -> tf.Operation | None:
    """The op of `graph` that a node of its definition was made from."""
    try:
        found = graph.get_operation_by_name(node.name) if graph else None
    except KeyError:
        return None
    return found if found is not None and found.type == node.op else None


def infer_shapes(
    op_type: str, attrs: Mapping[str, AttrValue], inputs: Sequence[tf.TensorSpec | npt.ArrayLike]
) -> tuple[list[list[int] | None], list[list[int] | None]]:
    """The shapes of an op's inputs, which are `TensorSpec`s and constant arrays, and its outputs.

    An unknown size is a negative number. Below -1, equal numbers are sizes that must be equal.
    """

    def tensor(given: tf.TensorSpec | npt.ArrayLike) -> tf.Tensor:
        if not isinstance(given, tf.TensorSpec):
            return tf.constant(given)
        # Grappler does not believe a placeholder's own shape.
        return tf.ensure_shape(tf.raw_ops.Placeholder(dtype=given.dtype), given.shape)

    with tf.Graph().as_default() as graph:
        tensors = list(map(tensor, inputs))
        op = graphs.create_op(op_type, tensors, outputs(op_type, attrs)[1], dict(attrs), op_type)
    program = tf.compat.v1.MetaGraphDef(graph_def=graph.as_graph_def())
    program.collection_def["train_op"].node_list.value.append(op.name)
    found = _GrapplerItem(program).GetOpProperties()

    def shape(of: tf.Tensor) -> list[int] | None:
        if of.shape.is_fully_defined():
            return list(of.shape)
        inferred = found[of.op.name][of.value_index].shape
        return None if inferred.unknown_rank else [dim.size for dim in inferred.dim]

    return list(map(shape, tensors)), list(map(shape, op.outputs))


def in_host_memory(op_type: str, attrs: Mapping[str, AttrValue]) -> tuple[list[bool], list[bool]]:
    """Which inputs and outputs of an op on a GPU stay on the host. All do if it has no kernel."""
    kernel = graphs.gpu_kernel(op_type, attrs)

    def each(arguments: Any) -> list[bool]:
        found = []
        for argument in arguments:
            count = attrs[argument.number_attr].i if argument.number_attr else 1
            if argument.type_list_attr:
                count = len(attrs[argument.type_list_attr].list.type)
            found += [kernel is None or argument.name in kernel.host_memory_arg] * count
        return found

    return each(op_def(op_type).input_arg), each(op_def(op_type).output_arg)


@functools.cache
def has_xla_kernel(op_type: str) -> bool:
    _load_xla()
    return _has_xla_kernel(op_type)


def _has_xla_kernel(op_type: str) -> bool:
    return any(kernel.device_type.startswith("XLA_") for kernel in _kernels(op_type).kernel)


@functools.cache
def _load_xla() -> None:
    """XLA registers its kernels when it first compiles."""
    if _has_xla_kernel("Neg"):
        return
    with tf.init_scope(), tf.device("CPU:0"):
        tf.function(tf.negative, jit_compile=True, autograph=False)(tf.zeros(()))


class Loaded:
    """Function definitions in TensorFlow's runtime. Calling it runs the last one."""

    def __init__(self, definitions: Sequence[Definition]) -> None:
        for definition in definitions:
            _context().add_function_def(definition)
        names = [definition.signature.name for definition in definitions]
        self._name = names[-1].encode()
        self._results = len(definitions[-1].signature.output_arg)
        weakref.finalize(self, _unload, _context(), names).atexit = False

    def __call__(self, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return list(_context().call_function(self._name, arguments, self._results) or ())


def _unload(context: Any, names: Sequence[str]) -> None:
    for name in reversed(names):
        if context.has_function(name):
            context.remove_function(name)
