"""The traced step as plain data, with its calls inlined and its copies left out."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfmulti import aliases
from tfmulti.compat.graph import functions, reading
from tfmulti.compat.graph.functions import AttrValue
from tfmulti.partition import effects

# The step may give an Identity one of these names, to say what the graph cannot.
SPARSE_GRADIENT = "tfmulti_sparse_gradient"  # all-gather it here, once for all of its users
SLICE_MEAN = "tfmulti_slice_mean"  # replace each example by the mean of its device's examples
MAPS = "tfmulti_maps"  # the name scope of a dataset's maps, which XLA must leave as they are

SHAPE_READERS = frozenset({"Shape", "ShapeN", "Size", "Rank"})
CONTROL_FLOW = {
    **dict.fromkeys(reading.IFS, ("then_branch", "else_branch")),
    **dict.fromkeys(reading.CASES, ("branches",)),
    **dict.fromkeys(reading.WHILES, ("cond", "body")),
}
# Attributes with an underscore hold placement and cached shapes, but these choose a kernel.
_KEPT = ("_kernel",)

StaticShape = tuple[int | None, ...] | None


class Output(NamedTuple):
    op: "Op"
    position: int

    @property
    def dtype(self) -> tf.DType:
        return self.op.dtypes[self.position]


@dataclasses.dataclass(eq=False, repr=False)
class Op:
    """One op of the step as it was written for one device."""

    type: str
    name: str
    inputs: list[Output]
    dtypes: list[tf.DType]
    attrs: Mapping[str, AttrValue] = dataclasses.field(default_factory=dict)
    after: list["Op"] = dataclasses.field(default_factory=list)
    shapes: Sequence[StaticShape] = ()  # what TensorFlow knows of the outputs
    bodies: list["Function"] = dataclasses.field(default_factory=list)  # branches, or test and body
    source: tf.Operation | None = None  # which knows the line of Python that made it
    on_cpu: bool = False  # the program asked for that
    compiled: bool = False  # it is part of a function with jit_compile=True

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute as a Python value."""
        return functions.from_attr(self.attrs[name]) if name in self.attrs else default

    def is_named(self, mark: str) -> bool:
        return self.type == "Identity" and self.name.rpartition("/")[2].startswith(mark)

    @property
    def is_stateful(self) -> bool:
        return self.effect is not effects.Effect.NONE

    @property
    def effect(self) -> effects.Effect:
        if self.type.startswith("CudnnRNN") and not self.attr("dropout"):
            return effects.Effect.NONE
        if self.type.startswith("ExtractGlimpse"):  # it may fill what lies outside with noise
            has_noise = self.attr("uniform_noise") or self.attr("noise") != "zero"
            return effects.Effect.DRAW if has_noise else effects.Effect.NONE
        return effects.of(self.type)

    @property
    def is_loop(self) -> bool:
        return self.type in reading.WHILES

    @property
    def nested(self) -> list["Op"]:
        """The ops of its branches or loop, at any depth."""
        return [inner for body in self.bodies for inner in body.walk()]

    @property
    def outputs(self) -> list[Output]:
        return [Output(self, position) for position in range(len(self.dtypes))]


@dataclasses.dataclass
class Function:
    """Ops in an order that can run."""

    arguments: list[Output]
    ops: list[Op]
    results: list[Output]
    effects: list[Op]  # these must run, though no result needs them
    uses: Mapping[Output, int]  # how many ops and results read the elements of each tensor

    def walk(self) -> Iterator[Op]:
        """The ops here and in all branches and loops."""
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.walk()


def read(function: aliases.Function) -> Function:
    """The ops of a concrete function, whose captures come after its other arguments."""
    return _function(function.function_def, function.graph)


def _function(
    definition: functions.FunctionDef, graph: tf.Graph | None, *, compiled: bool = False
) -> Function:
    arguments = [
        Output(Op("Argument", argument.name, [], [tf.as_dtype(argument.type)]), 0)
        for argument in definition.signature.input_arg
    ]
    ops: list[Op] = []
    results, needed = _FunctionReader(definition, graph, ops, compiled=compiled).read(arguments)
    return assembled(arguments, ops, results, needed)


def assembled(
    arguments: list[Output], ops: list[Op], results: list[Output], needed: list[Op]
) -> Function:
    """The function that has these parts."""
    readers = (op for op in ops if op.type not in SHAPE_READERS)
    uses = collections.Counter([*(operand for op in readers for operand in op.inputs), *results])
    return Function(arguments, ops, results, needed, uses)


