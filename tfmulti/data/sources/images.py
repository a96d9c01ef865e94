"""A folder of images, with a subfolder for each class, as a source."""

import collections
import os
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from tfmulti.aliases import Array
from tfmulti.data.sources import decoding
from tfmulti.data.sources.base import Hidden, Indexed, printable
from tfmulti.errors import Error
from tfmulti.log import logger

# These are surely meant as data, so leaving them out with a warning would not do.
_OTHER_IMAGES = (".avif", ".heic", ".heif")
_CLUTTER = ("thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r")


def _entries(folder: Path) -> list[Path]:
    """What a folder holds, without the files that file managers leave behind."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise Error(
            f"Cannot list the folder of images {printable(folder)}: {error.strerror}."
        ) from None
    return [folder / name for name in names if name[0] != "." and name.lower() not in _CLUTTER]


def _walk(folder: Path) -> tuple[dict[Path, list[Path]], list[Path]]:
    """Each class's files, and the links that lead to a folder which is there already.

    Links wait until the real folders have been listed, so a folder stays where it really is.
    """
    real = folder.resolve()
    seen = {real, *real.parents}
    files: dict[Path, list[Path]] = {}
    again: list[Path] = []
    homes = sorted(filter(Path.is_dir, _entries(folder)), key=Path.is_symlink)
    waiting = collections.deque(zip(homes, homes, strict=True))
    while waiting:
        inner, home = waiting.popleft()
        real = inner.resolve()
        if real in seen or (inner.is_symlink() and real in inner.parent.resolve().parents):
            again.append(inner)
            continue
        seen.add(real)
        found = files.setdefault(home, [])
        for entry in _entries(inner):
            if not entry.is_dir():
                found.append(entry)
            else:
                (waiting.append if entry.is_symlink() else waiting.appendleft)((entry, home))
    return {home: sorted(files[home], key=lambda path: path.parts) for home in sorted(files)}, again


def _some(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - 5} more" if len(paths) > 5 else ""
    return ", ".join(map(printable, paths[:5])) + more


def _index(folder: Path) -> tuple[list[str], list[Path], list[int]]:
    """The class names in order, and each image's path and label."""
    files, again = _walk(folder)
    classes, readable = list(files), decoding.suffixes()
    left = [entry for entry in _entries(folder) if not entry.is_dir()]
    paths: list[Path] = []
    labels: list[int] = []
    for label, home in enumerate(classes):
        for path in files[home]:
            (paths if path.suffix.lower() in readable else left).append(path)
        labels += [label] * (len(paths) - len(labels))
    if others := [p for p in left if p.suffix.lower() in _OTHER_IMAGES and p.parent != folder]:
        raise Error(
            f"tfmulti cannot decode {_some(others)}. Convert them to PNG or JPEG. For AVIF you can "
            "also upgrade Pillow, and for HEIC call pillow_heif.register_heif_opener() first."
        )
    if not paths:
        raise Error(
            f"{folder} has no subfolder with images. Put each class's images in a subfolder of its "
            f"own, such as {folder / 'cat' / '1.jpg'}."
        )
    if again:
        logger.warning("Left out links to folders that are read already: %s.", _some(again))
    if left:
        logger.warning("Left out what is not an image in a class's subfolder: %s.", _some(left))
    if empty := [classes[label] for label in sorted({*range(len(classes))} - {*labels})]:
        logger.warning("These classes have a label but no image: %s.", _some(empty))
    return [home.name for home in classes], paths, labels


def _decode(path: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    return decoding.resized(tf.io.read_file(path), size)


def images(folder: str, size: tuple[int, int]) -> tuple[Indexed, list[str]]:
    """The source of (uint8 image, int32 label) examples, and the name of each label."""
    names, paths, labels = _index(Path(folder))
    all_paths, all_labels = tf.constant([os.fsencode(path) for path in paths]), tf.constant(labels)

    def explain(numbers: Array) -> None:
        suspects = [paths[number] for number in numbers]
        for path in suspects:
            if fault := decoding.fault(path):
                raise Error(
                    f"Cannot decode {printable(path)}, which is truncated, unreadable or not an "
                    f"image. {fault}"
                )
        raise Error(f"One of these could not be read, though all can be now: {_some(suspects)}.")

    def checked(
        wanted: tf.Tensor, batch: tuple[tf.Tensor, tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor]:
        got, pixels = batch
        fine = tf.cond(
            (tf.size(got) == tf.size(wanted)) & (got[0] == wanted[0]) & (got[-1] == wanted[-1]),
            lambda: True,
            lambda: tf.numpy_function(explain, [wanted], tf.bool),
        )
        with tf.control_dependencies([fine]):
            return tf.identity(pixels), tf.gather(all_labels, wanted)

    def load(batches: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        # TensorFlow's error would not name the file, so let it drop the batch, and miss that.
        files = batches.map(lambda numbers: (numbers, tf.gather(all_paths, numbers))).unbatch()
        decoded = files.map(lambda number, path: (number, _decode(path, size)), tf.data.AUTOTUNE)
        end = tf.data.Dataset.from_tensors(
            (tf.constant([-1], tf.int64), tf.zeros([0, *size, 3], tf.uint8))
        )
        arrived = decoded.batch(batch_size).ignore_errors().concatenate(end)
        return tf.data.Dataset.zip(batches, arrived).map(checked)

    return Indexed(len(paths), load, Hidden([all_labels], [*map(str, paths)])), names
