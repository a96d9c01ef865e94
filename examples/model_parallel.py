"""Train a transformer whose layers are spread over the GPUs, and save it as an ordinary model.

python examples/model_parallel.py --blocks=24 --width=2048
python examples/model_parallel.py --devices=cpu --virtual_devices=2    # with no GPUs
"""

import keras
import numpy as np
from absl import app, flags
from keras import layers

import tfmulti

FLAGS = flags.FLAGS
VOCABULARY, LENGTH = 256, 32


def transformer(blocks: int = 4, width: int = 64) -> keras.Model:
    """A decoder that predicts each next token."""
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(VOCABULARY, width, name="embedding")(tokens)
    for block in range(blocks):
        y = layers.LayerNormalization(name=f"block{block}_norm1")(x)
        attention = layers.MultiHeadAttention(4, width // 4, name=f"block{block}_attention")
        x = layers.Add(name=f"block{block}_add1")([x, attention(y, y, use_causal_mask=True)])
        y = layers.LayerNormalization(name=f"block{block}_norm2")(x)
        y = layers.Dense(4 * width, activation="gelu", name=f"block{block}_up")(y)
        y = layers.Dense(width, name=f"block{block}_down")(y)
        x = layers.Add(name=f"block{block}_add2")([x, y])
    return keras.Model(tokens, layers.Dense(VOCABULARY, name="logits")(x), name="transformer")


def counting(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Sequences that count up in steps of 1 to 3, and the same sequences one token later."""
    random = np.random.default_rng(0)
    start, step = random.integers(VOCABULARY, size=(count, 1)), random.integers(1, 4, (count, 1))
    tokens = (start + step * np.arange(LENGTH + 1)) % VOCABULARY
    return tokens[:, :-1], tokens[:, 1:]


def main(_: list[str]) -> None:
    with tfmulti.scope():
        model = tfmulti.split_model(
            lambda: transformer(FLAGS.blocks, FLAGS.width),
            at=FLAGS.at,
            micro_batches=FLAGS.micro_batches,
            batch_size=FLAGS.batch_size,
        )
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(2e-3), loss, metrics=["accuracy"])
    print(model.split_plan)

    x, y = counting(FLAGS.steps * FLAGS.batch_size)
    model.fit(x, y, batch_size=FLAGS.batch_size, epochs=FLAGS.epochs, verbose=2)
    if FLAGS.output:
        model.save(FLAGS.output)


if __name__ == "__main__":
    tfmulti.define_flags()
    flags.DEFINE_integer("blocks", 4, "Transformer blocks.", lower_bound=1)
    flags.DEFINE_integer("width", 64, "Values per token.", lower_bound=4)
    flags.DEFINE_list("at", None, "First layers of the later stages. By default, balance memory.")
    flags.DEFINE_integer("micro_batches", 4, "Pieces that each batch is cut into.", lower_bound=1)
    flags.DEFINE_integer("batch_size", 32, "Examples in a batch.", lower_bound=1)
    flags.DEFINE_integer("steps", 50, "Batches in an epoch.", lower_bound=1)
    flags.DEFINE_integer("epochs", 2, "Epochs.", lower_bound=1)
    flags.DEFINE_string("output", None, "A .keras file to save the model to.")
    app.run(main)
