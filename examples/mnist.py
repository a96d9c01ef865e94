"""Train a small image classifier on every free GPU.

    python examples/mnist.py --data=fashion_mnist --epochs=2 --output=model.keras

With no GPU, add --devices=cpu --virtual_devices=2 to try two devices on the CPU.
"""

import math
import os

import idx
import keras
import numpy as np
from absl import app, flags

import tfmulti

_DATA = flags.DEFINE_string(
    "data", "digits", "digits (needs no network), mnist, fashion_mnist, or a folder of IDX files."
)
_EPOCHS = flags.DEFINE_integer("epochs", 10, "Passes over the data.", lower_bound=1)
_BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Examples in a step, over all devices.", 1)
_OUTPUT = flags.DEFINE_string("output", None, "Save the model to this .keras file.")
flags.register_validator(
    _OUTPUT,
    lambda path: not path or path.endswith(".keras"),
    "--output must end in .keras, as in --output=model.keras",
)
tfmulti.define_flags()


def load(name: str) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """Training and test images with pixels from 0 to 255, each with their labels."""
    if name == "digits":
        try:
            from sklearn.datasets import load_digits
        except ImportError as error:
            raise ValueError(
                "--data=digits needs scikit-learn: pip install scikit-learn"
            ) from error
        digits = load_digits()
        images = (digits.images * (255 / 16)).round().astype("uint8")
        held_out = np.arange(len(images)) % 6 == 5  # every sixth image
        return tuple((images[part], digits.target[part]) for part in (~held_out, held_out))
    if os.path.isdir(os.path.expanduser(name)):
        return idx.load(name)
    if name in ("mnist", "fashion_mnist"):
        try:
            return getattr(keras.datasets, name).load_data()
        except Exception as error:  # Keras raises the base class when a download fails
            raise ValueError(f"Cannot download {name}: {error}. Try --data=digits.") from error
    raise ValueError(f"--data={name} is not digits, mnist, fashion_mnist or a folder.")


def build(shape: tuple[int, ...]) -> keras.Model:
    """The classifier. It takes raw pixels and returns each class's probability."""
    return keras.Sequential(
        [
            keras.Input(shape),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(64, 3, padding="same", activation="relu"),
            keras.layers.BatchNormalization(momentum=0.8),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(10, activation="softmax", dtype="float32"),
        ]
    )


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}. Flags look like --epochs=2.")
    output = _OUTPUT.value and os.path.abspath(os.path.expanduser(_OUTPUT.value))
    try:
        (x, y), (x_test, y_test) = load(_DATA.value)
        if output:
            os.makedirs(os.path.dirname(output), exist_ok=True)
    except (ValueError, OSError) as error:
        raise SystemExit(str(error)) from error
    x, x_test = x[..., None], x_test[..., None]

    keras.utils.set_random_seed(0)
    steps = _EPOCHS.value * math.ceil(len(x) / _BATCH_SIZE.value)
    with tfmulti.scope():
        model = build(x.shape[1:])
        optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, steps))
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(
        x, y, _BATCH_SIZE.value, epochs=_EPOCHS.value, validation_data=(x_test, y_test)
    )

    print(f"Test accuracy: {history.history['val_accuracy'][-1]:.4f}")
    if output:
        model.save(output)


if __name__ == "__main__":
    app.run(main)
