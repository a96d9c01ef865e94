"""What the workers of test_meshes.py run under `tfmulti launch`. It opens no scope."""

import pickle
from pathlib import Path

import keras
import tensorflow as tf

from tests.multiworker.scenarios import place
from tests.training import test_generation
from tests.training.kit import FIT, LABELS, X, built, plain, result
from tests.training.meshes import PAIRS, pairs, parallel

# The first keeps each line of the model's axis on one worker, and the others do not.
MESHES = [((2, 2), ("batch", "model")), ((2, 2), ("model", "batch")), ((1, 4), ("batch", "model"))]


def program():
    def build():  # with a number that only one process can draw
        same = keras.layers.Lambda(lambda x: x + 0 * tf.random.normal(()), lambda shape: shape)
        return keras.Sequential([keras.Input((4,)), same, pairs()])

    model = built(plain, build, lambda: keras.optimizers.SGD(0.1, 0.9, clipnorm=0.2))
    history = model.fit(X, LABELS, **FIT)
    return {**result(model, history), "predictions": model.predict(X, verbose=0)}


def tokens(scope, *, again=False):
    """Those of two calls, and with `again` of a third."""
    model, found = test_generation.generated(scope, test_generation.Writer)
    if again:
        found.append(model.generate(test_generation.PROMPTS, test_generation.STOPS)["token_ids"])
    return found


if __name__ == "__main__":
    keras.distribution.initialize()
    found = []
    for shape, names in MESHES:
        with parallel(shape, PAIRS, names).scope():
            found.append(program())
    worker = place()[0]
    written = [tokens(parallel((2, 2), test_generation.LAYOUTS).scope)]
    written.append(tokens(plain, again=worker == 0))  # which has the whole of this model
    Path(f"meshes.{worker}.pickle").write_bytes(pickle.dumps((found, written)))
