"""Wrote the folders `format_1_lora`, `format_2` and `format_2_lora`.

Run as a script with the names of the folders, and with the package of commit a696816 for format 1
or d7214c1 for format 2 first on the path.
"""

import contextlib
import pathlib
import sys

import keras
import numpy as np
from keras import layers

import tfmulti

HERE = pathlib.Path(__file__).parent
TOKENS = np.random.default_rng(0).integers(0, 5, (20, 2))
TARGETS = TOKENS.sum(axis=1) / 4


def made(*, lora, optimizer=keras.optimizers.Adam, more=()):
    keras.utils.set_random_seed(3)
    rank = 2 if lora else None
    with tfmulti.scope(devices="cpu", virtual_devices=1):
        first = [keras.Input((2,), dtype="int32"), layers.Embedding(5, 3, lora_rank=rank)]
        last = [layers.Flatten(), layers.Dropout(0.1), layers.Dense(1, lora_rank=rank)]
        model = keras.Sequential([*first, *last, *more])
        model.compile(optimizer(0.02), "mse")
    return model


def train(model, folder, *more, save_freq="epoch"):
    listed = [keras.callbacks.BackupAndRestore(folder, save_freq), *more]
    model.fit(TOKENS, TARGETS, batch_size=8, epochs=4, verbose=0, callbacks=listed)
    return model


class Interrupt(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == 7:
            raise KeyboardInterrupt


if __name__ == "__main__":
    for name in sys.argv[1:]:
        is_lora = name.endswith("lora")
        with contextlib.suppress(KeyboardInterrupt):
            train(made(lora=is_lora), HERE / name, Interrupt(), save_freq="epoch" if is_lora else 1)
