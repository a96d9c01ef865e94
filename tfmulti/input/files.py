"""Tell which of the files that the workers' pipelines name hold the same bytes."""

import concurrent.futures
import contextlib
import functools
import hashlib
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfmulti import digests
from tfmulti.aliases import Array, Tensor
from tfmulti.data.sources import compression
from tfmulti.log import logger
from tfmulti.multiworker import fingerprints, peers
from tfmulti.multiworker.fingerprints import Fingerprints

_REMOTE = re.compile(rb"(?!file:|ram:)\w+://")
_BLOCK = 1 << 20
_ROUND_BYTES, _ROUND_FILES = 1 << 28, 2048  # read between two exchanges, so no wait is long
_LONG_READ = 8 << 30  # bytes


class File(NamedTuple):
    path: bytes
    size: int
    version: tuple[int, ...]  # equal on all machines that see one file on a shared disk


class Files:
    """The files that some tensors name, alone or below a folder that one of them names.

    All workers must make theirs together.
    """

    def __init__(self, tensors: Iterable["Array | Tensor"]) -> None:
        columns = [names for names in map(_names, tensors) if names is not None]
        singles = {os.fsencode(names[0]) for names in columns if len(names) == 1}
        self._folders = sorted(name for name in singles if os.path.isdir(name) and name.strip(b"/"))
        paths = sorted({path for names in columns for path in self._paths(names)})
        with concurrent.futures.ThreadPoolExecutor(8, "tfmulti-files") as pool:
            self._files = {file.path: file for file in pool.map(_stat, paths)}
            self._contents = _contents(list(self._files.values()), pool)

    def named_by(self, tensor: "Array | Tensor") -> list[File]:
        """A file for each string of the tensor, or none if they are no names of files."""
        names = _names(tensor)
        return [] if names is None else [self._files[path] for path in self._paths(names)]

    def contents(self, files: Sequence[File]) -> Fingerprints:
        """A number for each file, which is equal on two workers only for equal bytes."""
        return np.array([self._contents[file] for file in files], np.uint64)

    def _paths(self, names: Array) -> list[bytes]:
        # Text is not looked up word by word, and one word that names a file does not count.
        tried = [os.fsencode(name) for name in names[:: math.ceil(len(names) / 8)]]
        for folder in (b"", *self._folders):
            if 2 * sum(_is_file(_below(folder, name)) for name in tried) > len(tried):
                return [_below(folder, os.fsencode(name)) for name in names]
        return []


def of_names(files: Sequence[File]) -> Fingerprints:
    """A number for each file's name, without its folder."""
    return np.array([_number(os.path.basename(file.path)) for file in files], np.uint64)


def of_records(files: Sequence[File]) -> int:
    """A fingerprint of the files' records, or else lines, in whichever order and file they are."""
    return sum(map(_of_records, files)) % 2**64


@functools.lru_cache(4096)
def _of_records(file: File) -> int:
    for reader in (tf.data.TFRecordDataset, tf.data.TextLineDataset):
        with contextlib.suppress(tf.errors.OpError, OSError):
            records = reader(file.path, compression.of(os.fsdecode(file.path)))
            return sum(int(fingerprints.of_examples(some).sum()) for some in records.batch(256))
    return _number(file)


def _contents(files: Sequence[File], pool: concurrent.futures.Executor) -> dict[File, int]:
    """Read only the files that may be copies of another worker's."""
    found = {file: _number(file[1:] if file.version else file.path) for file in files}
    versions = np.array(list(found.values()), np.uint64)
    sizes = np.array([file.size for file in files], np.uint64)
    own = [fingerprints.in_any_order(numbers) for numbers in (versions, sizes)]
    workers = peers.program()
    all_versions, all_sizes = zip(*workers.exchange("a dataset's files", own), strict=True)
    if peers.are_equal(all_versions):
        return found
    is_shared = fingerprints.holders(versions) == workers.count
    may_be_copy = fingerprints.holders(of_names(files) + sizes) > 1
    doubtful = ~is_shared & (may_be_copy | peers.are_equal(all_sizes))
    unread = [file for file, doubt in zip(files, doubtful, strict=True) if doubt and file.version]
    if not workers.worker and (size := sum(file.size for file in unread)) > _LONG_READ:
        logger.info("Comparing %.0f GiB of files with the other workers' copies.", size / 2**30)
    rounds = _rounds(unread)
    while True:
        some = next(rounds, [])
        found.update(zip(some, pool.map(_of_content, some), strict=True))
        if not any(workers.exchange("the content of a dataset's files", bool(some))):
            return found


def _rounds(files: Iterable[File]) -> Iterator[list[File]]:
    some, size = [], 0
    for file in files:
        some.append(file)
        size += file.size
        if size >= _ROUND_BYTES or len(some) >= _ROUND_FILES:
            yield some
            some, size = [], 0
    yield some


@functools.cache
def _of_content(file: File) -> int:
    """A file is read again only once it has changed."""
    digest = hashlib.sha256()
    with contextlib.suppress(OSError), open(file.path, "rb") as opened:  # the pipeline will say why
        while block := opened.read(_BLOCK):
            digest.update(block)
    return _number(digest.digest())


def _names(tensor: "Array | Tensor") -> Array | None:
    if isinstance(tensor, tf.Tensor) and tensor.dtype == tf.string:
        tensor = np.asarray(tensor.numpy(), object)
    is_text = isinstance(tensor, np.ndarray) and tensor.dtype.kind in "OSU" and tensor.size
    return np.ravel(tensor) if is_text else None


def _is_file(path: bytes) -> bool:
    """A file in a bucket is the same for all workers, so its name stands for it."""
    return bool(_REMOTE.match(path)) or os.path.isfile(path)


def _stat(path: bytes) -> File:
    try:
        stat = os.stat(path)
    except (OSError, ValueError):
        return File(path, 0, ())
    return File(path, stat.st_size, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))


def _below(folder: bytes, name: bytes) -> bytes:
    return os.path.join(folder, name.lstrip(b"/")) if folder else name


def _number(value: object) -> int:
    return int(digests.of(value), 16)
