"""What `offload` gains, and what `tfmulti.dataset` costs, on Fashion-MNIST.

    python benchmarks/input.py --data_dir=FOLDER_OF_IDX_FILES --devices=cpu --virtual_devices=2

What an unedited script costs the host is measured over simulated GPUs:

    python -m tests.null_driver --gpus=2 -- python -m tfmulti launch benchmarks/input.py --host

Rivals take turns, and each figure is the median of the rounds after one to warm up.
"""

import glob
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import psutil
import tensorflow as tf
from absl import app, flags
from keras import layers

import tfmulti
from tfmulti.data.maps.device_maps import detach
from tfmulti.data.maps.offload import Memory
from tfmulti.devices import group as groups
from tfmulti.input.offloading import split

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))
import augment
import idx

FLAGS = flags.FLAGS
AUTOTUNE = tf.data.AUTOTUNE
PARTS = ["offload", "pipelines", "memory"]


def race(title: str, count: int, rivals: dict[str, Callable[[], object]]) -> None:
    """Print each rival's images a second, and the last one's over the first one's."""
    rates: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(FLAGS.rounds + 1):
        for name, run in rivals.items():
            start = time.perf_counter()
            run()
            rates[name].append(count / (time.perf_counter() - start))
    medians = {name: statistics.median(each[1:]) for name, each in rates.items()}
    first, *_, last = medians.values()
    figures = ", ".join(f"{name} {rate:,.0f}" for name, rate in medians.items())
    print(f"{title}, images/s: {figures}; ratio {last / first:.2f}", flush=True)


def bytes_for_each_image(data: tf.data.Dataset) -> float:
    """Of the batch that leaves the host."""
    batch = [part.numpy() for part in next(iter(detach(data)[0]))]
    return sum(part.nbytes for part in batch) / len(batch[0])


def dense_network() -> keras.Model:
    hidden, head = layers.Dense(128, "relu"), layers.Dense(10, "softmax")
    return keras.Sequential([keras.Input(augment.SHAPE), layers.Flatten(), hidden, head])


def offloading(x: np.ndarray, y: np.ndarray) -> None:
    stages = [
        layers.Rescaling(1 / 255),
        layers.RandomFlip("horizontal"),
        layers.RandomRotation(0.05),
        layers.RandomTranslation(0.1, 0.1),
    ]

    def prepare(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        for stage in stages:
            image = stage(image)
        return image, label

    examples = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x))
    plain = examples.map(prepare, AUTOTUNE).batch(FLAGS.batch_size).prefetch(AUTOTUNE)
    moved = tfmulti.offload(plain)

    def fitting(build: Callable[[], keras.Model], data: tf.data.Dataset) -> Callable[[], object]:
        with tfmulti.scope(offload=False):
            model = build()
            model.compile("adam", "sparse_categorical_crossentropy")
        return lambda: model.fit(data, shuffle=False, verbose=0)

    # CPU devices share their cores with the input, so there a heavier model leaves less to gain.
    for name, build in ("dense", dense_network), ("convolutional", augment.network):
        rivals = {"per-example map": fitting(build, plain), "after offload": fitting(build, moved)}
        race(f"fit, {name} network", len(x), rivals)
    before, after = bytes_for_each_image(plain), bytes_for_each_image(moved)
    print(
        f"bytes sent for each image: per-example map {before:,.0f}, after offload {after:,.0f}; "
        f"ratio {after / before:.2f}"
    )


def host_cost(steps: int = 100) -> None:
    """Under `tfmulti launch`, with three of Keras's layers in a `map` after the `batch`."""
    stages = [layers.RandomFlip(), layers.RandomRotation(0.1), layers.RandomZoom(0.1)]
    augmentation = keras.Sequential(stages)
    images = np.zeros((FLAGS.batch_size, 64, 64, 3), np.uint8)
    batches = tf.data.Dataset.from_tensors((images, np.zeros(len(images), np.int64))).repeat()
    plain = batches.map(lambda x, y: (augmentation(x, training=True), y), AUTOTUNE).prefetch(1)
    rivals = {"offload by hand": tfmulti.offload(plain), "unedited": plain}
    hidden = [layers.Conv2D(256, 5), layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input(images.shape[1:]), *hidden, layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")

    def step_ms(data: tf.data.Dataset) -> float:
        """The host's CPU time between the first step's end and the last one's."""
        ends: list[float] = []
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: ends.append(time.process_time())
        )
        model.fit(data, steps_per_epoch=steps + 1, callbacks=[clock], shuffle=False, verbose=0)
        return 1000 * (ends[-1] - ends[0]) / steps

    costs: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(FLAGS.rounds):
        for name, data in rivals.items():
            costs[name].append(step_ms(data))
    medians = {name: statistics.median(each) for name, each in costs.items()}
    figures = ", ".join(f"{name} {cost:.1f}" for name, cost in medians.items())
    ratio = medians["unedited"] / medians["offload by hand"]
    sent = split(groups.owner(model), plain, Memory())[0].element_spec[0].dtype.name
    print(f"host CPU ms a step: {figures}; ratio {ratio:.2f}. Unedited, images travel as {sent}")


