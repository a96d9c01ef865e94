"""Small models with layouts, and scopes that set a `keras.distribution`."""

import contextlib

import keras
import numpy as np
from keras import distribution, layers, ops

import tfmulti

VOCABULARY, LENGTH, WIDTH, HEADS = 24, 6, 16, 4
ROWS = 16  # in batches of 5, the last of which has one row
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, (ROWS, LENGTH + 1))
TEXT = (TOKENS[:, :-1], TOKENS[:, 1:])

PAIRS = {".*up./kernel": (None, "model"), ".*down./kernel": ("model", None)}
MEGATRON = {
    ".*tokens/embeddings": ("model", None),
    ".*(query|key|value)/kernel": (None, "model", None),
    ".*(query|key|value)/bias": ("model", None),
    ".*attention_output/kernel": ("model", None, None),
    ".*up/kernel": (None, "model"),
    ".*down/kernel": ("model", None),
}
# As keras-hub writes them, with the batch's axis dividing the weights too.
BOTH_AXES = {
    ".*tokens/embeddings": ("model", "batch"),
    ".*(query|key|value)/kernel": ("batch", "model", None),
    ".*attention_output/kernel": ("model", None, "batch"),
    ".*up/kernel": ("batch", "model"),
    ".*down/kernel": ("model", "batch"),
}


def parallel(shape, layouts, names=("batch", "model"), devices=None):
    layout_map = distribution.LayoutMap(distribution.DeviceMesh(shape, names, devices))
    for path, layout in layouts.items():
        layout_map[path] = layout
    return distribution.ModelParallel(layout_map=layout_map, batch_dim_name="batch")


def mesh(shape, layouts=MEGATRON, names=("batch", "model"), **settings):
    @contextlib.contextmanager
    def scope():
        with (
            tfmulti.scope("cpu", virtual_devices=int(np.prod(shape)), **settings),
            parallel(shape, layouts, names).scope(),
        ):
            yield

    return scope


class LanguageModel(keras.Model):
    """One transformer block, whose output layer is its embedding."""

    def __init__(self, dropout=0.0, **options):
        super().__init__(**options)
        self.dropout = dropout
        self.tokens = layers.Embedding(VOCABULARY, WIDTH, name="tokens")
        self.norm = layers.LayerNormalization()
        self.attention = layers.MultiHeadAttention(HEADS, 4, dropout=dropout, seed=1)
        self.up = layers.Dense(32, "gelu", name="up")
        self.drop = layers.Dropout(dropout, seed=2)
        self.down = layers.Dense(WIDTH, name="down")

    def call(self, tokens):
        x = self.tokens(tokens)
        x += self.attention(x, x, use_causal_mask=True)
        x += self.down(self.drop(self.up(self.norm(x))))
        return ops.matmul(x, ops.transpose(ops.cast(self.tokens.embeddings, x.dtype)))

    def get_config(self):
        return {"dropout": self.dropout}


def language_model(dropout=0.0):
    model = LanguageModel(dropout)
    model(TEXT[0][:1])
    return model


def from_logits():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def pairs():
    sizes = {"up0": 64, "down0": 16, "up1": 64, "down1": 16}
    hidden = [layers.Dense(units, "tanh", name=name) for name, units in sizes.items()]
    return keras.Sequential(
        [keras.Input((4,)), layers.Dense(16), *hidden, layers.Dense(3, "softmax")]
    )
