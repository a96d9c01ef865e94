"""Wrote the folder `format_3`. Run as a script, with the package of commit db81394 on the path."""

import contextlib
import pathlib

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfmulti

FOLDER = pathlib.Path(__file__).parent / "format_3"
IMAGES = np.random.default_rng(0).uniform(size=(10, 2, 2, 1)).astype("float32")


class Interrupt(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == 5:
            raise KeyboardInterrupt


def train(folder, *more, after=lambda x: x, **settings):
    """A seeded layer augments the data, in a map that `after` ends."""
    keras.utils.set_random_seed(3)
    with tfmulti.scope(devices="cpu", virtual_devices=2, **settings):
        model = keras.Sequential([keras.Input((2, 2, 1)), layers.Flatten(), layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.1), "mse")
    flip = layers.RandomFlip(seed=1)
    data = tf.data.Dataset.from_tensor_slices((IMAGES, IMAGES[:, 0, 0])).batch(5).repeat(2)
    data = data.map(lambda x, y: (after(flip(x)), y))
    listed = [keras.callbacks.BackupAndRestore(folder, 1), *more]
    with contextlib.suppress(KeyboardInterrupt):
        model.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=listed)
    return model


if __name__ == "__main__":
    train(FOLDER, Interrupt())
