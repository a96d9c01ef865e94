"""TFRecord files as a source.

TensorFlow's reader does not name a damaged file, and ends in silence at a cut that falls in a
record's header. So each file is read as far as it can be, and the bytes that came out are compared
with the file's size. Nothing is read twice unless they differ, or the file is ZLIB and states none.
"""

import functools
import glob
import os
from collections import Counter
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfmulti.aliases import Array
from tfmulti.data.order import Order, permutation, shuffle_examples
from tfmulti.data.sharding import Part
from tfmulti.data.sources import compression
from tfmulti.data.sources.base import Hidden, Streamed, buffer_examples, printable
from tfmulti.data.sources.subsets import Subset
from tfmulti.errors import Error

_FRAME = 16  # bytes around each record: its length and two checksums
_CHUNK = 32  # records that travel together until the files are merged
_OPEN_FILES = 16


def _matches(pattern: str) -> list[str]:
    if tf.io.gfile.exists(os.fsencode(pattern)):  # a real name may hold brackets
        found = [pattern]
    elif "://" in pattern:
        found = sorted(tf.io.gfile.glob(pattern))
    else:  # this one knows `**`, and leaves out hidden files such as `._train.tfrecord`
        found = _once_each(sorted(glob.glob(pattern, recursive=True)))
    if not found:
        where = "" if os.path.isabs(pattern) or "://" in pattern else f" from {os.getcwd()}"
        raise Error(f"No file matches {printable(pattern)}{where}.")
    for path in (printable(match) for match in found if tf.io.gfile.isdir(os.fsencode(match))):
        raise Error(
            f"{path} is a folder. For images in a subfolder for each class, pass "
            f"image_size=(height, width). For TFRecords, pass a glob such as {path}/*.tfrecord."
        )
    return found


def _once_each(paths: Sequence[str]) -> list[str]:
    """`**` follows links to folders, also in circles. A file keeps its shortest path."""
    shortest = {_identity(path): path for path in sorted(paths, key=len, reverse=True)}
    return sorted(shortest.values())


def _identity(path: str) -> str:
    """Equal for paths that reach one entry of a folder. A link to a file is an entry of its own."""
    folder, name = os.path.split(path)
    return path if "://" in path else os.path.join(os.path.realpath(folder), name)


@functools.lru_cache(2**16)
def _size_inside(path: str, packed: str, _version: tuple[int, int]) -> int:
    try:
        return sum(map(len, compression.blocks(path, packed)))
    except compression.DAMAGE as error:
        raise Error(
            f"{printable(path)} is truncated or is not valid {packed.lower()}: {error}"
        ) from None


def _verify(path: str, records: int, read: int) -> None:
    """Raise unless the `records` that came out of a file, of `read` bytes, were all of it."""
    packed = compression.of(path)
    claimed = compression.claimed_size(path, packed)
    # Four bytes of zeros at a cut would agree with a gzip file from which nothing came.
    if (read and read % 2**32 == claimed) if packed else read == claimed:
        return
    if packed:  # gzip files that were joined have a size at the end of each piece
        stat = tf.io.gfile.stat(os.fsencode(path))
        if _size_inside(path, packed, (stat.length, stat.mtime_nsec)) == read:
            return
    what = "truncated or corrupt" if records else "truncated, corrupt or not a TFRecord file"
    raise Error(
        f"{printable(path)} is {what}: nothing can be read after {records} records ({read} bytes)."
    )


def _chunks(paths: Sequence[str], number: tf.Tensor) -> tf.data.Dataset:
    """The records of one file in short vectors, then an error if the file held more."""

    def verify(number: int, totals: Array) -> bool:
        _verify(paths[number], *totals.tolist())
        return True

    def count(totals: tf.Tensor, chunk: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        sizes = tf.cast(tf.strings.length(chunk), tf.int64) + _FRAME
        totals += tf.stack([tf.size(chunk, tf.int64), tf.reduce_sum(sizes)])
        whole = tf.cond(
            tf.size(chunk) > 0,
            lambda: True,
            lambda: tf.numpy_function(verify, [number, totals], tf.bool),
        )
        with tf.control_dependencies([whole]):
            return totals, tf.identity(chunk)

    # A file that cannot be opened fails here, where the error is not ignored.
    packed = tf.numpy_function(lambda at: compression.of(paths[at]).encode(), [number], tf.string)
    path = tf.gather([os.fsencode(path) for path in paths], number)
    end = tf.data.Dataset.from_tensors(tf.constant([], tf.string))
    records = tf.data.TFRecordDataset(path, tf.ensure_shape(packed, [])).ignore_errors()
    return records.batch(_CHUNK).concatenate(end).scan(tf.zeros([2], tf.int64), count)


def _read(
    paths: Sequence[str], numbers: tf.data.Dataset, at_once: int, subset: Subset | None
) -> tf.data.Dataset:
    # With one at a time, the order is the files' and the next files are still read ahead.
    chunks = numbers.interleave(
        tf.autograph.experimental.do_not_convert(lambda number: _chunks(paths, number)),
        cycle_length=at_once,
        num_parallel_calls=tf.data.AUTOTUNE,
        deterministic=True,
    )
    if subset:
        chunks = chunks.map(lambda chunk: chunk[subset.holds(chunk)], tf.data.AUTOTUNE)
    return chunks.unbatch()


def _buffer(path: str) -> np.int64:
    """How many records to shuffle at a time, judging by the length of the file's first."""
    try:
        header = next(compression.blocks(path, compression.of(path)), b"")[:8]
    except compression.DAMAGE:
        header = b""  # reading the file will say what is wrong with it
    return np.int64(min(10_000, buffer_examples(int.from_bytes(header, "little"))))


def records(patterns: Sequence[str]) -> Streamed:
    """The source for the TFRecord files that these paths or globs name."""
    paths = [path for pattern in patterns for path in _matches(pattern)]
    for path, times in Counter(map(_identity, paths)).most_common(1):
        if times > 1:
            raise Error(
                f"{printable(path)} is listed {times} times, so an epoch would repeat its examples."
            )
    sizes = [tf.io.gfile.stat(os.fsencode(path)).length for path in paths]

    def examples(part: Part, order: Order | None, subset: Subset | None) -> tf.data.Dataset:
        enough = len(paths) >= part.readers
        files = [paths[at] for at in part.files(sizes)] if enough else paths
        at_once = min(len(files), _OPEN_FILES) if order else 1

        def read(seed: tf.Tensor | None) -> tf.data.Dataset:
            numbers = tf.data.Dataset.range(len(files))
            if enough and seed is not None:  # or else all workers read all the files, in one order
                numbers = tf.data.Dataset.from_tensor_slices(permutation(len(files), seed))
            found = _read(files, numbers, at_once, subset)
            return found if enough else part.by_position(found)

        def shuffled(seed: tf.Tensor) -> tf.data.Dataset:
            buffer = tf.numpy_function(lambda: _buffer(files[0]), [], tf.int64)
            return shuffle_examples(read(seed), buffer, seed, part.index)

        return order.epochs(shuffled) if order else read(None)

    return Streamed(examples, Hidden(files=paths))
