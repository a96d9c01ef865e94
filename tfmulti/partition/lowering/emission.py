"""Write the nodes out for each device, as TensorFlow's function definitions."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence

import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.compat.graph.functions import AttrValue
from tfmulti.compat.xla import programs
from tfmulti.partition import effects
from tfmulti.partition.lowering.collectives import COLLECTIVES, GATHERS, SCATTERS
from tfmulti.partition.lowering.stretches import STRETCH
from tfmulti.partition.nodes import Block, Mesh, Node, Tensor, captures, needed_everywhere
from tfmulti.partition.traced import StaticShape

_numbers = itertools.count()
# XLA has no kernels for TensorFlow's ops.
_IN_STABLEHLO = {GATHERS: programs.all_gather, SCATTERS: programs.reduce_scatter}

_Slot = tuple[Tensor, int]  # a tensor on one of this worker's devices


def emit(block: Block, mesh: Mesh, shapes: Sequence[StaticShape]) -> list[functions.FunctionDef]:
    """The definitions, with the step's last. `shapes` has one for each tensor that it is given."""
    definitions: dict[Hashable, functions.FunctionDef] = {}
    writer = _Writer(mesh, range(len(mesh.devices)), definitions)
    arguments = writer.slots(Tensor(node) for node in block.arguments)
    step = writer.function(block, arguments, [(tensor, 0) for tensor in block.results])
    for index, shape in enumerate(shapes):
        if shape is not None:
            known = step.arg_attr[index].attr["_output_shapes"]
            known.list.shape.append(tf.TensorShape(shape).as_proto())
    return list(definitions.values())


