"""What sharding asks of NCCL and of the GPUs' memory, and the message for a full GPU."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.gpu_path.kit import on, peaks, repeated
from tests.gpu_path.test_processes import run
from tests.null_driver import A100, GIB
from tests.training.kit import FIT, LABELS, TOKENS, built, net
from tests.training.test_sharding import OPTIMIZERS, odd
from tfmulti.devices import shards
from tfmulti.partition.lowering import scheduling

WIDTH = 512


class Block(keras.Layer):
    def __init__(self, again):
        super().__init__()
        self.inner = keras.Sequential([layers.Dense(WIDTH, "relu") for _ in range(4)])
        self.again = again

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        return (tf.recompute_grad(self.inner) if self.again else self.inner)(x)


def peak(shard, examples, again=False):
    """On the fullest of three GPUs, as a multiple of the weights' size."""
    x, models = np.zeros((examples, WIDTH), "float32"), []

    def build():
        return keras.Sequential([keras.Input((WIDTH,)), *(Block(again) for _ in range(4))])

    def train():
        models.append(built(on(3, shard=shard, xla=False), build, keras.optimizers.Adam, "mse"))
        models[0].fit(repeated(x, x), steps_per_epoch=2, shuffle=False, verbose=0)

    with mock.patch.object(scheduling, "BUCKET_BYTES", 4 * WIDTH * WIDTH):
        return peaks(train, 3).max() / (4 * models[0].count_params())


def test_each_setting_lowers_the_peak():
    assert peak("none", 6) > 3
    assert peak("optimizer", 6) < 2.8
    assert peak("weights", 6) < 2


@pytest.mark.parametrize("shard", ["none", "weights"])
def test_recompute_grad_lowers_the_peak(shard):
    assert peak(shard, 3 * 8192, again=True) < 0.8 * peak(shard, 3 * 8192)


@pytest.mark.parametrize(
    ("shard", "build", "name", "settings"),
    [
        ("optimizer", odd, "Adam", {"xla": False}),
        ("weights", odd, "Adam", {"dtype": "bf16"}),
        # Keras scales a sparse gradient with ops that read its indices, which are noise here.
        (
            "weights",
            lambda: net(layers.Dense(7), shape=(5,)),
            "loss scaling",
            {"dtype": "fp16", "xla": False},
        ),
    ],
)
def test_nccl_scatters_and_gathers(shard, build, name, settings, collectives):
    with mock.patch.object(shards, "SMALLEST", 6):
        model = built(on(3, shard=shard, **settings), build, OPTIMIZERS[name])
        model.fit(TOKENS, LABELS, **FIT)
    assert {"reduce-scatter", "all-gather"} <= {each.operation for each in collectives()}
    assert model.predict(TOKENS, verbose=0).shape == model(TOKENS).shape == (len(TOKENS), 3)


def test_a_model_larger_than_a_gpu_is_explained_and_then_trains_sharded(machine):
    machine.set(*[A100(total=GIB)] * 4)
    text = """
        import gc

        def build(depth):
            wide = (keras.layers.Dense(2048, kernel_initializer="zeros") for _ in range(depth))
            return lambda: net(*wide, shape=(2048,))

        x, y = np.zeros((8, 2048), "float32"), np.zeros(8)
        model = built(lambda: tfmulti.scope(xla=False), build(24), keras.optimizers.Adam)
        try:
            model.fit(x, y, verbose=0)
        except tf.errors.ResourceExhaustedError as error:
            print(error)
        del model
        gc.collect()
        model = built(lambda: tfmulti.scope(xla=False, shard="weights"), build(66))
        model.fit(x, y, verbose=0)
        model.set_weights(model.get_weights())
        model.predict(x, verbose=0)
        print(4 * model.count_params())
    """
    *message, size = run(machine.folder, text).stdout.splitlines()
    assert int(size) > GIB
    assert message[0].startswith("A GPU ran out of memory in fit")
    assert [line.split()[-2] for line in message[2:5]] == ["402.9", "402.9", "805.7"]
    assert 'Try tfmulti.scope(shard="' in message[-1]
