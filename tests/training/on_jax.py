"""A script for Keras on JAX: `python -m tests.training.on_jax FILE`. It saves what it learns."""

import sys

import keras
import numpy as np

from tests.training.meshes import BOTH_AXES, TEXT, from_logits, language_model, parallel


def train():
    keras.distribution.set_distribution(parallel((2, 2), BOTH_AXES))
    model = language_model()
    draws = np.random.default_rng(1)
    model.set_weights([draws.normal(0, 0.3, weight.shape) for weight in model.weights])
    model.compile(keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.5), from_logits())
    history = model.fit(*TEXT, batch_size=4, shuffle=False, verbose=0)
    weights = {f"weight {number}": weight for number, weight in enumerate(model.get_weights())}
    return {"loss": history.history["loss"], **weights}


if __name__ == "__main__":
    np.savez(sys.argv[1], **train())
