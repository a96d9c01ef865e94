"""Bytes and tensors between the workers' hosts, over TensorFlow's collective ops."""

import itertools
import json
import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfmulti.aliases import Tensor
from tfmulti.devices.group import HOST

# Each thread that communicates has its own channel, since only one thread's order is certain.
HEARTBEATS, PROGRAM, FEED, FILES = (number << 24 for number in (1, 2, 3, 4))

_INLINE = 47  # words of a message that travel with its length
_CHUNK = 64 << 20  # bytes, well below what one gRPC message holds

Words = npt.NDArray[np.int64]


class Channel:
    """All workers must make the same calls on it, in the same order."""

    def __init__(self, key: int, worker: int, workers: int) -> None:
        self._key = key
        self._worker = worker
        self._workers = workers

    def gather(self, words: Words) -> Words:
        """All-gather int64 vectors of one length, as a matrix with a row for each worker."""
        row = np.concatenate([[self._worker], words])[None]
        with tf.init_scope(), tf.device(HOST):
            rows = tf.raw_ops.CollectiveGatherV2(
                input=row,
                group_size=self._workers,
                group_key=self._key,
                instance_key=len(words),  # TensorFlow keeps every key that it has seen
                ordering_token=[],
            ).numpy()
        return rows[np.argsort(rows[:, 0]), 1:]  # type: ignore[no-any-return]

    def exchange(self, data: bytes) -> list[bytes]:
        """Every worker's bytes."""
        rows = self.gather(np.concatenate([[len(data)], _words(data[: _INLINE * 8], _INLINE)]))
        lengths, rows = rows[:, 0].tolist(), rows[:, 1:]
        if max(lengths) > _INLINE * 8:
            rows = self.gather(_words(data, _padded(max(lengths))))
        return [row.tobytes()[:length] for row, length in zip(rows, lengths, strict=True)]

    def send(self, data: bytes, length: int, source: int, target: int | None = None) -> bytes:
        """`source`'s `length` bytes, to one worker or to all. Only those take part."""
        group = {"group_size": self._workers, "group_key": self._key + 1 + source}
        if target is not None:
            pair = (source + 1) * self._workers + target
            group = {"group_size": 2, "group_key": self._key + 1 + pair}
        chunks = []
        with tf.init_scope(), tf.device(HOST):
            for start in range(0, length, _CHUNK):
                size = min(length - start, _CHUNK)
                count = _padded(size)
                if self._worker == source:
                    words = _words(memoryview(data)[start : start + size], count)
                    tf.raw_ops.CollectiveBcastSendV2(input=words, instance_key=count, **group)
                else:
                    received = tf.raw_ops.CollectiveBcastRecvV2(
                        shape=[count], T=tf.int64, instance_key=count, **group
                    )
                    chunks.append(np.asarray(received).view(np.uint8)[:size].data)
        return data if self._worker == source else b"".join(chunks)


def _padded(length: int) -> int:
    """Words for `length` bytes, rounded up by at most an eighth so that few sizes occur."""
    words = max(-(-length // 8), _INLINE + 2)
    unit = 1 << (words.bit_length() - 4)
    return -(-words // unit) * unit


def _words(data: bytes | memoryview, count: int) -> Words:
    words = np.zeros(count, np.int64)
    words.view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
    return words


def pack(tensors: Sequence[Tensor]) -> bytes:
    """Dense, ragged and sparse tensors of any dtype and size. A pickle could run code."""
    header, pieces = [], []
    with tf.init_scope(), tf.device(HOST):
        for tensor in tensors:
            parts = list(map(tf.convert_to_tensor, tf.nest.flatten(tensor, expand_composites=True)))
            own = [_bytes_of(part) for part in parts]
            pairs = zip(parts, own, strict=True)
            layout = [(part.dtype.name, part.shape.as_list(), len(piece)) for part, piece in pairs]
            header.append((isinstance(tensor, tf.SparseTensor), layout))
            pieces += own
    return b"".join([json.dumps(header).encode(), b"\n", *pieces])


def unpack(data: bytes) -> list[Tensor]:
    """The tensors that `pack` was given, on the host."""
    at = data.index(b"\n") + 1
    tensors = []
    with tf.init_scope(), tf.device(HOST):
        for sparse, layout in json.loads(data[:at]):
            parts = []
            for dtype, shape, length in layout:
                parts.append(_tensor_of(memoryview(data)[at : at + length], dtype, shape))
                at += length
            if sparse:
                tensors.append(tf.SparseTensor(*parts))
            else:  # with no splits this is the dense tensor itself
                tensors.append(
                    tf.RaggedTensor.from_nested_row_splits(parts[0], parts[1:], None, False)
                )
    return tensors


def _bytes_of(tensor: tf.Tensor) -> bytes | memoryview:
    """TensorFlow's own form is a protocol buffer, which ends the process from 2 GiB on."""
    if tensor.dtype == tf.variant:
        return bytes(tf.io.serialize_tensor(tensor).numpy())
    if tensor.dtype == tf.string:
        texts = tf.reshape(tensor, [-1]).numpy()
        return b"".join([np.array([len(text) for text in texts], np.int64).data, *texts])
    return np.asarray(tensor).reshape(-1).view(np.uint8).data


def _tensor_of(data: memoryview, name: str, shape: list[int]) -> tf.Tensor:
    dtype = tf.as_dtype(name)
    if dtype == tf.variant:
        return tf.io.parse_tensor(bytes(data), dtype)
    if dtype == tf.string:
        lengths = np.frombuffer(data, np.int64, math.prod(shape))
        edges = itertools.accumulate(lengths.tolist(), initial=lengths.nbytes)
        values = np.array([bytes(data[a:b]) for a, b in itertools.pairwise(edges)], object)
    else:
        values = np.frombuffer(data, dtype.as_numpy_dtype)
    return tf.constant(values.reshape(shape), dtype)
