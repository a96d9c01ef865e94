"""Whether the workers were given the same data, or each its own part of it."""

import enum
import itertools
import time
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from tfmulti.compat import datasets
from tfmulti.errors import Error
from tfmulti.input import batches
from tfmulti.input.batches import Batch
from tfmulti.multiworker import fingerprints, peers

# How far a stream is read ahead to compare it. The batches are kept and used.
_BYTES, _BATCHES, _SECONDS = 32 << 20, 2000, 10.0


class Similarity(enum.Enum):
    IDENTICAL = "the same examples in the same order"
    ALIKE = "built the same way, so only the batches can tell"
    REORDERED = "the same source, drawn in another way"
    UNKNOWN = "other batches, from a source too long to compare"
    DISTINCT = "other examples"


def of_pipelines(dataset: tf.data.Dataset, counts: list[int | None]) -> Similarity:
    """Compare what the pipelines are built from. `counts` are their lengths in batches."""
    workers = peers.program()
    own = [*fingerprints.of_pipeline(dataset), *_shards(dataset)]
    exact, choosing, shards, seeds = zip(*workers.exchange("a dataset's sources", own), strict=True)
    if not _same(shards) and (not _same(seeds) or [0, 0] in seeds[0]):
        raise Error(
            "The dataset is shuffled before its `shard`, in another order on each worker, so some "
            "examples would come twice and others never. Drop the `shard`, since tfmulti divides "
            "the batches itself, or move it above the shuffle. `list_files` shuffles too, unless "
            "it is given shuffle=False."
        )
    if not _same(counts) or not _same(choosing):
        return Similarity.DISTINCT
    return Similarity.IDENTICAL if _same(exact) else Similarity.ALIKE


def same_examples(dataset: tf.data.Dataset) -> bool:
    """Whether a dataset is short enough to read ahead, and has the same examples everywhere."""
    own = _read(map(batches.of, dataset))[1]
    everyone = peers.program().exchange("a dataset's examples", own)
    return None not in everyone and _same(everyone)


def start_alike(dataset: tf.data.Dataset) -> bool:
    """Whether the first batches are equal, as when each worker has a copy under another path."""
    first = tf.nest.flatten(next(iter(dataset), ()))
    tensors = (t for t in first if isinstance(t, tf.Tensor | tf.RaggedTensor | tf.SparseTensor))
    return _same(peers.program().exchange("a dataset's first batch", fingerprints.exact(tensors)))


def of_streams(
    source: Iterator[Batch], again: Callable[[], Iterator[Batch]]
) -> tuple[Similarity, Iterator[Batch]]:
    """Compare streams whose first batches differ. Also returns the stream, with nothing lost."""
    workers = peers.feed()
    read, own = _read(source)
    source = itertools.chain(read, source)
    contents = workers.exchange("a dataset's examples", own)
    if None in contents:
        # One that has ended is known to be the shorter only if the others got further.
        lengths = workers.exchange("a dataset's length", sum(batch.total for batch in read))
        ended = [length for length, each in zip(lengths, contents, strict=True) if each]
        shorter = ended and min(ended) < max(lengths)
        return Similarity.DISTINCT if shorter else Similarity.UNKNOWN, source
    if _same(contents):
        return Similarity.REORDERED, source
    # What differs between two readings on one worker is random, and says nothing of shards.
    second = _read(again())[1]
    telling = 1 if _same([length for length, _ in contents]) else 0
    random = bool(own and second and second[0] and second[telling] != own[telling])
    is_random = any(workers.exchange("a dataset's second reading", random))
    return Similarity.UNKNOWN if is_random else Similarity.DISTINCT, source


def _read(source: Iterator[Batch]) -> tuple[list[Batch], list[int] | None]:
    """The first batches, and if those are all, the number of examples and a fingerprint of them."""
    read, size, began = [], 0, time.monotonic()
    for batch in source:
        read.append(batch)
        size += sum(map(_size, tf.nest.flatten(batch.parts, expand_composites=True)))
        if size > _BYTES or len(read) > _BATCHES or time.monotonic() - began > _SECONDS:
            return read, None
    fingerprint = sum(fingerprints.of_contents(batch.parts[0]) for batch in read) % 2**64
    return read, [sum(batch.total for batch in read), fingerprint]


def _size(tensor: tf.Tensor) -> int:
    if tensor.dtype == tf.string:
        return int(tf.reduce_sum(tf.strings.length(tensor)))
    return int(tensor.shape.num_elements() * tensor.dtype.size)


def _shards(dataset: tf.data.Dataset) -> tuple[str, list[list[int]]]:
    """A fingerprint of which shards a pipeline takes, and the seeds of the shuffles before them."""
    shards = [node for node in datasets.walk(dataset) if datasets.kind(node) == "shard"]
    earlier = [node for shard in shards for node in datasets.walk(shard)]
    taken = fingerprints.exact(t for shard in shards for t in datasets.given_tensors(shard))
    return taken, [datasets.shuffle_seeds(e) for e in earlier if datasets.kind(e) == "shuffle"]


def _same(values: Sequence[object]) -> bool:
    return all(value == values[0] for value in values)
