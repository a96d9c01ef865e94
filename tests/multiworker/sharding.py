"""What the workers of test_sharding.py run: `python -m tests.multiworker.sharding SETTING`.

With `optimizer` the step is also compiled.
"""

import pickle
import sys
from pathlib import Path

import keras

from tests.multiworker.scenarios import place
from tests.training.kit import FIT, LABELS, TOKENS, built, on, result
from tests.training.test_sharding import OPTIMIZERS, odd
from tfmulti.devices import shards


def program(scope, is_chief):
    """Returns what the chief's files hold, and the model's last weights."""
    model = built(scope, odd, OPTIMIZERS["Lamb"])
    checkpoint = keras.callbacks.ModelCheckpoint("checkpoint.keras")
    history = model.fit(TOKENS, LABELS, **FIT, callbacks=[checkpoint])
    if is_chief:
        model.set_weights([0.9 * weight for weight in model.get_weights()])
    model.fit(TOKENS, LABELS, **FIT)
    found = {**result(model, history), "predictions": model.predict(TOKENS, verbose=0)}
    if is_chief:  # while the others end
        model.save("alone.keras")
    return found


if __name__ == "__main__":
    shards.SMALLEST = 6
    worker = place()[0]
    shard = sys.argv[1]
    scope = on(2, shard=shard) if shard == "weights" else on(1, shard=shard, xla=True)
    found = program(scope, worker == 0)
    Path(f"sharding.{worker}.pickle").write_bytes(pickle.dumps(found))
