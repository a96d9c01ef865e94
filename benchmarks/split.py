"""Step time of a split model against one device, with and without micro-batches, and its balance.

    python benchmarks/split.py --model=transformer
    python benchmarks/split.py --model=xception --devices=cpu --virtual_devices=2 --batch_size=8
    python benchmarks/split.py --model=xception --devices=cpu --virtual_devices=4 --plan_only

Logical CPUs share their cores, and one of them alone would use them all. So that each stands for
one GPU, an op gets one thread. One device still runs independent ops side by side.
"""

import logging
import runpy
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import tfmulti

FLAGS = flags.FLAGS
EXAMPLE = Path(__file__).parents[1] / "examples" / "model_parallel.py"


def workload() -> tuple[Callable[[], keras.Model], tuple[np.ndarray, np.ndarray]]:
    """A function that builds a model with logits as its output, and one batch for it."""
    if FLAGS.model == "transformer":
        example = runpy.run_path(str(EXAMPLE))
        batch = example["counting"](FLAGS.batch_size)
        return lambda: example["transformer"](FLAGS.blocks, FLAGS.width), batch

    shape = (FLAGS.image_size, FLAGS.image_size, 3)
    images = np.random.default_rng(0).random((FLAGS.batch_size, *shape), "float32")

    def build() -> keras.Model:
        return keras.applications.Xception(
            weights=None, input_shape=shape, classifier_activation=None
        )

    return build, (images, np.arange(FLAGS.batch_size))


def step_seconds(model: keras.Model, batch: tuple[np.ndarray, np.ndarray], steps: int) -> float:
    """The mean over `steps` steps of `fit`, after a first one that may trace."""
    ends = []
    # Reading the loss waits for the step's forward pass, and so for the step before it.
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: ends.append((float(logs["loss"]), time.perf_counter()))
    )
    data = tf.data.Dataset.from_tensors(batch).repeat(steps + 1)
    model.fit(data, shuffle=False, verbose=0, callbacks=[clock])
    return (ends[-1][1] - ends[0][1]) / steps


def main(_: list[str]) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(FLAGS.op_threads)
    build, batch = workload()
    counts = [1] if FLAGS.plan_only else map(int, FLAGS.micro_batches)
    with tfmulti.scope():
        splits = [
            tfmulti.split_model(build, micro_batches=count, batch_size=FLAGS.batch_size)
            for count in counts
        ]
    plan = splits[0].split_plan
    held = [stage.bytes for stage in plan.stages]
    print(plan)
    print(f"The fullest device holds {max(held) / statistics.mean(held):.3f} of an even share.\n")
    if FLAGS.plan_only:
        return

    logging.getLogger("tfmulti").setLevel(logging.ERROR)  # the baseline is outside on purpose
    models = {"one device": build()}
    models |= {f"split, micro_batches={m.split_plan.micro_batches}": m for m in splits}
    for model in models.values():
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    # In turns, so that a change in the machine's load falls on all alike.
    rounds = [
        [step_seconds(model, batch, FLAGS.steps) for model in models.values()]
        for _ in range(FLAGS.rounds)
    ]
    medians = np.median(rounds, axis=0)
    print(f"{'':<26}{'ms a step':>10}{'of one device':>15}")
    for name, seconds in zip(models, medians, strict=True):
        print(f"{name:<26}{1000 * seconds:>10.1f}{seconds / medians[0]:>15.2f}")


if __name__ == "__main__":
    tfmulti.define_flags()
    flags.DEFINE_enum("model", "transformer", ["transformer", "xception"], "What to split.")
    flags.DEFINE_integer("batch_size", 32, "Examples in a batch.", lower_bound=1)
    flags.DEFINE_list("micro_batches", ["1", "4"], "The settings to time.")
    flags.DEFINE_integer("blocks", 4, "The transformer's blocks.", lower_bound=1)
    flags.DEFINE_integer("width", 256, "The transformer's values per token.", lower_bound=4)
    flags.DEFINE_integer("image_size", 299, "Xception's height and width.", lower_bound=71)
    flags.DEFINE_integer("steps", 5, "Timed steps in a round.", lower_bound=1)
    flags.DEFINE_integer("rounds", 3, "Rounds, of which the median counts.", lower_bound=1)
    flags.DEFINE_integer("op_threads", 1, "CPU threads for one op, or 0 for all.", lower_bound=0)
    flags.DEFINE_bool("plan_only", False, "Print the balance, and time nothing.")
    app.run(main)
