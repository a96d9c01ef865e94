"""A map's function as it was traced, which can be played again into any graph.

Playing it again runs none of the user's Python, so a closure that has changed since has no effect.
Subclasses of `Replay` rewrite the ops on their way through.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfmulti.aliases import Function, Nest
from tfmulti.compat import datasets
from tfmulti.compat.graph import graphs

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
IFS = frozenset({"If", "StatelessIf"})
CASES = frozenset({"Case", "StatelessCase"})
WHILES = frozenset({"While", "StatelessWhile"})


def needed(graph: tf.Graph) -> list[tf.Operation]:
    """The ops that a graph's results and side effects depend on, in an order that can run."""
    waiting = [*(tensor.op for tensor in graph.outputs), *graph.control_outputs]
    seen = set()
    while waiting:
        op = waiting.pop()
        if op not in seen:
            seen.add(op)
            waiting += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    seen -= {tensor.op for tensor in graph.inputs}
    return [op for op in graph.get_operations() if op in seen]


def branches(op: tf.Operation) -> list[tf.Graph]:
    """The graphs of a `cond`, the true one first, or of a `switch_case`."""
    found = graphs.subgraphs(op)
    return found["branches"] if op.type in CASES else found["then_branch"] + found["else_branch"]


def origin(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor that `tensor` is a plain copy of, or itself."""
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


class Replay:
    """Copies a graph's ops into the current graph, on the current device, with calls inlined."""

    def run(self, graph: tf.Graph, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        values = {old.name: new for old, new in zip(graph.inputs, inputs, strict=True)}
        made: dict[tf.Operation, list[tf.Tensor | tf.Operation]] = {}
        for op in needed(graph):
            after = [new for old in op.control_inputs for new in made.get(old, ())]
            with tf.control_dependencies([new for new in after if _is_graph_item(new)]):
                results = self.emit(op, [values[tensor.name] for tensor in op.inputs])
            made[op] = results
            for old, new in zip(op.outputs, results, strict=False):
                if tf.is_symbolic_tensor(new) and new.dtype not in (tf.resource, tf.variant):
                    new.set_shape(self.shape(old))
                values[old.name] = new
        results = [values[tensor.name] for tensor in graph.outputs]
        effects = [new for op in graph.control_outputs for new in made[op] if _is_graph_item(new)]
        if results and not effects:
            return results
        with tf.control_dependencies(effects):
            # The constant stands for a function with no results, such as a check.
            results = results or [tf.constant(True)]
            return [tf.identity(new) if tf.is_tensor(new) else new for new in results]

    def shape(self, old: tf.Tensor) -> tf.TensorShape:
        """What is known of the copy of `old`, including what the user's `set_shape` said."""
        return old.shape

    def attrs(self, op: tf.Operation) -> dict[str, tf.compat.v1.AttrValue]:
        # Those with an underscore hold placement and cached shapes.
        return {key: value for key, value in op.node_def.attr.items() if not key.startswith("_")}

    def emit(self, op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        """The outputs of the copy of `op`. After them may come anything to wait for."""
        if op.type in CALLS:
            return self.run(graphs.subgraphs(op)["f"][0], inputs)
        if op.type in IFS | CASES:
            arms = [functools.partial(self.run, arm, inputs[1:]) for arm in branches(op)]
            if op.type in IFS:
                return list(tf.nest.flatten(tf.cond(inputs[0], *arms)))
            return list(tf.nest.flatten(tf.switch_case(inputs[0], arms)))
        if op.type in WHILES:
            return self._loop(op, inputs)
        dtypes = [tensor.dtype for tensor in op.outputs]
        new = graphs.create_op(op.type, inputs, dtypes, self.attrs(op), op.name.rpartition("/")[2])
        return list(new.outputs) or [new]

    def _loop(self, op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        (test,), (body,) = (graphs.subgraphs(op)[key] for key in ("cond", "body"))
        moving = [at for at, out in enumerate(body.outputs) if origin(out) is not body.inputs[at]]

        def complete(state: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            given = dict(zip(moving, state, strict=True))
            return [given.get(at, fixed) for at, fixed in enumerate(inputs)]

        def advance(*state: tf.Tensor) -> list[tf.Tensor]:
            results = self.run(body, complete(state))
            return [results[at] for at in moving]

        return complete(
            tf.while_loop(
                lambda *state: self.run(test, complete(state))[0],
                advance,
                [inputs[at] for at in moving],
                shape_invariants=[self.shape(op.outputs[at]) for at in moving],
                parallel_iterations=op.get_attr("parallel_iterations"),
            )
        )


def _is_graph_item(value: object) -> bool:
    return isinstance(value, tf.Operation) or bool(tf.is_symbolic_tensor(value))


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function from elements of `takes` to elements of `gives`."""

    name: str
    function: Function
    takes: Nest
    gives: Nest
    traced: object  # keeps alive the variables and Python functions that the graph refers to

    @classmethod
    def of(cls, traced: Any, takes: Nest, name: str) -> "Program":
        return cls(name, traced.function, takes, traced.output_structure, traced)

    @property
    def arguments(self) -> list[tf.TensorSpec]:
        return list(datasets.tensor_specs(self.takes))

    def play(self, replay: Replay, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Add the ops to the current graph, from an element's flat tensors to the result's."""
        return replay.run(self.function.graph, [*tensors, *self.function.captured_inputs])

    def retraced(
        self, body: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]], **specs: Nest
    ) -> "Program":
        """The program that `body` traces, with `takes` and `gives` changed as `specs` say."""
        shell = dataclasses.replace(self, **specs)
        # Unlike tf.function, this keeps nothing alive that the results do not depend on.
        function = tf.compat.v1.wrap_function(
            lambda *tensors: [tf.identity(result) for result in body(tensors)], shell.arguments
        )
        return dataclasses.replace(shell, function=function)


def operations(graph: tf.Graph) -> list[tf.Operation]:
    """The ops that run, in the graph and in its branches and loops."""
    found = needed(graph)
    inner = [each for op in found for some in graphs.subgraphs(op).values() for each in some]
    return found + [op for each in inner for op in operations(each)]
