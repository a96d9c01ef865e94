"""The state of a tf.data iterator: what it depends on, and how it is saved and restored."""

import collections
import dataclasses
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from tfmulti.aliases import Nest, Tensor
from tfmulti.compat import datasets
from tfmulti.compat.patching.hooks import find

_is_deterministic = find("tensorflow.python.framework.config:is_op_determinism_enabled")

IGNORE_EXTERNAL_STATE = 1
_FILES = ("state.index", "state.data-00000-of-00001")
# The checkpoint's entry for a shuffle, with the path of iterators that leads to it.
_SHUFFLE = re.compile(rb"Iterator::Root([\w:\[\]]*)::Shuffle(?:AndRepeat)?@@epoch_num_random")
_MADE_BY_FUNCTION = re.compile(rb"(FlatMap|(?<!Directed)Interleave\w*)\[")
_SHUFFLE_TRIES = 4

# TensorFlow calls these stateful, though they keep nothing from one element to the next.
_KEEP_NOTHING = re.compile(
    r".*Dataset(V\d)?|Dummy\w+|Assert|PrintV2|ReadFile|MatchingFiles|If|While|Case|"
    r"StatefulPartitionedCall|LookupTable(Find|Size)V2"
)
# These begin to read all their inputs when their first element is asked for, and never again.
_READ_ONCE = frozenset(
    {"assertcardinality", "batch", "cache", "filter", "flatmap", "groupbywindow", "ignoreerrors"}
    | {"interleave", "map", "options", "paddedbatch", "prefetch", "rebatch", "shard", "shuffle"}
    | {"skip", "take", "textline", "tfrecord", "unbatch", "zip"}
)


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a pipeline's batches depend on, beside the place of its iterator."""

    outside: bool  # Python code, a variable or a part that cannot be read
    draws: bool  # seeded random ops, which each iterator starts afresh and no checkpoint holds
    caches: bool
    shuffles: int  # each of which counts the iterators that were started on it
    restarts_shuffles: bool  # a pass may start a shuffle late, or several times
    buffered: int  # bytes in the shuffles' buffers, as far as the shapes tell

    @property
    def can_be_saved(self) -> bool:
        """Whether a checkpoint holds all that matters. It would also hold all of a cache."""
        return not (self.outside or self.draws or self.caches)

    @property
    def has_separate_passes(self) -> bool:
        """Whether reading a pass's first batch leaves the pipeline as reading all of it does."""
        return not (self.outside or self.restarts_shuffles)


def traits(dataset: tf.data.Dataset) -> Traits:
    outside = draws = caches = restarts = False
    shuffles = buffered = 0
    for node, is_read_once in _nodes(dataset, is_read_once=True):
        kind = datasets.kind(node)
        caches |= kind == "cache"
        outside |= kind in ("variant", "generator", "snapshot", "shuffleandrepeat", "dataservice")
        outside |= bool(getattr(node, "_rerandomize", False))
        if kind == "shuffle":
            shuffles += 1
            restarts |= not is_read_once
            buffered += _buffered(node)
        # The threads of a parallel map draw in any order, so no replay would repeat their draws.
        races = kind == "map" and datasets.is_parallel(node) and not _is_deterministic()
        for traced in datasets.functions(node):
            outside |= any(tensor.dtype == tf.variant for tensor in traced.function.captured_inputs)
        for op in datasets.operations(node):
            if _KEEP_NOTHING.fullmatch(op.type):
                continue
            if any(attr.name == "seed2" for attr in op.op_def.attr):
                draws |= bool(op.get_attr("seed") or op.get_attr("seed2")) and not races
            else:
                outside |= op.op_def.is_stateful or "PyFunc" in op.type
    return Traits(outside, draws, caches, shuffles, restarts, buffered)


def outline(dataset: tf.data.Dataset) -> list[object]:
    """The pipeline's transformations and the shapes of its batches, without its data."""
    nodes = [node for node, _ in _nodes(dataset, is_read_once=True)]
    sizes = [int(node._batch_size) for node in nodes if hasattr(node, "_batch_size")]
    return [*map(datasets.kind, nodes), *sizes, *map(str, tf.nest.flatten(dataset.element_spec))]


def contents(dataset: tf.data.Dataset) -> list[tf.Tensor]:
    """The arrays, file names and ranges that the pipeline takes its examples from."""
    names = ("_tensors", "_filenames", "_start", "_stop", "_step", "_index", "_count")
    nodes = [node for node, _ in _nodes(dataset, is_read_once=True)]
    given = tf.nest.flatten([vars(node).get(name) for node in nodes for name in names])
    tensors = [value for value in given if isinstance(value, tf.Tensor)]
    return [tensor for tensor in tensors if tensor.dtype not in (tf.variant, tf.resource)]


def _nodes(
    dataset: tf.data.Dataset, *, is_read_once: bool
) -> Iterator[tuple[tf.data.Dataset, bool]]:
    """`datasets.walk`, with the file names that some readers do not report as an input."""
    yield dataset, is_read_once
    for earlier in datasets.sources(dataset):
        once = is_read_once and datasets.kind(dataset) in _READ_ONCE
        yield from _nodes(earlier, is_read_once=once)


def _buffered(shuffle: tf.data.Dataset) -> int:
    limits = [int(shuffle._buffer_size), int(shuffle.cardinality())]
    specs = [spec for spec in datasets.tensor_specs(shuffle.element_spec) if spec.dtype.is_numeric]
    element = sum((spec.shape.num_elements() or 0) * spec.dtype.size for spec in specs)
    return min((limit for limit in limits if limit >= 0), default=0) * int(element)


@dataclasses.dataclass(frozen=True)
class Saved:
    """An iterator's checkpoint, with the elements that it had given and training had not used."""

    files: Sequence[bytes]
    unused: int


