"""Train a small network on images from TFRecords, with augmentation in an ordinary `map`.

On two or more GPUs, tfmulti moves that map to them.

python examples/augment.py                                                # downloads Fashion-MNIST
python examples/augment.py --data_dir=FOLDER_OF_IDX_FILES
python examples/augment.py --devices=cpu --virtual_devices=2 --offload    # with no GPUs
"""

import tempfile
from pathlib import Path

import idx
import keras
import numpy as np
import tensorflow as tf
from absl import app, flags
from keras import layers

import tfmulti

FLAGS = flags.FLAGS
SHAPE = (28, 28, 1)
FEATURES = {
    "image": tf.io.FixedLenFeature([], tf.string),
    "label": tf.io.FixedLenFeature([], tf.int64),
}


def write_records(prefix: Path, images: np.ndarray, labels: np.ndarray, files: int) -> str:
    """Spread the examples over some files, and return the glob for them."""
    for number in range(files):
        with tf.io.TFRecordWriter(f"{prefix}-{number:03}.tfrecord") as writer:
            for image, label in zip(images[number::files], labels[number::files], strict=True):
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(image.tobytes())
                example.features.feature["label"].int64_list.value.append(label)
                writer.write(example.SerializeToString())
    return f"{prefix}-*.tfrecord"


def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """One example. The image stays uint8, a quarter of the bytes, until it is on its device."""
    example = tf.io.parse_single_example(record, FEATURES)
    return tf.reshape(tf.io.decode_raw(example["image"], tf.uint8), SHAPE), example["label"]


def network() -> keras.Model:
    model = keras.Sequential([keras.Input(SHAPE)])
    for filters in 16, 32:
        model.add(layers.Conv2D(filters, 3, strides=2, padding="same", use_bias=False))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
    model.add(layers.Flatten())
    model.add(layers.Dense(10, activation="softmax"))
    return model


def train(train_files: str, test_files: str) -> None:
    with tfmulti.scope():
        model = network()
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

    rescale = layers.Rescaling(1 / 255)
    augment = keras.Sequential(
        [
            layers.RandomFlip("horizontal"),
            layers.RandomRotation(0.02),
            layers.RandomTranslation(0.05, 0.05),
        ]
    )
    training = tfmulti.dataset(train_files, batch_size=FLAGS.batch_size, shuffle=True, parse=parse)
    test = tfmulti.dataset(test_files, batch_size=FLAGS.batch_size, parse=parse)
    history = model.fit(
        training.map(lambda x, y: (augment(rescale(x), training=True), y)),
        validation_data=test.map(lambda x, y: (rescale(x), y)),
        epochs=FLAGS.epochs,
        verbose=2,
    )
    print(f"Test accuracy: {history.history['val_accuracy'][-1]:.3f}")


def main(_: list[str]) -> None:
    keras.utils.set_random_seed(FLAGS.seed)
    data = idx.load(FLAGS.data_dir) if FLAGS.data_dir else keras.datasets.fashion_mnist.load_data()
    with tempfile.TemporaryDirectory() as folder:
        train(
            *(
                write_records(Path(folder, name), x[: FLAGS.examples], y[: FLAGS.examples], files=8)
                for name, (x, y) in zip(("train", "test"), data, strict=True)
            )
        )


if __name__ == "__main__":
    tfmulti.define_flags()
    flags.DEFINE_string("data_dir", None, "A folder of IDX files. By default Keras downloads them.")
    flags.DEFINE_integer("examples", None, "Use only this many images of each set.", lower_bound=1)
    flags.DEFINE_alias("rows", "examples")
    flags.DEFINE_integer("batch_size", 128, "Images in a step, over all devices.", lower_bound=1)
    flags.DEFINE_integer("epochs", 3, "Epochs.", lower_bound=1)
    flags.DEFINE_integer("seed", 0, "For the weights, the order and the augmentation.")
    app.run(main)
