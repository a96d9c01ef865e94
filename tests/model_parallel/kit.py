"""Small models, and a comparison of a split model with plain Keras on one device."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfmulti
from tests.graphs import executed

EXAMPLES, BATCH = 23, 10  # the last batch has 3 examples


def scope(devices=2, **settings):
    return tfmulti.scope(devices="cpu", virtual_devices=devices, **settings)


def seeded(build):
    def again():
        keras.utils.set_random_seed(3)
        return build()

    return again


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def mlp(*extra, **options):
    return keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(6, activation="tanh", name="a", **options),
            *extra,
            layers.Dense(7, activation="tanh", name="b", **options),
            layers.Dense(2, name="c", **options),
        ]
    )


def regression():
    return floats(EXAMPLES, 4), floats(EXAMPLES, 2, seed=1)


def one_batch():
    """For tests that are not about uneven batches, which cost a second trace."""
    return floats(BATCH, 4), floats(BATCH, 2, seed=1)


def sgd(model):
    model.compile(keras.optimizers.SGD(0.1), "mse")


def fit(model, data, **options):
    options = {"epochs": 2, "shuffle": False, "verbose": 0, **options}
    return model.fit(*data, batch_size=BATCH, **options).history


def assert_close(got, expected, tolerance=2e-5):
    keras.tree.assert_same_structure(got, expected)
    for a, b in zip(keras.tree.flatten(got), keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def values(variables):
    return [variable.numpy() for variable in variables]


def assert_trains_the_same(
    build, data, compile=sgd, *, devices=2, tolerance=2e-5, fit_options=None, **split
):
    """Train a plain and a split model from the same start, and return both."""
    plain = seeded(build)()
    compile(plain)
    with scope(devices):
        model = tfmulti.split_model(seeded(build), **split)
        compile(model)
    histories = [fit(each, data, **fit_options or {}) for each in (model, plain)]
    assert_close(*histories, tolerance)
    assert_close(model.get_weights(), plain.get_weights(), tolerance)
    assert_close(values(model.optimizer.variables), values(plain.optimizer.variables), tolerance)
    return model, plain


def device(thing):
    """`CPU:1`, for a Keras variable or a device's name."""
    name = thing if isinstance(thing, str) else thing.value.device
    return name.rpartition("device:")[2]


def placed_graph(run):
    """The largest graph that `run` executes, as placed and optimized, and its partitions."""
    functions = executed(run)
    step = max(functions, key=lambda each: len(each.post_optimization_graph.node))
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(step.post_optimization_graph, name="")
    return graph, {device(part.node[0].device): part for part in step.partition_graphs}


def transfers(graph):
    """The tensors that leave the device that made them."""
    return {
        x.ref(): x
        for op in graph.get_operations()
        for x in op.inputs
        if device(x.device) != device(op.device)
    }.values()