class Cursor:
    """One pass over a dataset that can be saved at the element which training has reached."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.element_spec: Nest = dataset.element_spec
        self._dataset = dataset
        self._restored: tf.data.Iterator | None = None
        # Weak, so that whoever reads the pass decides on which thread the iterator is freed.
        self._iterator: Callable[[], tf.data.Iterator | None] = lambda: None
        self._specs = datasets.tensor_specs(dataset.element_spec)
        self._lock = threading.Lock()  # the feed reads ahead on a thread of its own
        self._unused: collections.deque[list[tf.Tensor]] = collections.deque()
        self._first = 0  # the number of the first of those
        self._used = self._given = 0
        self._failure: tf.errors.OpError | None = None  # of a read that nobody had asked for
        self._reader: Callable[[], _Through | None] = lambda: None
        self.is_restored = self._is_noted = False

    def __iter__(self) -> tf.data.Iterator:
        restored, self._restored = self._restored, None
        iterator = iter(self._dataset) if restored is None else restored
        self._iterator = weakref.ref(iterator)
        return iterator

    def noted(self) -> tf.data.Dataset:
        """The dataset, such that `reader` reads it through this cursor."""
        self._is_noted = True
        return datasets.with_note(self._dataset, self)

    def take(self, read: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor]:
        """The tensors of the next element, from `read` unless they are here already."""
        with self._lock:
            self._forget()
            if self._given == self._first + len(self._unused):
                if self._failure:
                    raise self._failure
                self._unused.append(read())
            self._given += 1
            return self._unused[self._given - 1 - self._first]

    def use(self, count: int) -> None:
        """Training has used so many more elements."""
        self._used += count

    def save(self, shuffles: int) -> Saved | None:
        """None if the pass is over, or if a checkpoint would lack one of so many `shuffles`."""
        with self._lock:
            self._forget()
            # A resumed run needs an element to trace its step with.
            if self._is_noted and not self._unused and not self._read_ahead():
                return None
            for _ in range(_SHUFFLE_TRIES):
                if (iterator := self._iterator()) is None:
                    return None
                saved = self._write(iterator)
                paths = _SHUFFLE.findall(saved.files[1])
                if sum(not _MADE_BY_FUNCTION.search(path) for path in paths) == shuffles:
                    return saved
                # A shuffle that has run out is left out, until `repeat` starts it again.
                if not self._read_ahead():
                    return None
        return None

    def restore(self, saved: Saved) -> None:
        """Make the pass go on from `saved`."""
        dtypes = [tf.variant, *(spec.dtype for _ in range(saved.unused) for spec in self._specs)]
        names = [str(number) for number in range(len(dtypes))]
        with tempfile.TemporaryDirectory(prefix="tfmulti-") as folder:
            for name, content in zip(_FILES, saved.files, strict=True):
                Path(folder, name).write_bytes(content)
            state, *tensors = tf.raw_ops.RestoreV2(
                prefix=str(Path(folder, "state")),
                tensor_names=names,
                shape_and_slices=[""] * len(names),
                dtypes=dtypes,
            )
        iterator = iter(self._dataset)
        tf.raw_ops.DeserializeIterator(
            resource_handle=iterator._iterator_resource, serialized=state
        )
        width = len(self._specs)
        self._unused.extend(tensors[at : at + width] for at in range(0, len(tensors), width))
        self._restored, self.is_restored = iterator, True

    def _forget(self) -> None:
        while self._first < min(self._used, self._given):
            self._unused.popleft()
            self._first += 1

    def _read_ahead(self) -> bool:
        if (reading := self._reader()) is None or self._failure:
            return False
        try:
            self._unused.append(reading.extra())
        except StopIteration:
            return False
        except tf.errors.OpError as error:
            self._failure = error
        return not self._failure

    def _write(self, iterator: tf.data.Iterator) -> Saved:
        state = tf.raw_ops.SerializeIterator(
            resource_handle=iterator._iterator_resource,
            external_state_policy=IGNORE_EXTERNAL_STATE,
        )
        tensors = [state, *(tensor for element in self._unused for tensor in element)]
        with tempfile.TemporaryDirectory(prefix="tfmulti-") as folder:
            # `tf.io.serialize_tensor` would end the process on a state of over 2 GB.
            tf.raw_ops.SaveV2(
                prefix=str(Path(folder, "state")),
                tensor_names=[str(number) for number in range(len(tensors))],
                shape_and_slices=[""] * len(tensors),
                tensors=tensors,
            )
            return Saved([Path(folder, name).read_bytes() for name in _FILES], len(self._unused))


class _Through(datasets.Reader):
    def __init__(
        self, cursor: Cursor, flatten: Callable[[Nest], list[Tensor]], length: int
    ) -> None:
        is_rest = cursor.is_restored and length >= 0
        super().__init__(cursor, flatten, tf.data.UNKNOWN_CARDINALITY if is_rest else length)
        self._cursor = cursor
        cursor._reader = weakref.ref(self)

    def _next(self) -> list[tf.Tensor]:
        return self._cursor.take(super()._next)

    def _next_if_any(self) -> list[tf.Tensor]:
        return self._cursor.take(super()._next_if_any)

    def extra(self) -> list[tf.Tensor]:
        """An element that nobody has asked for yet."""
        return super()._next_if_any()


def reader(
    dataset: tf.data.Dataset, flatten: Callable[[Nest], list[Tensor]], length: int
) -> Iterator[list[Tensor]]:
    """A `datasets.Reader`, which goes through the dataset's cursor if it has one."""
    found = datasets.find_note(dataset, Cursor, frozenset())
    return (
        _Through(found[0], flatten, length) if found else datasets.Reader(dataset, flatten, length)
    )
