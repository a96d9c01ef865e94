"""Fingerprints, by which workers compare their data and weights without sending them."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfmulti.aliases import Array, Tensor
from tfmulti.compat import datasets
from tfmulti.data import builders
from tfmulti.data.maps import op_kinds, programs
from tfmulti.devices.group import HOST
from tfmulti.devices.slices import example_count, has_examples

Fingerprints = npt.NDArray[np.uint64]

MOST_BYTES = 8 << 30  # of one dataset; of more, evenly spaced parts are compared

# The functions of these links decide which examples there are.
_CHOOSING = frozenset({"filter", "flatmap", "interleave", "takewhile"})
_MOST_FILES = 4096  # whose sizes are looked up
_CHUNK = 1 << 26  # bytes of an array that are copied at a time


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
    return _digest(map(of_examples, tensors))


def of_contents(tensors: Sequence[Tensor]) -> int:
    """A fingerprint whose sum over batches does not depend on the order of the examples."""
    return sum(int(of_examples(tensor).sum()) for tensor in tensors if has_examples(tensor)) % 2**64


def of_pipeline(dataset: tf.data.Dataset) -> tuple[str, str]:
    """Two fingerprints of what a pipeline reads, which both ignore its seeds.

    The first covers all its tensors. The second covers only those that choose its examples, and
    ignores their order.
    """
    everything, choosing = [], []
    for link in datasets.walk(dataset):
        tensors = datasets.given_tensors(link)
        given = [
            of_examples(tensor) + _file_sizes(tensor) for tensor in tensors if _is_data(tensor)
        ]
        # tf.data keeps ragged and sparse arrays encoded, so only their batches show them.
        everything += [
            of_examples(tf.io.serialize_tensor(t)) for t in tensors if t.dtype == tf.variant
        ]
        if builder := builders.of(link):
            given += _of_arrays(builder.plan.whole.hidden.arrays)
            given += [of_examples(tf.constant([repr(builder.plan.subset)]))]
        used = [of_examples(tensor) for tensor in _used(link) if _is_data(tensor)]
        everything += given + used
        choosing += given + used * (datasets.kind(link) in _CHOOSING)
    return _digest(everything), _digest(
        fingerprints.sum(keepdims=True) for fingerprints in choosing
    )


def texts(dataset: tf.data.Dataset) -> Iterator[Array]:
    """All the strings that a pipeline was given, among which are the names of its files."""
    for link in datasets.walk(dataset):
        given = [*datasets.given_tensors(link), *_used(link)]
        if builder := builders.of(link):
            hidden = builder.plan.whole.hidden
            given += [*hidden.arrays, np.array(hidden.files, object)]
        for each in given:
            if isinstance(each, tf.Tensor) and each.dtype == tf.string:
                yield np.asarray(each.numpy(), object)
            elif isinstance(each, np.ndarray) and each.dtype.kind in "OSU":
                yield each


def _of_arrays(arrays: Sequence["Array | Tensor"]) -> Iterator[Fingerprints]:
    """The fingerprints of the examples of each array, with no copy of a whole one."""
    size = sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))
    for array in arrays:
        if not isinstance(array, np.ndarray):
            yield of_examples(array)
            continue
        examples = array[:: math.ceil(size / MOST_BYTES) or 1]
        count = max(_CHUNK // max(examples[:1].nbytes, 1), 1)
        chunks = (
            np.ascontiguousarray(examples[at : at + count]) for at in range(0, len(examples), count)
        )
        with tf.device(HOST):
            tensors = (tf.constant(c if c.dtype == object else _bytes(c)) for c in chunks)
            fingerprints = np.concatenate(list(map(of_examples, tensors)))
        yield fingerprints


def _bytes(examples: Array) -> Array:
    return examples.reshape(len(examples), -1).view(np.uint8)


def runs_python(dataset: tf.data.Dataset) -> bool:
    """Whether a pipeline's examples come from code that its graph does not show."""
    return bool(op_types(dataset) & {*op_kinds.PYTHON, "GeneratorDataset"})


def op_types(dataset: tf.data.Dataset) -> set[str]:
    """The ops in all of a pipeline's functions."""
    return {op.type for link in datasets.walk(dataset) for op in _operations(link)}


def _operations(link: tf.data.Dataset) -> Iterator[tf.Operation]:
    for each in datasets.functions(link):
        yield from programs.operations(each.function.graph)


def _used(link: tf.data.Dataset) -> Iterator[Tensor]:
    for each in datasets.functions(link):
        yield from each.function.captured_inputs
    for op in _operations(link):
        if op.type == "Const" and "seed" not in op.name and _is_data(op.outputs[0]):
            yield tf.constant(tf.make_ndarray(op.get_attr("value")))


def _file_sizes(tensor: tf.Tensor) -> Fingerprints | np.uint64:
    """Machines can hold different shards under one name."""
    if tensor.dtype != tf.string or tensor.shape.rank > 1 or int(tf.size(tensor)) > _MOST_FILES:
        return np.uint64(0)
    names = tf.reshape(tensor, [-1]).numpy()
    return np.array([os.path.getsize(n) if os.path.isfile(n) else 0 for n in names], np.uint64)


def _is_data(tensor: Tensor) -> bool:
    return tf.is_tensor(tensor) and tensor.dtype not in (tf.resource, tf.variant)


def _digest(fingerprints: Iterable[Fingerprints]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for each in fingerprints:
        digest.update(each.tobytes())
    return digest.hexdigest()
