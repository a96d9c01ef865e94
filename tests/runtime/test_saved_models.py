"""Layers whose variables belong to a SavedModel or a `tf.Module` give one device's result."""

import contextlib

import keras
import pytest
import tensorflow as tf

import tfmulti
from tests.training.kit import (
    FIT,
    LABELS,
    SPARSE,
    X,
    assert_same,
    every_variable_checked,
    net,
    on,
    plain,
    result,
)

thorough = pytest.mark.thorough


class Affine(tf.Module):
    def __init__(self):
        self.kernel = tf.Variable(X[:4])

    @tf.function(input_signature=[tf.TensorSpec((None, 4))])
    def serve(self, x):
        return tf.tanh(x @ self.kernel)


class Wrapper(keras.Layer):
    """It gives Keras the module's variable, as `TFSMLayer` does."""

    def __init__(self, module):
        super().__init__()
        self.module = module
        self.kernel = keras.Variable(module.kernel)

    def call(self, x):
        return self.module.serve(x)


def calling(module):
    return keras.layers.Lambda(lambda x: module.serve(x))


MAKERS = {
    "TFSMLayer": keras.layers.TFSMLayer,
    "loaded": lambda path: Wrapper(tf.saved_model.load(path)),
    "module": lambda _: Wrapper(Affine()),
    "untracked": lambda path: calling(tf.saved_model.load(path)),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("saved"))
    tf.saved_model.save(Affine(), folder)
    return folder


def trained(make, scope, trainable, where="before"):
    keras.utils.set_random_seed(3)
    with scope() if where == "inside" else contextlib.nullcontext():
        base = make()
    base.trainable = trainable
    with scope():
        model = net(base)
        model.compile(keras.optimizers.Adam(0.1), SPARSE)
    model.set_weights([0.5 * weight for weight in model.get_weights()])
    history = model.fit(X, LABELS, **FIT)
    return {**result(model, history), "called": model(X).numpy()}


@pytest.mark.parametrize(
    ("kind", "trainable", "where", "settings"),
    [
        pytest.param("TFSMLayer", False, "before", {}, marks=pytest.mark.core),
        ("module", True, "before", {}),
        ("TFSMLayer", True, "before", {"shard": "weights"}),
        ("TFSMLayer", True, "before", {"xla": True}),
        *(
            pytest.param(*case, marks=thorough)
            for case in [
                ("TFSMLayer", True, "before", {}),
                ("TFSMLayer", True, "inside", {}),
                ("TFSMLayer", False, "inside", {}),
                ("TFSMLayer", True, "inside", {"shard": "weights"}),
                ("loaded", True, "before", {}),
                ("loaded", False, "before", {}),
                ("module", True, "inside", {}),
                ("untracked", False, "before", {}),
            ]
        ),
    ],
)
def test_in_a_scope(saved, path, kind, trainable, where, settings):
    def make():
        return MAKERS[kind](saved)

    with every_variable_checked():
        got = trained(make, on(3, **settings), trainable, where)
    assert_same(got, trained(make, plain, trainable))


@thorough
@pytest.mark.parametrize("kind", ["TFSMLayer", "loaded"])
def test_after_init(saved, kind):
    def make():
        return MAKERS[kind](saved)

    want = trained(make, plain, True)
    tfmulti.init(devices="cpu", virtual_devices=2)
    assert_same(trained(make, plain, True), want)
