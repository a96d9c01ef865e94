"""Whether the files that a pipeline reads hold the same bytes on every worker."""

import concurrent.futures
import functools
import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfmulti.compat import datasets
from tfmulti.data.sources.base import printable
from tfmulti.log import logger
from tfmulti.multiworker import fingerprints, peers

MOST_FILES = 200_000  # of more, evenly spaced ones are compared

_READING_KINDS = {"csv", "fixedlengthrecord", "load", "sql", "textline", "tfrecord"}
_READING_OPS = {
    *("CSVDatasetV2", "FixedLengthRecordDatasetV2", "LoadDataset", "ReadFile"),
    *("TextLineDataset", "TFRecordDataset", "TFRecordDatasetV2"),
}
_BLOCK = 1 << 20
_ROUND_BYTES, _ROUND_FILES = 1 << 28, 2048  # read between two exchanges, so no wait is long


class File(NamedTuple):
    path: bytes
    size: int
    version: tuple[int, ...]  # equal on all machines that see one file on a shared disk


def differing(dataset: tf.data.Dataset) -> str | None:
    """The name of one of the chief's files that some worker has with other content."""
    workers, paths = peers.program(), named_by(dataset)
    with concurrent.futures.ThreadPoolExecutor(8, "tfmulti-files") as pool:
        files = list(pool.map(_stat, paths[:: math.ceil(len(paths) / MOST_FILES) or 1]))
        own = [
            len(paths),
            _digest(each[1:] for each in files),
            printable(paths[0] if paths else ""),
        ]
        counts, versions, firsts = zip(*workers.exchange("a dataset's files", own), strict=True)
        if len(set(counts)) > 1:
            return str(next(filter(None, firsts)))
        if len(set(versions)) == 1:
            return None
        total = workers.exchange("the size of a dataset's files", sum(f.size for f in files))[0]
        stride = math.ceil(total / fingerprints.MOST_BYTES) or 1
        if not workers.worker and (stride > 1 or len(files) < len(paths)):
            logger.warning(
                "The workers have their own copies of %d files, which are too large to compare "
                "whole, so evenly spaced parts are compared.",
                len(paths),
            )
        count = min(_ROUND_FILES, max(len(files) * stride * _ROUND_BYTES // max(total, 1), 1))
        for start in range(0, len(files), count):
            some = files[start : start + count]
            digests = list(pool.map(of_content, some, [stride] * len(some)))
            everyone = workers.exchange("the content of a dataset's files", digests)
            for file, across in zip(some, zip(*everyone, strict=True), strict=True):
                if len(set(across)) > 1:
                    return str(workers.exchange("a file's name", printable(file.path))[0])
    return None


def named_by(dataset: tf.data.Dataset) -> list[bytes]:
    """The local files whose names a pipeline holds, alone or below a folder that it names."""
    columns = [column for column in map(np.ravel, fingerprints.texts(dataset)) if column.size]
    singles = {os.fsencode(column[0]) for column in columns if column.size == 1}
    folders = sorted(name for name in singles if os.path.isdir(name) and name.strip(b"/"))
    found: set[bytes] = set()
    for column in columns:
        # Text is not looked up word by word, and one word that names a file does not count.
        tried = [os.fsencode(each) for each in column[:: math.ceil(column.size / 8)]]
        for folder in (b"", *folders):
            if 2 * sum(os.path.isfile(_below(folder, name)) for name in tried) > len(tried):
                found.update(_below(folder, os.fsencode(name)) for name in column)
                break
    return sorted(found)


def reads_unnamed(dataset: tf.data.Dataset) -> bool:
    """Whether a pipeline reads local files of which `named_by` finds none."""
    kinds = {datasets.kind(node) for node in datasets.walk(dataset)}
    if not (kinds & _READING_KINDS or fingerprints.op_types(dataset) & _READING_OPS):
        return False
    firsts = (column.flat[0] for column in fingerprints.texts(dataset) if column.size)
    return not any(b"://" in os.fsencode(name) for name in firsts) and not named_by(dataset)


@functools.lru_cache(MOST_FILES)
def of_content(file: File, stride: int) -> str:
    """A fingerprint of every `stride`th block. A file is read again only once it has changed."""
    return _digest([file.size, *_blocks(file, stride)])


def _blocks(file: File, stride: int) -> Iterator[bytes]:
    size = _BLOCK if stride == 1 else max(min(_BLOCK, file.size // stride), 4096)
    try:
        with open(file.path, "rb") as opened:
            for start in range(0, file.size, size * stride):
                opened.seek(start)
                yield hashlib.sha256(opened.read(size)).digest()
    except (OSError, ValueError):
        return  # the pipeline will say why


def _stat(path: bytes) -> File:
    try:
        stat = os.stat(path)
    except (OSError, ValueError):
        return File(path, 0, ())
    return File(path, stat.st_size, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))


def _below(folder: bytes, name: bytes) -> bytes:
    return os.path.join(folder, name.lstrip(b"/")) if folder else name


def _digest(values: Iterable[object]) -> str:
    return hashlib.blake2b(repr(list(values)).encode(), digest_size=8).hexdigest()
