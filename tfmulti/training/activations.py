"""Estimate the memory that a batch takes inside a model, from a trace. Nothing is run."""

import math
from collections.abc import Iterable

import keras
import tensorflow as tf

from tfmulti.aliases import Nest, Variable
from tfmulti.compat.graph import reading
from tfmulti.compat.state import variables

_COPIES = ("Const", "ReadVariableOp", "Placeholder")


def traced(model: keras.Model, x: Nest, *, trains: bool) -> tf.Graph:
    """The graph of a forward pass over tensors or specs, and of a backward one if it trains."""

    def step(x: Nest) -> Nest:
        with keras.StatelessScope(), tf.GradientTape() as tape:
            outputs = tf.nest.flatten(model(x, training=trains))
        weights = [variables.storage(weight) for weight in model.trainable_weights]
        floats = [y for y in outputs if y is not None and y.dtype.is_floating]
        return tape.gradient(floats, weights) if trains and floats and weights else outputs

    return tf.function(step, autograph=False).get_concrete_function(x).graph


def kept(graph: tf.Graph) -> list[tf.Tensor]:
    """The tensors of the forward pass that the backward pass reads."""
    backward = filter(reading.is_backward, graph.get_operations())
    read = {tensor.name: tensor for op in backward if op.type != "Shape" for tensor in op.inputs}
    return [t for t in read.values() if not reading.is_backward(t.op) and t.op.type not in _COPIES]


def peak(graph: tf.Graph) -> int:
    """The bytes that training keeps, or with no backward pass one op's input and output."""
    computed = (op for op in graph.get_operations() if op.type not in _COPIES)
    return size(kept(graph)) or 2 * max(size([tensor]) for op in computed for tensor in op.outputs)


def size(tensors: Iterable["tf.Tensor | Variable"]) -> int:
    """The bytes of those whose shape is known."""
    known = [tensor for tensor in tensors if tf.TensorShape(tensor.shape).is_fully_defined()]
    return sum(math.prod(tensor.shape) * tf.as_dtype(tensor.dtype).size for tensor in known)
