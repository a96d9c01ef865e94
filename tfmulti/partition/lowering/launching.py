"""Run the emitted functions, in a way that lets the devices share their compilations."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.compat.graph.functions import Definition
from tfmulti.devices.xla import compile_cache, copy_check
from tfmulti.devices.xla.team import Team
from tfmulti.partition import effects
from tfmulti.partition.effects import Effect
from tfmulti.partition.lowering.inside_xla import CALL
from tfmulti.partition.lowering.stretches import STRETCH


class InStretches:
    """The step as one function for all devices.

    In its first call, each stretch waits for that of the first device of its kind, and then loads
    what that device has compiled.
    """

    def __init__(self, definitions: Sequence[Definition], slices: Mapping[str, Hashable]) -> None:
        """`slices` is equal for the devices whose slices of the batch have one size."""
        self._loaded = functions.Loaded(definitions)
        self._names = {definition.signature.name for definition in definitions}
        library = {definition.signature.name: definition for definition in definitions}
        first = _staggered(definitions[-1], library, slices)
        self._first = functions.Loaded(first) if first else None

    def __call__(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if self._first is None:
            return self._loaded(tensors)
        with compile_cache.sharing(self._names):
            results = self._first(tensors)
        self._first = None
        return results


def _staggered(
    step: Definition, library: Mapping[str, Definition], slices: Mapping[str, Hashable]
) -> list[Definition]:
    """The step with those waits, after its loops' bodies with theirs. Empty if it needs none."""
    leaders: dict[Hashable, str] = {}
    waits, bodies = {}, {}
    for index, node in enumerate(step.node_def):
        if node.op == STRETCH and "GPU" in node.device:
            kind = (compile_cache.model_of(node.device), slices[node.device])
            key = (node.name.partition("/")[2], node.attr["f"].func.name, kind)
            if leaders.setdefault(key, node.name) != node.name:
                waits[index] = f"^{leaders[key]}"
        elif node.op == "While" and not node.device:  # the devices run it together
            bodies[index] = _staggered(library[node.attr["body"].func.name], library, slices)
    if not (waits or any(bodies.values())):
        return []
    first = functions.FunctionDef()
    first.CopyFrom(step)
    first.signature.name += "_first"
    for index, edge in waits.items():
        first.node_def[index].input.append(edge)
    for index in filter(bodies.__getitem__, bodies):
        first.node_def[index].attr["body"].func.name += "_first"
    return [*(value for made in bodies.values() for value in made), first]


