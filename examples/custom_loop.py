"""A hand-written training loop, with `@tfmulti.step` in the place of `@tf.function`.

python examples/custom_loop.py --devices=cpu --virtual_devices=2

On SIGTERM or SIGUSR1 it saves and exits. Run it again, and it goes on from that step.
"""

import sys

import keras
import tensorflow as tf
from absl import app, flags
from sklearn.datasets import load_digits

import tfmulti

_EPOCHS = flags.DEFINE_integer("epochs", 5, "Passes over the data.", lower_bound=1)
_BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Examples in a step, over all devices.", 1)
_FOLDER = flags.DEFINE_string("checkpoints", "checkpoints", "Where a pre-empted run is saved.")
tfmulti.define_flags()


def main(_: list[str]) -> None:
    keras.utils.set_random_seed(0)
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype("float32")

    with tfmulti.scope():
        model = keras.Sequential(
            [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
        )
        optimizer = keras.optimizers.Adam(0.01)
        crossentropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        mean_loss = keras.metrics.Mean()
        epoch = tf.Variable(1, dtype=tf.int64)

    @tfmulti.step
    def train(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = crossentropy(labels, model(images, training=True))
        gradients = tape.gradient(loss, model.trainable_weights)  # of the whole batch
        gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
        optimizer.apply(gradients, model.trainable_weights)
        mean_loss.update_state(loss)
        return loss

    @tfmulti.step
    def accuracy(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(keras.metrics.sparse_categorical_accuracy(labels, model(images)))

    data = tfmulti.dataset((x[:1500], y[:1500]), batch_size=_BATCH_SIZE.value, shuffle=True)
    checkpoint = tf.train.Checkpoint(
        model=model,
        optimizer=optimizer,
        mean_loss=mean_loss.variables,
        epoch=epoch,
        steps=train.over(data),  # an iterator, which knows its place in the epoch
    )
    manager = tf.train.CheckpointManager(checkpoint, _FOLDER.value, max_to_keep=2)
    if path := manager.restore_or_initialize():
        print(f"Resuming from {path}")

    tfmulti.preempted()  # from here on, a signal does not end the process
    while epoch <= _EPOCHS.value:
        for _ in checkpoint.steps:
            if tfmulti.preempted():
                print(f"Saved {manager.save()}")
                sys.exit(143)  # as SIGTERM would, so that the job does not count as finished
        print(f"Epoch {int(epoch)}: loss {mean_loss.result():.4f}", flush=True)
        mean_loss.reset_state()
        epoch.assign_add(1)
        checkpoint.steps = train.over(data)
    print(f"Test accuracy: {accuracy(x[1500:], y[1500:]):.4f}")


if __name__ == "__main__":
    app.run(main)
