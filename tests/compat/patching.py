"""Run a plain program before and after installing every patch: `python -m tests.compat.patching`.

It prints, as JSON, both results and the names of Keras and TensorFlow that were replaced.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

import keras
import tensorflow as tf
from keras import callbacks, layers

import tfmulti
from tests.training.kit import FIT, LABELS, X, built, mlp, on, plain
from tfmulti.compat.graph import open_sizes
from tfmulti.compat.patching import patches, table
from tfmulti.runtime import hooks, init, unedited

# Only the user's program imports Keras 2.
OWNERS = [label for label in table.OWNERS if not label.startswith("tf_keras")]


def plain_program():
    """Exact figures from code that never names tfmulti, some of it under stock's strategy."""
    found = []
    stock = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for scope in (plain, stock.scope):
        with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
            folder = Path(name)
            model = built(scope, lambda: mlp(layers.BatchNormalization()), keras.optimizers.Adam)
            writers = [
                callbacks.BackupAndRestore(str(folder / "backup")),
                callbacks.ModelCheckpoint(folder / "model.keras"),
                callbacks.CSVLogger(folder / "log.csv"),
            ]
            history = model.fit(X[:20], LABELS[:20], **{**FIT, "batch_size": 10}, callbacks=writers)
            loaded = keras.models.load_model(folder / "model.keras")
            found += [history.history, [weight.tolist() for weight in loaded.get_weights()]]
            found += [model.predict(X[:20], verbose=0).tolist(), (folder / "log.csv").read_text()]
            found += [sorted(path.name for path in folder.iterdir()), model.jit_compile]
            found += [type(model.distribute_strategy).__name__, stock.num_replicas_in_sync]
            found += [type(model.weights[0].value).__module__]
    return [*found, float(tf.nn.compute_average_loss(tf.ones(3)))]


def library():
    """Every function, class and property in a loaded module or class of Keras and TensorFlow."""
    for label in OWNERS:
        patches.owner(label)  # which imports it
    names = [name for name in sys.modules if name.startswith(("keras", "tensorflow"))]
    modules = [sys.modules[name] for name in names]
    classes = [v for module in modules for v in vars(module).values() if isinstance(v, type)]
    return {
        (id(owner), name): (owner, value)
        for owner in (*modules, *classes)
        for name, value in list(vars(owner).items())
        if callable(value) or isinstance(value, property | staticmethod)
    }


def install_all():
    with on(2, shard="weights")():
        pass
    with on(2)():
        split = tfmulti.split_model(mlp)
        split.compile("sgd", "sparse_categorical_crossentropy")
    split.train_on_batch(X, LABELS)
    tfmulti.dataset(X, batch_size=4)
    unedited.install_for_launch()
    with open_sizes.forbidden():
        pass
    tfmulti.init(devices="cpu", virtual_devices=2)
    init.set_default(None)


def replaced(before):
    labels = {id(patches.owner(label)): label for label in OWNERS}
    return sorted(
        f"{labels.get(key[0], owner)}.{key[1]}"
        for key, (owner, value) in library().items()
        if (before[key][1] is not value if key in before else key[0] in labels)
    )


if __name__ == "__main__":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    first, untouched = plain_program(), library()
    install_all()
    second = plain_program()
    hooks._for_workers()  # a worker is never outside its cluster
    print(json.dumps({"before": first, "after": second, "replaced": replaced(untouched)}))
