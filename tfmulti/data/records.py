"""TFRecord files as a source.

TensorFlow's reader does not name a damaged file, and ends in silence at a cut that falls in a
record's header. So each file is read as far as it can be, and the bytes that came out are compared
with the file's size. Nothing is read twice unless they differ.
"""

import glob
import gzip
import os
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfmulti.data.sharding import Part
from tfmulti.data.sources import Order, Streamed, buffer_rows, permutation, shuffle_rows
from tfmulti.errors import Error

_FRAME = 16  # bytes around each record: its length and two checksums
_CHUNK = 32  # records that travel together until the files are merged
_OPEN_FILES = 16
_BAD_GZIP = (EOFError, gzip.BadGzipFile, zlib.error)


def _matches(pattern: str) -> list[str]:
    if tf.io.gfile.exists(pattern):  # a real name may hold brackets
        found = [pattern]
    elif "://" in pattern:
        found = sorted(tf.io.gfile.glob(pattern))
    else:  # this one knows `**`, and leaves out hidden files such as `._train.tfrecord`
        found = sorted(glob.glob(pattern, recursive=True))
    if not found:
        where = "" if os.path.isabs(pattern) or "://" in pattern else f" from {os.getcwd()}"
        raise Error(f"No file matches {pattern}{where}.")
    for path in filter(tf.io.gfile.isdir, found):
        raise Error(
            f"{path} is a folder. For images in a subfolder for each class, pass "
            f"image_size=(height, width). For TFRecords, pass a glob such as {path}/*.tfrecord."
        )
    return found


def _is_gzip(path: str) -> bool:
    return path.lower().endswith(".gz")


def _bytes_inside(path: str) -> int:
    """What a whole file holds. For gzip this is its own claim, which is modulo 2**32."""
    with tf.io.gfile.GFile(path, "rb") as file:
        file.read(1)  # a file that cannot be opened must fail here, where it is not ignored
        if not _is_gzip(path):
            return int(file.size())
        file.seek(max(file.size() - 4, 0))
        return int.from_bytes(file.read(4), "little")


def _verify(path: str, expected: int, records: int, read: int) -> None:
    """Raise unless the `records` that came out of a file, of `read` bytes, were all of it."""
    # Four bytes of zeros at a cut would agree with a gzip file from which nothing came.
    if (read and read % 2**32 == expected) if _is_gzip(path) else read == expected:
        return
    with tf.io.gfile.GFile(path, "rb") as file:
        if _is_gzip(path):
            try:  # files that were joined have a size at the end of each piece
                with gzip.GzipFile(fileobj=file) as plain:
                    if file.size() and plain.seek(0, os.SEEK_END) == read:
                        return
            except _BAD_GZIP as error:
                raise Error(f"{path} is truncated or is not valid gzip: {error}") from None
        elif file.read(2) == b"\x1f\x8b" and not records:
            raise Error(f"{path} is compressed with gzip. Rename it to end in .gz.")
    what = "truncated or corrupt" if records else "truncated, corrupt or not a TFRecord file"
    raise Error(f"{path} is {what}: nothing can be read after {records} records ({read} bytes).")


def _chunks(paths: Sequence[str], number: tf.Tensor) -> tf.data.Dataset:
    """The records of one file in short vectors, then an error if the file held more."""

    def verify(number: Any, expected: Any, totals: Any) -> bool:
        _verify(paths[number], int(expected), *totals.tolist())
        return True

    def count(totals: tf.Tensor, chunk: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        sizes = tf.cast(tf.strings.length(chunk), tf.int64) + _FRAME
        totals += tf.stack([tf.size(chunk, tf.int64), tf.reduce_sum(sizes)])
        whole = tf.cond(
            tf.size(chunk) > 0,
            lambda: True,
            lambda: tf.numpy_function(verify, [number, expected, totals], tf.bool),
        )
        with tf.control_dependencies([whole]):
            return totals, tf.identity(chunk)

    expected = tf.numpy_function(lambda at: np.int64(_bytes_inside(paths[at])), [number], tf.int64)
    with tf.control_dependencies([expected]):
        path = tf.gather([os.fsencode(path) for path in paths], number)
    compression = tf.gather(["GZIP" if _is_gzip(path) else "" for path in paths], number)
    end = tf.data.Dataset.from_tensors(tf.constant([], tf.string))
    records = tf.data.TFRecordDataset(path, compression).ignore_errors()
    return records.batch(_CHUNK).concatenate(end).scan(tf.zeros([2], tf.int64), count)


def _read(paths: Sequence[str], numbers: tf.data.Dataset, at_once: int) -> tf.data.Dataset:
    # With one at a time, the order is the files' and the next files are still read ahead.
    return numbers.interleave(
        tf.autograph.experimental.do_not_convert(lambda number: _chunks(paths, number)),
        cycle_length=at_once,
        num_parallel_calls=tf.data.AUTOTUNE,
        deterministic=True,
    ).unbatch()


def _buffer(path: str) -> Any:
    """How many records to shuffle at a time, judging by the length of the file's first."""
    with tf.io.gfile.GFile(path, "rb") as file:
        try:
            header = (gzip.GzipFile(fileobj=file) if _is_gzip(path) else file).read(8)
        except _BAD_GZIP:
            header = b""  # reading the file will say what is wrong with it
    return np.int64(min(10_000, buffer_rows(int.from_bytes(header, "little"))))


def records(patterns: Sequence[str]) -> Streamed:
    paths = [path for pattern in patterns for path in _matches(pattern)]
    for path, times in Counter(map(os.path.normpath, paths)).most_common(1):
        if times > 1:
            raise Error(f"{path} is listed {times} times, so an epoch would repeat its rows.")
    sizes = [tf.io.gfile.stat(path).length for path in paths]

    def rows(part: Part, order: Order | None) -> tf.data.Dataset:
        enough = len(paths) >= part.readers
        files = [paths[at] for at in part.files(sizes)] if enough else paths
        at_once = min(len(files), _OPEN_FILES) if order else 1

        def read(seed: tf.Tensor | None) -> tf.data.Dataset:
            numbers = tf.data.Dataset.range(len(files))
            if not enough:  # all workers read all the files, in one order
                return part.by_position(_read(files, numbers, at_once))
            if seed is not None:
                numbers = tf.data.Dataset.from_tensor_slices(permutation(len(files), seed))
            return _read(files, numbers, at_once)

        def shuffled(seed: tf.Tensor) -> tf.data.Dataset:
            buffer = tf.numpy_function(lambda: _buffer(files[0]), [], tf.int64)
            return shuffle_rows(read(seed), buffer, seed[0], part)

        return order.epochs(shuffled) if order else read(None)

    return rows
