"""The models that compare.py times. Each takes the Keras to build with, 2 or 3."""

from types import ModuleType
from typing import Any

import numpy as np

EXAMPLES = 1024


def dense(keras: ModuleType) -> Any:
    hidden = [keras.layers.Dense(units, "relu") for units in (256, 128)]
    return keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10, "softmax")])


def cnn(keras: ModuleType) -> Any:
    """One convolution over images of 28 by 28."""
    layers = keras.layers
    inputs = keras.Input((28, 28, 1))
    x = layers.Conv2D(32, 3, activation="relu")(layers.Rescaling(1 / 255)(inputs))
    return keras.Model(
        inputs, layers.Dense(10, "softmax")(layers.Flatten()(layers.MaxPooling2D()(x)))
    )


def transformer(keras: ModuleType) -> Any:
    """Four blocks of width 32 over 16 tokens."""
    layers = keras.layers
    inputs = keras.Input((16,), dtype="int32")
    x = layers.Embedding(1000, 32)(inputs)
    for _ in range(4):
        x = layers.LayerNormalization()(layers.add([x, layers.MultiHeadAttention(2, 16)(x, x)]))
        x = layers.LayerNormalization()(
            layers.add([x, layers.Dense(32)(layers.Dense(64, "relu")(x))])
        )
    return keras.Model(inputs, layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x)))


def resnet(keras: ModuleType, synchronized: bool = True) -> Any:
    """Two residual blocks, and five batch norms over the whole batch."""
    layers = keras.layers
    synchronized &= keras.backend.backend() != "jax"  # where it is always so, and no option

    def normalized(x: Any) -> Any:
        x = layers.Conv2D(16, 3, padding="same", use_bias=False)(x)
        return layers.BatchNormalization(synchronized=synchronized)(x)

    inputs = keras.Input((16, 16, 3))
    x = layers.ReLU()(normalized(inputs))
    for _ in range(2):
        x = layers.ReLU()(layers.add([x, normalized(layers.ReLU()(normalized(x)))]))
    return keras.Model(inputs, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))


def resnet_local(keras: ModuleType) -> Any:
    """The same with batch norm on each device."""
    return resnet(keras, synchronized=False)


def embedding(keras: ModuleType) -> Any:
    """An embedding of 100,000 vectors of 32."""
    layers = keras.layers
    table = [layers.Embedding(100_000, 32), layers.GlobalAveragePooling1D()]
    return keras.Sequential(
        [keras.Input((16,), dtype="int32"), *table, layers.Dense(10, "softmax")]
    )


NETWORKS = {f.__name__: f for f in (dense, cnn, transformer, resnet, resnet_local, embedding)}


def data(name: str, model: Any) -> tuple[np.ndarray, np.ndarray]:
    """Random examples that fit the model."""
    rng = np.random.default_rng(0)
    shape = (EXAMPLES, *model.inputs[0].shape[1:])
    tokens = {"transformer": 1000, "embedding": 100_000}.get(name)
    x = rng.integers(0, tokens, shape, "int32") if tokens else rng.random(shape, "float32")
    return x, rng.integers(0, 10, EXAMPLES)


def batches(name: str, model: Any, size: int) -> Any:
    """An endless dataset of full batches that cost next to nothing to read."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False  # or each `fit` ends with a wait for the tuner's thread
    examples = tf.data.Dataset.from_tensor_slices(data(name, model)).repeat()
    kept = examples.batch(size, drop_remainder=True).take(16).cache()
    return kept.repeat().prefetch(2).with_options(options)