class AsOneProgram:
    """The step in three parts: what prepares the inputs, each GPU's one XLA call, and the rest.

    It raises `OutsideError` if that call cannot be made, and has then changed nothing.
    """

    def __init__(self, definitions: Sequence[Definition], team: Team) -> None:
        *library, step = definitions
        self._team, self._library = team, functions.Loaded(library)
        calls = [node for node in step.node_def if node.name.endswith(f"/{CALL}")]
        self._name = calls[0].attr["f"].func.name
        self._outputs = len(calls[0].attr["Tout"].list.type)
        types = _types(step)
        arguments = [argument.name for argument in step.signature.input_arg]
        inputs = [_data(call) for call in calls]
        outputs = [edge for call in calls for edge in _outputs(call)]
        results = [step.ret[output.name] for output in step.signature.output_arg]

        early = _ancestors(step, (edge for call in calls for edge in call.input))
        done = early | {call.name for call in calls}
        late = [node for node in step.node_def if node.name not in done]
        taken = (edge for listed in (*inputs, *map(_data, late), results) for edge in listed)
        handed = [edge for edge in dict.fromkeys(taken) if _maker(edge) in early]
        fixed = _fixed(step)
        constants = [edge for edge in handed if _maker(edge) in fixed]
        prepared = [edge for edge in handed if _maker(edge) not in fixed]

        # A call keeps its tensors in one list, which grows in this order.
        edges = [*arguments, *constants, *prepared, *outputs]
        places = {edge: place for place, edge in enumerate(edges)}

        def part(name: str, nodes: Collection[str], wanted: Sequence[str]) -> _Part:
            return _Part(step, name, nodes, wanted, types, places)

        self._constants = part("constants", _ancestors(step, constants), constants)([])
        self._before = part("before", _ancestors(step, early - fixed), prepared)
        self._after = part("after", {node.name for node in late}, results)
        self._inputs = [[places[edge] for edge in operand] for operand in inputs]
        self._data = [places[edge] for edge in inputs[0] if types[edge] != tf.resource]
        program = next(
            definition for definition in library if definition.signature.name == self._name
        )
        self._unchecked = _written(program)  # the arguments, until a call has passed the check
        self._room: dict[Hashable, int] = {}  # by the shapes of the data

    def __call__(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        values = [*tensors, *self._constants]
        values += self._before(values)
        arguments = [[values[place] for place in places] for places in self._inputs]
        shapes = tuple(tuple(values[place].shape) for place in self._data)
        if shapes not in self._room:
            needed = self._team.compile(self._name, arguments, self._outputs)
            # Either the call copies its data to the GPU, or the feed sends the next batch.
            data = (values[place] for place in self._data)
            self._room[shapes] = needed + sum(math.prod(t.shape) * t.dtype.size for t in data)
        written = [[argument[index] for argument in arguments] for index in self._unchecked]
        with copy_check.comparing(self._team, written):
            self._team.require_room(self._room[shapes])
            for outputs in self._team.run(self._name, arguments, self._outputs):
                values += outputs
        self._unchecked = []
        return self._after(values)


class _Part:
    """Some of the step's nodes as a function, which takes what it needs from a list of tensors."""

    def __init__(
        self,
        step: Definition,
        name: str,
        nodes: Collection[str],
        wanted: Sequence[str],
        types: Mapping[str, tf.DType],
        places: Mapping[str, int],
    ) -> None:
        definition = functions.FunctionDef()
        signature = definition.signature
        signature.name, signature.is_stateful = f"{step.signature.name}_{name}", True
        arguments: dict[str, str] = {}

        def inside(edge: str) -> str:
            if _maker(edge) in nodes:
                return edge
            if edge not in arguments:
                arguments[edge] = f"argument_{len(arguments)}"
                signature.input_arg.add(name=arguments[edge], type=types[edge].as_datatype_enum)
            return arguments[edge]

        for node in step.node_def:
            if node.name in nodes:
                edges = [inside(e) for e in node.input if e[0] != "^" or _maker(e) in nodes]
                definition.node_def.add(
                    name=node.name, op=node.op, input=edges, attr=node.attr, device=node.device
                )
                if node.name in step.control_ret or effects.of(node.op) is Effect.CHECK:
                    signature.control_output.append(node.name)
                    definition.control_ret[node.name] = node.name
        for index, edge in enumerate(wanted):
            signature.output_arg.add(name=f"result_{index}", type=types[edge].as_datatype_enum)
            definition.ret[f"result_{index}"] = inside(edge)
        self._places = [places[edge] for edge in arguments]
        self._loaded = functions.Loaded([definition]) if nodes or wanted else None

    def __call__(self, values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return self._loaded([values[place] for place in self._places]) if self._loaded else []


def _types(step: Definition) -> dict[str, tf.DType]:
    types = {argument.name: tf.as_dtype(argument.type) for argument in step.signature.input_arg}
    for node in step.node_def:
        types.update(zip(_outputs(node), functions.outputs(node.op, node.attr)[1], strict=True))
    return types


def _written(program: Definition) -> list[int]:
    """The places among its arguments of the variables that it may write."""
    nodes = (node for node in program.node_def if effects.of(node.op) is not Effect.READ)
    used = {edge for node in nodes for edge in node.input}
    arguments = enumerate(program.signature.input_arg)
    return [i for i, each in arguments if each.type == tf.resource and each.name in used]


def _fixed(step: Definition) -> set[str]:
    """The nodes that give the same in every call."""
    found: set[str] = set()
    for node in step.node_def:
        if node.op in ("Const", "Identity") and found.issuperset(map(_maker, node.input)):
            found.add(node.name)
    return found


def _ancestors(step: Definition, edges: Iterable[str]) -> set[str]:
    """The nodes that make these edges, and all that those wait for."""
    needed, found = set(map(_maker, edges)), set()
    for node in reversed(step.node_def):
        if node.name in needed:
            found.add(node.name)
            needed.update(map(_maker, node.input))
    return found


def _outputs(node: tf.compat.v1.NodeDef) -> list[str]:
    return [f"{node.name}:{name}" for name in functions.outputs(node.op, node.attr)[0]]


def _data(node: tf.compat.v1.NodeDef) -> list[str]:
    return [edge for edge in node.input if edge[0] != "^"]


def _maker(edge: str) -> str:
    return edge.lstrip("^").partition(":")[0]
