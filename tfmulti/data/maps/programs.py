"""A map's function as it was traced, which can be played again into any graph.

Playing it again runs none of the user's Python, so a closure that has changed since has no effect.
Subclasses of `Replay` rewrite the ops on their way through.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfmulti.aliases import Function, Nest
from tfmulti.compat import datasets
from tfmulti.compat.graph import graphs, reading
from tfmulti.compat.state import mirrored
from tfmulti.compat.state.variables import copies
from tfmulti.data.maps import histograms
from tfmulti.partition.effects import PYTHON


def _length_of_stack(op: tf.Operation) -> tf.Tensor | None:
    """The tensor that says how long the result is, if `op` stacks a list that a loop has filled."""
    if (
        op.type != "TensorListStack"
        or (filled := reading.origin(op.inputs[0])).op.type not in reading.WHILES
    ):
        return None
    (body,), at = reading.subgraphs(filled.op)["body"], filled.value_index
    write, made = reading.origin(body.outputs[at]).op, filled.op.inputs[at].op
    is_write = write.type == "TensorListSetItem" and write.inputs[0] is body.inputs[at]
    grows = is_write and write.get_attr("resize_if_index_out_of_bounds")
    return made.inputs[1] if is_write and not grows and made.type == "TensorListReserve" else None


def attrs(op: tf.Operation) -> dict[str, tf.compat.v1.AttrValue]:
    """Without those that begin with an underscore, which hold placement and cached shapes."""
    return {key: value for key, value in op.node_def.attr.items() if not key.startswith("_")}


def attributes(op: tf.Operation) -> list[tuple[str, bytes]]:
    """Equal for ops that are set up alike, whatever their functions are called."""
    plain = {name: v for name, v in attrs(op).items() if not (v.HasField("func") or v.list.func)}
    return [(name, plain[name].SerializeToString()) for name in sorted(plain)]


class Replay:
    """Copies a graph's ops into the current graph, on the current device, with calls inlined."""

    def run(self, graph: tf.Graph, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        values = {old.name: new for old, new in zip(graph.inputs, inputs, strict=True)}
        made: dict[tf.Operation, list[tf.Tensor | tf.Operation]] = {}
        for op in reading.needed(graph, self.inputs):
            after = [new for old in op.control_inputs for new in made.get(old, ())]
            given = [values[tensor.name] for tensor in self.inputs(op)]
            with tf.control_dependencies([new for new in after if _is_graph_item(new)]):
                results = self.emit(op, list(given))
            made[op] = [new for new in results if not any(new is operand for operand in given)]
            for old, new in zip(op.outputs, results, strict=False):
                if tf.is_symbolic_tensor(new) and new.dtype not in (tf.resource, tf.variant):
                    new.set_shape(old.shape)  # which has what the user's `set_shape` said
                values[old.name] = new
            if (length := _length_of_stack(op)) is not None:  # which TensorFlow does not infer
                known = tf.fill([values[length.name]], 0).shape
                results[0].set_shape(known.concatenate(results[0].shape[1:]))
        results = [values[tensor.name] for tensor in graph.outputs]
        effects = [new for op in graph.control_outputs for new in made[op] if _is_graph_item(new)]
        if results and not effects:
            return results
        with tf.control_dependencies(effects):
            # The constant stands for a function with no results, such as a check.
            results = results or [tf.constant(True)]
            return [tf.identity(new) if tf.is_tensor(new) else new for new in results]

    def inputs(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        """The tensors whose copies `emit` is given."""
        return list(op.inputs)

    def body(self, graph: tf.Graph, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """One pass of a loop, whose first input counts the passes."""
        return self.run(graph, inputs)

    def emit(self, op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        """The outputs of the copy of `op`. After them may come anything to wait for."""
        if op.type in reading.CALLS:
            return self.run(reading.subgraphs(op)["f"][0], inputs)
        if op.type in reading.IFS | reading.CASES:
            arms = [functools.partial(self.run, arm, inputs[1:]) for arm in reading.branches(op)]
            if op.type in reading.IFS:
                return list(tf.nest.flatten(tf.cond(inputs[0], *arms)))
            return list(tf.nest.flatten(tf.switch_case(inputs[0], arms)))
        if op.type in reading.WHILES:
            return self._loop(op, inputs)
        dtypes = [tensor.dtype for tensor in op.outputs]
        new = graphs.create_op(op.type, inputs, dtypes, attrs(op), op.name.rpartition("/")[2])
        return list(new.outputs) or [new]

    def _loop(self, op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        (test,), (body,) = (reading.subgraphs(op)[key] for key in ("cond", "body"))
        moving = [
            at for at, out in enumerate(body.outputs) if reading.origin(out) is not body.inputs[at]
        ]

        def complete(state: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            given = dict(zip(moving, state, strict=True))
            return [given.get(at, fixed) for at, fixed in enumerate(inputs)]

        def advance(*state: tf.Tensor) -> list[tf.Tensor]:
            results = self.body(body, complete(state))
            return [results[at] for at in moving]

        return complete(
            tf.while_loop(
                lambda *state: self.run(test, complete(state))[0],
                advance,
                [inputs[at] for at in moving],
                shape_invariants=[op.outputs[at].shape for at in moving],
                parallel_iterations=op.get_attr("parallel_iterations"),
            )
        )


def _is_graph_item(value: object) -> bool:
    return isinstance(value, tf.Operation) or bool(tf.is_symbolic_tensor(value))


class _Shortening(Replay):
    def __init__(self) -> None:
        self._histogram = functools.cache(histograms.ending_in)

    def inputs(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        found = self._histogram(op)
        return [found.values] if found else super().inputs(op)

    def emit(self, op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        found = self._histogram(op)
        return [found.counted(*inputs)] if found else super().emit(op, inputs)


@dataclasses.dataclass(frozen=True, eq=False)
class MapProgram:
    """A traced function from elements of `takes` to elements of `gives`, with no calls in it."""

    function: Function
    takes: Nest
    gives: Nest
    variables: Sequence[tf.Variable]  # that the user's function uses, each once for all its copies
    per_example: bool = False  # it was made for a batch from a function for one example
    callbacks: object = None  # keeps alive the Python functions that the graph calls

    @classmethod
    def of(cls, traced: datasets.Traced, takes: Nest) -> "MapProgram":
        function, graph = traced.function, traced.function.graph
        by_handle = {id(copy.handle): copy for v in graph.variables for copy in copies(v)}
        handles = [tensor for tensor in function.captured_inputs if id(tensor) in by_handle]
        owners = [by_handle[id(h)] if (v := mirrored.container(h)) is None else v for h in handles]
        variables = list({id(owner): owner for owner in owners}.values())
        given = cls(function, takes, traced.output_structure, variables)
        program = given.retraced(lambda tensors: given.play(_Shortening(), tensors))
        # Otherwise it must not hold the user's function, whose closure may hold the model.
        runs_python = any(op.type in PYTHON for op in reading.operations(program.function.graph))
        return dataclasses.replace(program, callbacks=traced if runs_python else None)

    @property
    def arguments(self) -> list[tf.TensorSpec]:
        return list(datasets.tensor_specs(self.takes))

    @functools.cached_property
    def digest(self) -> str:
        """Equal in any process for programs that do the same, given equal variables and tables."""
        digest = hashlib.blake2b(repr([self.takes, self.gives, self.per_example]).encode())
        for piece in _described(self.function.graph):
            digest.update(repr(piece).encode())
        for tensor in self.function.captured_inputs:
            if tensor.dtype not in (tf.resource, tf.variant):
                digest.update(tf.io.serialize_tensor(tensor).numpy())
        return digest.hexdigest()

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for programs that do the same with the same variables, as long as both live."""
        captured = self.function.captured_inputs
        handles = [tensor for tensor in captured if tensor.dtype in (tf.resource, tf.variant)]
        return self.digest, *map(id, handles), *map(id, self.variables)

    def captured(self) -> list[tf.Tensor]:
        """The tensors from outside, for the current graph, which is told of their variables."""
        handles = set(map(id, self.function.captured_inputs))
        for variable in self.variables:
            if any(id(copy.handle) in handles for copy in copies(variable)):
                tf.compat.v1.get_default_graph().watch_variable(variable)
        return list(self.function.captured_inputs)

    def play(self, replay: Replay, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Add the ops to the current graph, from an element's flat tensors to the result's."""
        return replay.run(self.function.graph, [*tensors, *self.captured()])

    def retraced(
        self, body: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]], **changes: Any
    ) -> "MapProgram":
        """The program that `body` traces, with other fields as `changes` say."""
        shell = dataclasses.replace(self, **changes)
        # Unlike tf.function, this keeps nothing alive that the results do not depend on.
        function = tf.compat.v1.wrap_function(
            lambda *tensors: [tf.identity(result) for result in body(tensors)], shell.arguments
        )
        return dataclasses.replace(shell, function=function)


def _described(graph: tf.Graph) -> Iterator[object]:
    ops = reading.needed(graph)
    numbers = {op: n for n, op in enumerate([*(tensor.op for tensor in graph.inputs), *ops])}

    def places(tensors: Sequence[tf.Tensor]) -> list[tuple[int, int]]:
        return [(numbers[tensor.op], tensor.value_index) for tensor in tensors]

    for op in ops:
        yield op.type, attributes(op), places(op.inputs)
        for inner in reading.bodies(op):
            yield from _described(inner)
    yield places(graph.outputs)