@dataclasses.dataclass
class _Writer:
    """Writes one function, for all devices or for one."""

    mesh: Mesh
    devices: Sequence[int]
    definitions: dict[Hashable, functions.FunctionDef]
    compiled: bool = False  # it is a stretch for XLA, or lies inside one

    def __post_init__(self) -> None:
        self._definition = functions.FunctionDef()
        self._tensors: dict[_Slot, str] = {}
        self._nodes: dict[tuple[Node, int], str] = {}
        self._constants: dict[tuple[Node, int, str], str] = {}
        self._names: collections.Counter[str] = collections.Counter()

    def slots(self, tensors: Iterable[Tensor]) -> list[_Slot]:
        return [(t, device) for t in tensors for device in ([0] if t.node.once else self.devices)]

    def function(
        self, block: Block, arguments: list[_Slot], results: list[_Slot]
    ) -> functions.FunctionDef:
        definition, signature = self._definition, self._definition.signature
        signature.name, signature.is_stateful = f"tfmulti_step_{next(_numbers)}", True
        for index, slot in enumerate(arguments):
            signature.input_arg.add(name=f"argument_{index}", type=slot[0].dtype.as_datatype_enum)
            self._tensors[slot] = f"argument_{index}"
        everywhere = needed_everywhere(block, (tensor for tensor, device in results if device))
        for node in block.nodes:
            single = node.once or node.spans or node not in everywhere
            for device in self.devices[:1] if single else self.devices:
                self._write(node, device)
        for index, (tensor, device) in enumerate(results):
            signature.output_arg.add(name=f"result_{index}", type=tensor.dtype.as_datatype_enum)
            definition.ret[f"result_{index}"] = self._input(tensor, device, self._place(device))
        for name in dict.fromkeys(n for node in block.effects for n in self._copies(node)):
            signature.control_output.append(name)
            definition.control_ret[name] = name
        # XLA compiles a function once, however many of a model's equal blocks call it.
        key = _contents(definition) if self.compiled else signature.name
        # But it compiles the seed of these ops into the executable, so devices must not share one.
        if any(effects.of(node.type) is effects.Effect.DRAW for node in block.nodes):
            key = (key, *self.devices)
        return self.definitions.setdefault(key, definition)

    def _write(self, node: Node, device: int) -> None:
        place = self.mesh.host if node.on_host else self._place(device) if node.placed else ""
        slots, attrs = [(tensor, device) for tensor in node.inputs], dict(node.attrs)
        if node.across:
            line = (node.axis or self.mesh.axis).line(device)
            slots[:1] = [(node.inputs[0], member) for member in line]
        if node.bodies:
            slots, attrs = self._control_flow(node, device)
            place = "" if node.spans else place
        attrs |= {name: values[device] for name, values in node.varying.items()}
        op_type = node.type
        if self.compiled and op_type in _IN_STABLEHLO:
            op_type, slots, attrs = programs.STABLEHLO, slots[:1], self._in_stablehlo(node)
        inputs = [self._input(tensor, each, place) for tensor, each in slots]
        for earlier in dict.fromkeys(node.after):
            alone = node.once or node.spans or earlier.once or earlier.spans
            alone &= node.spans or earlier.type not in COLLECTIVES  # which end together
            inputs += [f"^{name}" for name in self._copies(earlier, None if alone else device)]
        # A loop's name goes into the keys of its collectives, so all workers need the same.
        name = self._add(
            op_type, "together" if node.spans else node.name, device, inputs, attrs, place
        )
        self._nodes[node, device] = name
        owners = self.devices if node.spans else [0 if node.once else device]
        slots = [(tensor, owner) for tensor in node.outputs for owner in owners]
        for slot, output in zip(slots, functions.outputs(op_type, attrs)[0], strict=False):
            self._tensors[slot] = f"{name}:{output}"

    def _in_stablehlo(self, node: Node) -> dict[str, AttrValue]:
        assert node.length
        given = _IN_STABLEHLO[node.type](node.dtypes[0], node.length, self.mesh.count)
        return functions.to_attrs(programs.STABLEHLO, **given, Tin=node.dtypes)

    def _control_flow(self, node: Node, device: int) -> tuple[list[_Slot], dict[str, AttrValue]]:
        devices = self.devices if node.spans else [device]
        compiled = self.compiled or node.type == STRETCH

        def each(tensors: Iterable[Tensor]) -> list[_Slot]:
            return [(tensor, number) for tensor in tensors for number in devices]

        taken = _Writer(self.mesh, devices, {}).slots(captures(node))

        def write(body: Block, results: list[_Slot]) -> AttrValue:
            arguments = each(map(Tensor, body.arguments)) + taken
            writer = _Writer(self.mesh, devices, self.definitions, compiled)
            definition = writer.function(body, arguments, results)
            if node.type == STRETCH:
                definition.attr[functions.MUST_COMPILE].b = True
            return AttrValue(func={"name": definition.signature.name})

        attrs = dict(node.attrs) | ({} if compiled else {functions.LOWERED: AttrValue(b=True)})
        if node.type == "While":
            test, body = node.bodies
            slots = each(node.inputs) + taken
            attrs["cond"] = write(test, each(test.results)[:1])
            attrs["body"] = write(body, each(body.results) + taken)
            if node.spans:  # so that the collectives of two passes never overlap
                attrs["parallel_iterations"] = AttrValue(i=1)
            return slots, attrs | {"T": _types(slots)}
        arms = [write(body, each(body.results)) for body in node.bodies]
        attrs |= {"Tin": _types(taken), "Tout": _types(each(node.outputs))}
        if node.type == STRETCH:
            return taken, attrs | {"f": arms[0], functions.MUST_COMPILE: AttrValue(b=True)}
        if node.type == "If":
            chooser = AttrValue(type=node.inputs[0].dtype.as_datatype_enum)
            attrs |= {"then_branch": arms[0], "else_branch": arms[1], "Tcond": chooser}
        else:
            attrs["branches"] = AttrValue(list={"func": [arm.func for arm in arms]})
        return [(node.inputs[0], devices[0]), *taken], attrs

    def _input(self, tensor: Tensor, device: int, place: str) -> str:
        node = tensor.node
        if node.type != "Const":
            return self._tensors[tensor, 0 if node.once else device]
        if (node, device, place) not in self._constants:  # each lies where its user does
            attrs = {name: values[device % len(values)] for name, values in node.varying.items()}
            name = self._add("Const", node.name, device, [], {**node.attrs, **attrs}, place)
            self._constants[node, device, place] = f"{name}:output:0"
        return self._constants[node, device, place]

    def _copies(self, node: Node, device: int | None = None) -> list[str]:
        devices = self.devices if device is None else [device]
        return [self._nodes[node, device] for device in devices if (node, device) in self._nodes]

    def _place(self, device: int) -> str:
        return self.mesh.devices[device]

    def _add(
        self,
        op_type: str,
        name: str,
        device: int,
        inputs: list[str],
        attrs: Mapping[str, functions.AttrValue],
        place: str,
    ) -> str:
        name = f"replica_{device}/{name or op_type}"
        self._names[name] += 1
        if self._names[name] > 1:
            name += f".{self._names[name]}"
        place = "" if self.compiled else place
        self._definition.node_def.add(name=name, op=op_type, input=inputs, attr=attrs, device=place)
        return name


def _contents(definition: functions.FunctionDef) -> Hashable:
    """Equal for functions that differ only in the names of their ops."""
    numbers = {node.name: number for number, node in enumerate(definition.node_def)}

    def edge(name: str) -> Hashable:
        node, _, output = name.removeprefix("^").partition(":")
        return numbers.get(node, node), output

    def edges(names: Sequence[str]) -> Hashable:
        data = tuple(edge(name) for name in names if name[0] != "^")
        return data, frozenset(edge(name) for name in names if name[0] == "^")

    def attrs(node: tf.compat.v1.NodeDef) -> Hashable:
        return frozenset((name, value.SerializeToString()) for name, value in node.attr.items())

    signature = definition.signature
    return (
        tuple(argument.type for argument in signature.input_arg),
        tuple((node.op, edges(node.input), attrs(node)) for node in definition.node_def),
        tuple(edge(definition.ret[result.name]) for result in signature.output_arg),
        frozenset(map(edge, signature.control_output)),
    )


def _types(slots: Sequence[_Slot]) -> AttrValue:
    return AttrValue(list={"type": [tensor.dtype.as_datatype_enum for tensor, _ in slots]})
