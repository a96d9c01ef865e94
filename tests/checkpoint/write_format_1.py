"""Wrote the folder `format_1`, with the package of commit a696816 first on the path."""

import contextlib
import pathlib

import keras
import numpy as np

import tfmulti

FOLDER = pathlib.Path(__file__).with_name("format_1")
X = np.random.default_rng(0).normal(size=(20, 2)).astype("float32")


def train(folder, *more):
    keras.utils.set_random_seed(3)
    with tfmulti.scope(devices="cpu", virtual_devices=1):
        model = keras.Sequential(
            [keras.Input((2,)), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
        )
        model.compile("adam", "mse")
    slower = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=2, min_delta=9)
    listed = [keras.callbacks.BackupAndRestore(folder), slower, *more]
    model.fit(X, X.sum(axis=1), batch_size=8, epochs=4, verbose=0, callbacks=listed)
    return model


class Interrupt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise KeyboardInterrupt


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        train(FOLDER, Interrupt())