@dataclasses.dataclass
class _FunctionReader:
    """Appends the ops of one function, or of one call of it, to `ops`."""

    definition: functions.FunctionDef
    graph: tf.Graph | None
    ops: list[Op]
    caller: Op | None = None
    compiled: bool = False  # it is a branch or loop in a function with jit_compile=True
    _tensors: dict[str, Output] = dataclasses.field(default_factory=dict)
    _done: dict[str, list[Op]] = dataclasses.field(default_factory=dict)  # by node

    def read(self, arguments: Sequence[Output]) -> tuple[list[Output], list[Op]]:
        """The results and the effects."""
        signature = self.definition.signature
        for argument, given in zip(signature.input_arg, arguments, strict=True):
            self._tensors[argument.name], self._done[argument.name] = given, []
        returned = [self.definition.ret[result.name] for result in signature.output_arg]
        last = {name.partition(":")[0] for name in returned}
        needed = list(self.definition.control_ret.values())
        for node in _ordered(self.definition.node_def):
            after = [name[1:] for name in node.input if name[0] == "^"]
            # TensorFlow makes results wait for all effects, which would delay their all-reduce.
            if node.op == "Identity" and node.name in last:
                needed, after = needed + after, []
            self._add(node, after)
        must_run = dict.fromkeys(op for name in needed for op in self._done[name])
        return [self._tensors[name] for name in returned], list(must_run)

    def _add(self, node: tf.compat.v1.NodeDef, after: list[str]) -> None:
        attrs = {k: v for k, v in node.attr.items() if k[0] != "_" or k in _KEPT}
        op_type = node.op
        if functions.op_def(op_type):
            names, dtypes = functions.outputs(op_type, attrs)
        else:  # an older kind of call, as in CTC, has its function's name for a type
            results = functions.callee(self.graph, op_type)[0].signature.output_arg
            names, dtypes = [f"{result.name}:0" for result in results], []
            op_type, attrs = "StatefulPartitionedCall", {"f": AttrValue(func={"name": op_type})}
        source = functions.operation(self.graph, node)
        inputs = [self._tensors[name] for name in node.input if name[0] != "^"]
        op = Op(op_type, node.name, inputs, dtypes, attrs, source=source)
        op.after = [earlier for name in after for earlier in self._done[name]]
        op.shapes = [_static(output.shape) for output in source.outputs] if source else []
        op.on_cpu, op.compiled = "CPU" in node.device.upper(), self.compiled
        if self.caller:
            op.name = f"{self.caller.name}/{op.name}"
            op.on_cpu |= self.caller.on_cpu
            op.compiled = self.caller.compiled
            op.after += self.caller.after if op.is_stateful else []

        if op.type in reading.CALLS:
            definition, graph = functions.callee(self.graph, attrs["f"].func.name)
            op.compiled |= functions.must_compile(definition)
            outputs, done = _FunctionReader(definition, graph, self.ops, op).read(inputs)
            done += op.after
        elif op.type == "NoOp":
            outputs, done = [], op.after
        elif op.type in ("Identity", "IdentityN"):
            outputs = [self._copy(op, operand) for operand in inputs]
            done = [output.op for output in outputs if output.op.type != "Argument"]
        else:
            for name in CONTROL_FLOW.get(op.type, ()):
                for body in attrs[name].list.func or [attrs[name].func]:
                    callee = functions.callee(self.graph, body.name)
                    op.bodies.append(_function(*callee, compiled=op.compiled))
            self.ops.append(op)
            outputs, done = op.outputs, [op]
        self._done[node.name] = done
        for name, output in zip(names, outputs, strict=True):
            self._tensors[f"{node.name}:{name}"] = output

    def _copy(self, op: Op, tensor: Output) -> Output:
        if not (op.after or op.is_named(SPARSE_GRADIENT) or op.is_named(SLICE_MEAN)):
            return tensor
        dtype = tensor.dtype
        attrs = {"T": AttrValue(type=dtype.as_datatype_enum)}
        copy = dataclasses.replace(
            op, type="Identity", inputs=[tensor], dtypes=[dtype], attrs=attrs, shapes=()
        )
        self.ops.append(copy)
        return Output(copy, 0)


def _ordered(nodes: Sequence[tf.compat.v1.NodeDef]) -> list[tf.compat.v1.NodeDef]:
    """Inputs first. A loop's gradient gives the loop inputs that were made after it."""
    by_name = {node.name: node for node in nodes}
    ordered, waiting = [], list(reversed(by_name))
    while waiting:
        if (node := by_name.get(waiting[-1])) is None:
            waiting.pop()
            continue
        needs = (name.lstrip("^").partition(":")[0] for name in node.input)
        if missing := [name for name in needs if name in by_name]:
            waiting += missing
        else:
            ordered.append(by_name.pop(waiting.pop()))
    return ordered


def _static(shape: tf.TensorShape) -> StaticShape:
    return None if shape.rank is None else tuple(shape)
