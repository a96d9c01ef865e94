"""The models that `tfmulti test` trains. Each takes its width, and comes with random examples."""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfmulti.aliases import Array

_CLASSES, _WORDS = 10, 1000


@dataclasses.dataclass(frozen=True)
class Subject:
    """A model for images of `size` pixels a side, or for sequences of `size` tokens."""

    body: Callable[[keras.KerasTensor, int], keras.KerasTensor]
    width: int
    size: int
    tokens: bool = False
    dtype: str | None = None
    shard: str | None = None

    def build(self) -> keras.Model:
        example = self.examples(1)[0]
        inputs = keras.Input(example.shape[1:], dtype=example.dtype.name)
        scores = layers.Dense(_CLASSES, dtype="float32")(self.body(inputs, self.width))
        model = keras.Model(inputs, scores)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        # Adam would blow rounding up to a full step wherever a gradient is nearly 0.
        model.compile(keras.optimizers.SGD(0.05, momentum=0.9), loss, metrics=["accuracy"])
        return model

    def examples(self, count: int) -> tuple[Array, Array]:
        rng = np.random.default_rng(0)
        labels = rng.integers(0, _CLASSES, count)
        if self.tokens:
            return rng.integers(0, _WORDS, (count, self.size)), labels
        return rng.standard_normal((count, self.size, self.size, 3), np.float32), labels


def _dense(x: keras.KerasTensor, width: int) -> keras.KerasTensor:
    return layers.Dropout(0.3)(layers.Dense(width, "tanh")(layers.Flatten()(x)))


def _convolutional(x: keras.KerasTensor, width: int) -> keras.KerasTensor:
    for filters in (width, 2 * width):
        x = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
        x = layers.AveragePooling2D(2)(layers.Activation("silu")(layers.BatchNormalization()(x)))
    return layers.GlobalAveragePooling2D()(x)


def _recurrent(x: keras.KerasTensor, width: int) -> keras.KerasTensor:
    return layers.LSTM(width)(layers.Embedding(_WORDS, width)(x))


class _Positions(layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.table = layers.Embedding(*shape[1:])
        self.table.build()

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x + self.table(keras.ops.arange(x.shape[1]))


def _transformer(x: keras.KerasTensor, width: int) -> keras.KerasTensor:
    x = _Positions()(layers.Embedding(_WORDS, width)(x))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, width // 4)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(x)))
    return layers.GlobalAveragePooling1D()(x)


COMPARED = {
    "dense net with dropout": Subject(_dense, 32, 4),
    "CNN with batch norm": Subject(_convolutional, 8, 8),
    "LSTM": Subject(_recurrent, 16, 8, tokens=True),
    "transformer": Subject(_transformer, 16, 8, tokens=True),
    "CNN in fp16": Subject(_convolutional, 8, 8, dtype="mixed_float16"),
    "transformer with sharded weights": Subject(_transformer, 64, 8, tokens=True, shard="weights"),
}
INSIDE_XLA = {
    "CNN with collectives inside XLA": COMPARED["CNN with batch norm"],
    "sharded weights with collectives inside XLA": COMPARED["transformer with sharded weights"],
}


def timed(*, on_gpus: bool) -> dict[str, Subject]:
    """Large enough to keep such a device busy."""
    scale = 8 if on_gpus else 1
    return {
        "CNN with batch norm": Subject(_convolutional, 16 * scale, 12 * scale),
        "transformer": Subject(_transformer, 128 * scale, 16 * scale, tokens=True),
    }
