"""A hand-written training loop, with `@tfmulti.step` in the place of `@tf.function`.

python examples/custom_loop.py --devices=cpu --virtual_devices=2
"""

import keras
import tensorflow as tf
from absl import app, flags
from sklearn.datasets import load_digits

import tfmulti

_EPOCHS = flags.DEFINE_integer("epochs", 5, "Passes over the data.", lower_bound=1)
_BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Examples in a step, over all devices.", 1)
tfmulti.define_flags()


def main(_: list[str]) -> None:
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype("float32")

    with tfmulti.scope():
        model = keras.Sequential(
            [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
        )
        optimizer = keras.optimizers.Adam(0.01)
        crossentropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        mean_loss = keras.metrics.Mean()

    @tfmulti.step
    def train(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = crossentropy(labels, model(images, training=True))
        gradients = tape.gradient(loss, model.trainable_weights)  # of the whole batch
        gradients, norm = tf.clip_by_global_norm(gradients, 1.0)
        optimizer.apply(gradients, model.trainable_weights)
        mean_loss.update_state(loss)
        return norm

    @tfmulti.step
    def accuracy(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(keras.metrics.sparse_categorical_accuracy(labels, model(images)))

    data = tfmulti.dataset((x[:1500], y[:1500]), batch_size=_BATCH_SIZE.value, shuffle=True)
    for epoch in range(1, _EPOCHS.value + 1):
        mean_loss.reset_state()
        steepest = max(train.over(data))
        print(f"Epoch {epoch}: loss {mean_loss.result():.4f}, largest gradient {steepest:.2f}")
    print(f"Test accuracy: {accuracy(x[1500:], y[1500:]):.4f}")


if __name__ == "__main__":
    app.run(main)
