"""Whole models train with no activation gathered, forward or backward."""

import dataclasses

import keras
import numpy as np
import pytest
from keras import applications, layers, ops

from benchmarks import networks
from tests.training.kit import built, on
from tfmulti.devices import group as groups
from tfmulti.input import batches
from tfmulti.partition.lowering import scheduling
from tfmulti.training import trainer

IMAGE = (32, 32, 3)


class Positions(layers.Layer):
    """Adds a learned position table, and puts a class token in front."""

    def build(self, shape):
        self.table = layers.Embedding(shape[1] + 1, shape[2])
        self.token = self.add_weight((1, 1, shape[2]))

    def call(self, x):
        x = ops.concatenate([ops.tile(self.token, (ops.shape(x)[0], 1, 1)), x], 1)
        return x + self.table(ops.arange(ops.shape(x)[1]))


def block(x, **attention):
    normal = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(2, 4, dropout=0.1)(normal, normal, **attention)
    hidden = layers.Dense(16, "gelu")(layers.LayerNormalization()(x))
    return x + layers.Dropout(0.1)(layers.Dense(8)(hidden))


def vit():
    images = keras.Input(IMAGE)
    patches = layers.Reshape((16, -1))(ops.image.extract_patches(images, 8))
    x = block(Positions()(layers.Dense(8)(patches)))
    return keras.Model(images, layers.Dense(3, "softmax")(x[:, 0]))


def gpt():
    tokens = keras.Input((6,), dtype="int32")
    x = block(Positions()(layers.Embedding(9, 8)(tokens)), use_causal_mask=True)
    return keras.Model(tokens, layers.Dense(9, "softmax")(x))


def unet():
    images = keras.Input(IMAGE)
    top = layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(images))
    low = layers.SeparableConv2D(4, 3, padding="same")(layers.MaxPooling2D()(top))
    up = [layers.Conv2DTranspose(4, 3, 2, "same")(low), layers.UpSampling2D()(low), top]
    return keras.Model(images, layers.Conv2D(3, 1, activation="softmax")(layers.concatenate(up)))


def recurrent(cell):
    hidden = [layers.Bidirectional(cell(4, return_sequences=True, dropout=0.1)), cell(4)]
    tokens = [keras.Input((6,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True)]
    return keras.Sequential([*tokens, *hidden, layers.Dense(3, "softmax")])


def application(name):
    return lambda: getattr(applications, name)(weights=None, input_shape=IMAGE, classes=3)


MODELS = {
    **{name: lambda make=make: make(keras) for name, make in networks.NETWORKS.items()},
    **{name: application(name) for name in ("ResNet50", "MobileNetV3Small", "EfficientNetB0")},
    "vit": vit,
    "gpt": gpt,
    "unet": unet,
    "lstm": lambda: recurrent(layers.LSTM),
    "gru": lambda: recurrent(layers.GRU),
}
LARGE = {"ResNet50", "EfficientNetB0"}  # MobileNet has the same kinds of layer


@pytest.mark.parametrize("any_size", [pytest.param(False, marks=pytest.mark.thorough), True])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.thorough if n in LARGE else ()) for n in MODELS]
)
@pytest.mark.slow
def test_no_activation_is_gathered(name, any_size):
    model = built(on(3), MODELS[name], metrics=["accuracy"])
    x = np.ones((7, *model.input_shape[1:]), model.inputs[0].dtype)
    batch = batches.of((x, np.zeros((7, *model.output_shape[1:-1]), "int32")))
    program = trainer.Mirrored(groups.owner(model), model, "train").program
    summary = program.summary(dataclasses.replace(batch, varies=any_size))
    assert [gather.op.name for gather in summary.gathers] == []
    assert summary.split_share == 1
    # One each way for a batch norm and one for the gradients, so none inside a loop over time.
    norms = sum(isinstance(layer, layers.BatchNormalization) for layer in model.layers)
    assert summary.collectives <= 2 * norms + 1 + summary.reduced // scheduling.BUCKET_BYTES
