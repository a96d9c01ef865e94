"""The passes that one call makes over its data, counted so that a later run can enter one."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from tfmulti import digests
from tfmulti.aliases import InputDataset, Nest
from tfmulti.compat import datasets, iterators
from tfmulti.compat.epochs import PassIterator
from tfmulti.data import builders
from tfmulti.devices.group import HOST, Group
from tfmulti.input.arrays import Arrays
from tfmulti.input.batches import Batch
from tfmulti.input.distribution import Distributor
from tfmulti.input.feed import Feed
from tfmulti.input.position import Position
from tfmulti.log import logger
from tfmulti.multiworker import fingerprints

# The most bytes of an iterator's checkpoint, which every backup writes. Without one a stream is
# replayed from its start, and other data only from the start of the epoch.
MOST_FOR_STREAM, MOST_FOR_EPOCH = 2**30, 2**26


class Bookmark(NamedTuple):
    """The checkpoint of the iterator at some `Position`, and a digest of its pipeline."""

    pipeline: str
    saved: iterators.Saved


class Pass:
    """An iterator over a feed that can show its next batch, and its last if it `keeps` that."""

    def __init__(self, batches: Iterator[Batch], *, keeps: bool) -> None:
        self._batches, self._keeps = batches, keeps
        self.last: Batch | None = None

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Batch:
        batch = next(self._batches)
        if self._keeps:
            self.last = batch
        return batch

    def peek(self) -> Batch | None:
        ahead = list(itertools.islice(self._batches, 1))
        self._batches = itertools.chain(iter(ahead), self._batches)
        return ahead[0] if ahead else None


class _Count(NamedTuple):
    """The fields of a `Position` that change as the data is read."""

    passes: int
    spares: int
    read: int
    earlier_pairs: int


class Passes:
    """Starts the iterators over `dataset`: the feed's, or TensorFlow's own if there is no feed."""

    def __init__(
        self,
        group: Group,
        dataset: InputDataset,
        feed: Feed | None,
        distributor: Distributor | None,
        arrays: Arrays | None,
        length: int | None,
    ) -> None:
        """`length` is in batches, of the data before the workers divide it."""
        self._group, self._dataset, self._feed = group, dataset, feed
        self._distributor, self._arrays = distributor, arrays
        self._builder = builders.seekable(dataset)
        self._orders = {order: len(order.drawn) for order in builders.orders(dataset)}
        sized = arrays or next((builder.plan for builder in builders.within(dataset)), None)
        # The batch size and the number of batches, where known.
        self.batching = [sized.batch_size if sized else None, length]
        self.started = self.spares = self._read = self._skip = self._earlier_pairs = 0
        self._at_step = _Count(0, 0, 0, 0)
        self._current: Pass | None = None
        self._cursor: iterators.Cursor | None = None  # of the current pass
        self._restored: iterators.Cursor | None = None  # of the next
        self._gave_up = False  # on the iterator's checkpoint
        self.is_backed_up = False
        self.offered: Bookmark | None = None  # by the backup that is being resumed

    @functools.cached_property
    def traits(self) -> iterators.Traits | None:
        """None for a dataset that the user has distributed."""
        is_plain = isinstance(self._dataset, tf.data.Dataset)
        return iterators.traits(self._dataset) if is_plain else None

    @functools.cached_property
    def source(self) -> str:
        """A digest of the arrays, file names and numbers that the data is made from."""
        is_plain = isinstance(self._dataset, tf.data.Dataset)
        with tf.device(HOST):
            tensors = iterators.contents(self._dataset) if is_plain else ()
            rows = (tf.reshape(tensor, [1, -1]) for tensor in tensors)
            return digests.of_bytes(tf.fingerprint(row).numpy().tobytes() for row in rows)

    @property
    def can_seek(self) -> bool:
        """Whether a pass can start at any batch."""
        alike = self._distributor is None or self._distributor.is_identical
        return alike and bool(self._arrays or self._builder)

    @property
    def seeks_unread(self) -> bool:
        """Whether it then reads nothing of the batches before."""
        return self._builder is None or self._builder.skips_unread

    def can_enter(self, position: Position) -> bool:
        """Whether `seek` gets there with no replay. For that, this restores an offered bookmark."""
        bookmark, self.offered = self.offered, None
        if self.can_seek or position.passes is None:
            return position.passes is not None
        if not (bookmark and position.read and self._saves(position.passes)):
            return False
        # Only a feed can be given the elements that were read ahead.
        if bookmark.pipeline != self._pipeline or (bookmark.saved.unused and not self._feed):
            return False
        cursor = iterators.Cursor(self._dataset)
        try:
            with tf.device(HOST):
                cursor.restore(bookmark.saved)
        except tf.errors.OpError as error:
            logger.info("tf.data cannot restore the backup's iterator: %s", error.message)
            return False
        self._restored = cursor
        return True

    def bookmark(self, position: Position, *, is_stream: bool) -> Bookmark | None:
        """The iterator's checkpoint at `position`, which is now, if tf.data can save one."""
        is_current = (position.passes, position.read) == (self.started - 1, self._read)
        if not (self._cursor and self.traits and is_current and position.read) or self._gave_up:
            return None
        most = MOST_FOR_STREAM if is_stream else MOST_FOR_EPOCH
        if self.traits.buffered > most:
            return None
        try:
            with tf.device(HOST):
                saved = self._cursor.save(self.traits.shuffles)
        except tf.errors.OpError as error:
            logger.info("tf.data cannot save this iterator, so it is replayed: %s", error.message)
            self._gave_up = True
            return None
        self._gave_up = saved is not None and sum(map(len, saved.files)) > most
        return Bookmark(self._pipeline, saved) if saved else None

    def _saves(self, earlier_passes: int) -> bool:
        """Whether the checkpoint of a pass would let a run go on as this one does."""
        if self.can_seek or self._distributor or not (self.traits and self.traits.can_be_saved):
            return False
        # Keras acts on a length that it has learned from the first pass.
        return not earlier_passes or self.batching[1] is not None

    @functools.cached_property
    def _pipeline(self) -> str:
        return digests.of([self.source, *iterators.outline(self._dataset)])

    def start(self) -> PassIterator:
        """The next pass."""
        self.started += 1
        self._earlier_pairs = self._pairs_drawn()
        self._read, self._skip = self._skip, 0
        dataset = self._dataset
        self._cursor, self._restored = self._restored, None
        if not self._cursor and self.is_backed_up and self._saves(self.started - 1):
            self._cursor = iterators.Cursor(dataset)
        with tf.device(HOST):
            if self._arrays:
                self._arrays.choose(self.started)
                dataset = self._arrays.batches(self._read) if self._read else dataset
            elif self._builder and self._read:
                dataset = builders.rest(dataset, self._builder, self._read)
            if self._feed is None:
                return iter(self._cursor or dataset)  # type: ignore[no-any-return]
            dataset = self._cursor.noted() if self._cursor else dataset
        keeps = self.is_backed_up and not self.can_seek
        self._current = Pass(self._feed.over(dataset, whole=not self._read), keeps=keeps)
        return self._current

    def start_spare(self) -> PassIterator:
        """Starting an iterator moves a seeded `shuffle` on, so this starts one as Keras does."""
        self.spares += 1
        with tf.device(HOST):
            return iter(self._dataset)  # type: ignore[no-any-return]

    @property
    def last(self) -> Batch | None:
        """The batch that was read last, of data that is replayed."""
        return self._current.last if self._current else None

    def sample(self) -> "Batch | Nest":
        """Some `Batch` of data that is entered with no replay, or with no feed the spec of one."""
        if self._feed is None:
            return tf.nest.map_structure(  # Keras's generators carry a None as an optional
                lambda spec: None if isinstance(spec, tf.OptionalSpec) else spec,
                self._dataset.element_spec,
            )
        if not self.can_seek:
            return self._current.peek() if self._current and self._cursor else None
        with tf.device(HOST):
            one = self._builder.sample() if self._builder else self._dataset.take(1)
        return next(iter(list(self._feed.over(one, whole=False))), None)

    def count(self, batches: int) -> None:
        """So many more batches of the current pass were used."""
        self._read += batches
        if self._cursor:
            self._cursor.use(batches)
        self._at_step = self._count()

    def position(self, finished: int, step: int, *, goes_on: bool) -> Position:
        """After the last counted `step`, or between epochs, where the current pass `goes_on`."""
        at_start = _Count(self.started, self.spares, 0, self._pairs_drawn())
        count = self._at_step if step else self._count() if goes_on else at_start
        return Position(
            finished,
            self._arrays.origin if self._arrays else None,
            step,
            **count._asdict(),
            salts=[order.salt for order in self._orders],
            pairs=[order.drawn[first:] for order, first in self._orders.items()],
            batching=self.batching,
            workers=self._group.workers,
            by_worker=bool(self._distributor and self._distributor.depends_on_workers),
            mark=self._fingerprint() if count.read else None,
        )

    def take_seeds(self, position: Position) -> None:
        """Shuffle as the run that reached `position` did."""
        if self._arrays and position.order:
            self._arrays.origin = position.order
        for order, salt in zip(self._orders, position.salts, strict=False):
            order.salt = salt
        if not (self._group.worker and self._distributor and self._distributor.takes_turns):
            for order, pairs in zip(self._orders, position.pairs, strict=False):
                order.planned.extend(pairs)

    def seek(self, position: Position) -> None:
        """Make the next pass the current one of `position`, without the batches that were read."""
        self.started, self.spares = position.passes or 0, position.spares
        self._skip = position.read
        if self._builder and self._builder.order:
            with tf.device(HOST):
                self._builder.order.pass_over(position.earlier_pairs, position.spares)

    def has_strayed(self, position: Position) -> bool:
        """Whether reading up to `position` again is known to have given other batches."""
        if position.mark and (found := self._fingerprint()):
            return found != position.mark
        nodes = datasets.walk(self._dataset) if isinstance(self._dataset, tf.data.Dataset) else ()
        shuffles = (node for node in nodes if datasets.kind(node) == "shuffle")
        return bool(position.read) and [0, 0] in map(datasets.shuffle_seeds, shuffles)

    def _count(self) -> _Count:
        return _Count(self.started - 1, self.spares, self._read, self._earlier_pairs)

    def _pairs_drawn(self) -> int:
        return next((len(order.drawn) - first for order, first in self._orders.items()), 0)

    def _fingerprint(self) -> str | None:
        return fingerprints.exact(self.last.concatenated()) if self.last else None