def draining(data: tf.data.Dataset) -> Callable[[], object]:
    return lambda: sum(1 for _ in data)


def pipelines(x: np.ndarray, y: np.ndarray, folder: Path) -> None:
    size = FLAGS.batch_size
    pattern = augment.write_records(folder / "race", x, y, files=8)
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        tf.io.write_file(f"{folder}/images/{label}/{number}.jpg", tf.io.encode_jpeg(image))
    paths = glob.glob(f"{folder}/images/*/*.jpg")

    def decode(path: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image = tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (32, 32))
        return tf.cast(image, tf.uint8), label

    slices = tf.data.Dataset.from_tensor_slices
    files = tf.data.Dataset.list_files(pattern)
    records = files.interleave(tf.data.TFRecordDataset, 8, num_parallel_calls=AUTOTUNE)
    labelled = slices((paths, [int(Path(path).parent.name) for path in paths]))
    for title, count, tuned, source, options in [
        ("arrays", len(x), slices((x, y)).shuffle(len(x)), (x, y), {}),
        (
            "TFRecords",
            len(x),
            records.shuffle(10_000).map(augment.parse, AUTOTUNE),
            pattern,
            {"parse": augment.parse},
        ),
        (
            "image folder",
            len(paths),
            labelled.shuffle(len(paths)).map(decode, AUTOTUNE),
            folder / "images",
            {"image_size": 32},
        ),
    ]:
        ours = tfmulti.dataset(source, batch_size=size, shuffle=True, **options)
        by_hand = tuned.batch(size).prefetch(AUTOTUNE)
        race(title, count, {"hand-tuned": draining(by_hand), "tfmulti.dataset": draining(ours)})


def peak_while_streaming(pattern: str, batch_size: int) -> int:
    """Runs in a process of its own."""
    tf.config.set_visible_devices([], "GPU")
    data = tfmulti.dataset(pattern, batch_size=batch_size, shuffle=True, parse=augment.parse)
    process = psutil.Process()
    return max(process.memory_info().rss for _ in data)


def memory(x: np.ndarray, y: np.ndarray, folder: Path) -> None:
    for copy in range(10):
        augment.write_records(folder / f"copy{copy}", x, y, files=8)
    peaks = []
    for pattern in "copy0-*", "copy*":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peaks.append(
                pool.apply(peak_while_streaming, (f"{folder}/{pattern}", FLAGS.batch_size))
            )
    print(
        f"peak MiB: {len(x):,} records {peaks[0] / 2**20:,.0f}, {10 * len(x):,} records "
        f"{peaks[1] / 2**20:,.0f}; ratio {peaks[1] / peaks[0]:.2f}"
    )


def main(_: list[str]) -> None:
    if FLAGS.host:
        host_cost()
        return
    data = idx.load(FLAGS.data_dir) if FLAGS.data_dir else keras.datasets.fashion_mnist.load_data()
    x, y = (part[: FLAGS.examples] for part in data[0])
    x = x.reshape(-1, *augment.SHAPE)
    with tfmulti.scope():  # before any op fixes TensorFlow's devices
        pass
    with tempfile.TemporaryDirectory() as folder:
        if "offload" in FLAGS.parts:
            offloading(x, y)
        if "pipelines" in FLAGS.parts:
            pipelines(x, y, Path(folder))
        if "memory" in FLAGS.parts:
            memory(x, y, Path(folder))


if __name__ == "__main__":
    tfmulti.define_flags()
    flags.DEFINE_string("data_dir", None, "A folder of IDX files. By default Keras downloads them.")
    flags.DEFINE_integer("examples", 20_000, "Images in an epoch.", lower_bound=4)
    flags.DEFINE_integer("batch_size", 256, "Images in a step, over all devices.", lower_bound=1)
    flags.DEFINE_integer("rounds", 3, "Timed epochs of each rival.", lower_bound=1)
    flags.DEFINE_multi_enum("parts", PARTS, PARTS, "What to measure. May be repeated.")
    flags.DEFINE_bool("host", False, "Measure only what an unedited script costs the host.")
    app.run(main)
