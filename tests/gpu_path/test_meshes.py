"""What layouts ask of NCCL and of the GPUs' memory."""

import keras
import numpy as np
from keras import layers

from tests.gpu_path.kit import each_step, on, peaks, repeated
from tests.training.kit import built, plain
from tests.training.meshes import PAIRS, parallel

WIDTH = 384


def test_weights_stay_in_their_parts_and_only_activations_travel():
    x, found = np.zeros((8, WIDTH), "float32"), {}

    def build():
        up, down = layers.Dense(4 * WIDTH, "relu", name="up0"), layers.Dense(WIDTH, name="down0")
        return keras.Sequential([keras.Input((WIDTH,)), up, down])

    def train():
        with on(3, xla_collectives=False)(), parallel((1, 3), PAIRS).scope():
            model = built(plain, build, lambda: keras.optimizers.SGD(momentum=0.9), "mse")
        found.update(each_step(model, repeated(x, x), 3), weights=4 * model.count_params())

    assert peaks(train, 3).max() < 1.5 * found["weights"]
    assert found["collective_bytes"] == [x.nbytes + 4 * 4 * WIDTH] * 3  # and one bias's gradient
    assert found["to_host"] == [0] * 3
