"""Fingerprints, by which workers compare their data and weights without sending them."""

from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfmulti import digests
from tfmulti.aliases import Array, Tensor
from tfmulti.devices.group import HOST
from tfmulti.devices.slices import example_count, has_examples
from tfmulti.multiworker import peers

Fingerprints = npt.NDArray[np.uint64]

_CHUNK = 1 << 26  # bytes of an array that are copied at a time
_ODD = np.uint64(0x9E3779B97F4A7C15)  # so multiplying by it loses no bit
# Attributes that hold a seed, a name that counts up in each process, or a value.
_IGNORED = frozenset({"seed", "seed2", "token", "shared_name", "metadata", "value"})


def of_examples(tensor: Tensor) -> Fingerprints:
    """One number for each example of a dense, ragged or sparse tensor."""
    if isinstance(tensor, tf.RaggedTensor):
        examples = tensor.value_rowids().numpy()
        places = np.arange(len(examples)) - tensor.row_starts().numpy()[examples]
        values = of_examples(tensor.values) * (2 * places + 1).astype(np.uint64)
    elif isinstance(tensor, tf.SparseTensor):
        examples = tensor.indices[:, 0].numpy()
        values = of_examples(tensor.values) * (of_examples(tensor.indices[:, 1:]) | np.uint64(1))
    else:
        with tf.device(HOST):
            tensor = tensor if has_examples(tensor) else tensor[None]
            if not tensor.shape.num_elements():
                return np.zeros(tensor.shape[0], np.uint64)
            return tf.fingerprint(tensor).numpy().view(np.uint64)[:, 0]  # type: ignore[no-any-return]
    fingerprints = np.zeros(int(example_count(tensor)), np.uint64)
    np.add.at(fingerprints, examples, values)
    return fingerprints


def exact(tensors: Iterable[Tensor]) -> str:
    """Equal for equal tensors."""
    return digests.of_bytes(of_examples(tensor).tobytes() for tensor in tensors)


def of_tensor(tensor: tf.Tensor) -> str:
    """`exact` for a tensor whose first axis has no examples, such as a weight."""
    return exact([tf.reshape(tensor, [1, -1])])


def of_column(column: "Array | Tensor") -> Fingerprints:
    """`of_examples`, also for an array, of which it makes no whole copy."""
    if not isinstance(column, np.ndarray):
        return of_examples(column)
    count = max(_CHUNK // max(column[:1].nbytes, 1), 1)
    chunks = (np.ascontiguousarray(column[at : at + count]) for at in range(0, len(column), count))
    with tf.device(HOST):
        tensors = (tf.constant(c.astype(object) if _is_text(c) else _bytes(c)) for c in chunks)
        return np.concatenate(list(map(of_examples, tensors)))


def _is_text(array: Array) -> bool:
    return array.dtype.kind in "OSU"


def _bytes(examples: Array) -> Array:
    return examples.reshape(len(examples), -1).view(np.uint8)


def joined(columns: Iterable[Fingerprints]) -> Fingerprints:
    """One number for each example from those of its parts, or one in all if they do not pair up."""
    columns = list(columns)
    if len({len(column) for column in columns}) > 1:
        columns = [column.sum(keepdims=True) for column in columns]
    result = columns[0]
    for column in columns[1:]:
        result = result * _ODD + column
    return result


def in_any_order(numbers: Fingerprints) -> str:
    return digests.of_bytes([np.sort(numbers).tobytes()])


def holders(numbers: Fingerprints) -> npt.NDArray[np.int64]:
    """How many workers have each of these numbers among theirs. All must call it together."""
    workers, counts = peers.program(), np.zeros(len(numbers), np.int64)
    for source in range(workers.count):
        sent = numbers.tobytes() if source == workers.worker else b""
        theirs = np.frombuffer(workers.share("a comparison of examples", sent, source), np.uint64)
        counts += np.isin(numbers, theirs)
    return counts


def of_ops(ops: Sequence[tf.Operation]) -> bytes:
    """Equal for graphs that compute alike, but for their seeds and the values of constants."""
    places = {op: place for place, op in enumerate(ops)}
    described = []
    for op in ops:
        inputs = [
            (places.get(operand.op, _argument(operand)), operand.value_index)
            for operand in op.inputs
        ]
        names = [a.name for a in op.op_def.attr if "func" not in a.type and a.name not in _IGNORED]
        attributes = op.node_def.attr if op.type != "Const" else {}  # which copies its value
        values = [attributes[name].SerializeToString() for name in names if name in attributes]
        described.append((op.type, inputs, values))
    return repr(described).encode()


def _argument(tensor: tf.Tensor) -> int | None:
    """Which of its graph's inputs a tensor is, counted down from -1."""
    places = (-1 - place for place, each in enumerate(tensor.graph.inputs) if each is tensor)
    return next(places, None)


def is_data(tensor: Tensor) -> bool:
    return tf.is_tensor(tensor) and tensor.dtype not in (tf.resource, tf.variant)
