"""A GAN with two optimizers. Its `train_step` is written for one device and runs on all.

    python examples/gan.py --devices=cpu --virtual_devices=2

It learns to draw scikit-learn's 8 x 8 digits, and prints a few.
"""

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags
from keras import layers, ops
from sklearn.datasets import load_digits

import tfmulti

_EPOCHS = flags.DEFINE_integer("epochs", 60, "Passes over the data.", lower_bound=1)
_BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Examples in a step, over all devices.", 1)
tfmulti.define_flags()

NOISE = 16


class Gan(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.generator = keras.Sequential(
            [
                keras.Input((NOISE,)),
                layers.Dense(128),
                layers.BatchNormalization(momentum=0.9),
                layers.LeakyReLU(),
                layers.Dense(64, "sigmoid"),
            ]
        )
        self.critic = keras.Sequential(
            [
                keras.Input((64,)),
                layers.Dense(128, "leaky_relu"),
                layers.Dropout(0.2),
                layers.Dense(1),
            ]
        )
        self.generator_optimizer = keras.optimizers.Adam(2e-3, beta_1=0.5)
        self.critic_optimizer = keras.optimizers.Adam(2e-3, beta_1=0.5)
        self.seeds = keras.random.SeedGenerator()
        self.generator_loss = keras.metrics.Mean(name="generator_loss")
        self.critic_loss = keras.metrics.Mean(name="critic_loss")

    def train_step(self, real: tf.Tensor) -> dict[str, tf.Tensor]:
        noise = keras.random.normal((ops.shape(real)[0], NOISE), seed=self.seeds)
        with tf.GradientTape(persistent=True) as tape:
            on_fake = self.critic(self.generator(noise, training=True), training=True)
            on_real = self.critic(real, training=True)
            critic_loss = ops.mean(ops.softplus(on_fake) + ops.softplus(-on_real))
            generator_loss = ops.mean(ops.softplus(-on_fake))
        critic, generator = self.critic.trainable_weights, self.generator.trainable_weights
        gradients = tape.gradient(critic_loss, critic), tape.gradient(generator_loss, generator)
        self.critic_optimizer.apply(gradients[0], critic)
        self.generator_optimizer.apply(gradients[1], generator)
        self.critic_loss.update_state(critic_loss)
        self.generator_loss.update_state(generator_loss)
        return {mean.name: mean.result() for mean in (self.critic_loss, self.generator_loss)}


def main(_: list[str]) -> None:
    images = (load_digits().data / 16).astype("float32")
    with tfmulti.scope():
        gan = Gan()
        gan.compile()
    gan.fit(images, batch_size=_BATCH_SIZE.value, epochs=_EPOCHS.value, verbose=2)

    drawn = gan.generator.predict(np.random.normal(size=(512, NOISE)), verbose=0)
    for line in drawn[:8].reshape(8, 8, 8).transpose(1, 0, 2):
        print("   ".join("".join(" .+#"[int(pixel * 3.99)] for pixel in row) for row in line))
    print(f"Distance from the mean real image: {np.abs(drawn.mean(0) - images.mean(0)).mean():.3f}")


if __name__ == "__main__":
    app.run(main)
