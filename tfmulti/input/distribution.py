"""Make one sequence of global batches from the workers' data, and give each worker its examples."""

import concurrent.futures
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfmulti.aliases import InputDataset, Nest, Tensor
from tfmulti.data import builders, sharding
from tfmulti.data.order import Key
from tfmulti.devices.group import HOST, Group
from tfmulti.devices.slices import concat, example_count, has_examples, take_examples
from tfmulti.input import comparison, files
from tfmulti.input.batches import Batch, spread
from tfmulti.input.comparison import Similarity
from tfmulti.input.read_ahead import AHEAD, read_ahead
from tfmulti.log import logger
from tfmulti.multiworker import fingerprints, peers
from tfmulti.multiworker.peers import Peers

_NEXT, _ONE_BATCH = "the next batch", "a call with one batch"
_OWN_DATA = (
    "The workers were given different examples, so their batches take turns and an epoch covers "
    "them all. If they should have the same data, seed what draws or splits it."
)
_OWN_FILES = (
    "The workers' files differ in content, %s among them, so their batches take turns and an epoch "
    "covers every worker's files. If they should be copies of each other, copy them again."
)
_UNNAMED_FILES = (
    "The workers' first examples differ, and come from files that could not be compared. Each "
    "worker reads only its part of them, which is right for copies that are augmented at random. "
    "If each worker has files of its own, give tfmulti.dataset their names."
)
_CHIEFS_DATA = (
    "The workers' %s differ, so only worker 0's are used, as one process would have. That is "
    "right for a random order or augmentation. If each worker has its own part of the data, pass "
    "a tf.data.Dataset that ends in .shard(workers, index), or is built from the worker's own "
    "arrays or files, to `fit` or to a step's `over`."
)


@dataclasses.dataclass(frozen=True)
class Turns:
    """The different batches that workers want predicted. Each keeps the answer for its own."""

    batches: Sequence[Batch]
    own: int | None

    @property
    def total(self) -> int:
        """Examples over all workers."""
        return sum(batch.total for batch in self.batches)

    def answer(self, run: Callable[[Batch], Nest]) -> Nest:
        """Run them all. A worker whose data has ended gets an answer of no examples."""
        results = [run(batch) for batch in self.batches]
        if self.own is not None:
            return results[self.own]
        return tf.nest.map_structure(
            lambda r: take_examples(r, 0, 0) if has_examples(r) else r, results[0]
        )


def of_call(group: Group, batch: Batch) -> Batch:
    """This worker's examples of the batch that each worker passed to the same call."""
    if group.workers == 1:
        return batch
    workers = peers.program()
    seen = workers.exchange(_ONE_BATCH, _fingerprint(batch))
    if seen.count(seen[0]) == len(seen):
        return batch.for_worker(group)
    _warn(group, _CHIEFS_DATA % "batches for one call")
    return _scatter(0, group, workers, batch, seen[0])


def of_predict_call(group: Group, batch: Batch) -> Batch | Turns:
    """The same for a prediction, where each worker may ask about a batch of its own."""
    if group.workers == 1:
        return batch
    workers = peers.program()
    seen = workers.exchange(_ONE_BATCH, _fingerprint(batch))
    return _to_predict(group, workers, batch, batch, seen)


class Distributor:
    """The workers' agreement on how to read one dataset, over all its passes.

    `_choose` picks one of the methods below it, each of which turns what this worker reads into
    its part of the global batches.
    """

    # One thread for all datasets, so that every worker reads ahead in the order that the program
    # asked. It is never shut down, since other workers wait for each read.
    _reader = concurrent.futures.ThreadPoolExecutor(1, "tfmulti-input")

    def __init__(
        self,
        group: Group,
        dataset: InputDataset,
        count: int | None = None,
        *,
        given_as: str = "dataset",
        predicting: bool = False,
    ) -> None:
        """`count` is in batches. The user gave "arrays", a "dataset", a "generator" or "items"."""
        self.dataset = dataset  # what this worker reads
        self._group = group
        self._given_as = given_as
        self._predicting = predicting
        self._first_pass = True
        self.is_identical = False  # all workers have the same examples in the same order
        self._counts = peers.program().exchange("the start of a dataset", count)
        self._distribute = self._choose()

    @property
    def count(self) -> int | None:
        """Steps in a pass, the same on all workers. Its first batch can still raise it."""
        if None in self._counts:
            return None
        return int((sum if self.takes_turns else max)(self._counts))

    @property
    def takes_turns(self) -> bool:
        """Whether each worker has examples of its own."""
        return self._distribute == self._in_turns

    @property
    def depends_on_workers(self) -> bool:
        """Whether another number of workers would get other global batches."""
        if self._distribute != self._as_parts:
            return self.takes_turns
        parts = builders.within(self.dataset)
        return not parts or parts[0].depends_on_workers

    def batches(
        self,
        read: Callable[[], Iterator[Batch]],
        template: Batch,
        send: Callable[[Batch], Batch] | None,
    ) -> Iterator[Any]:
        """One pass. `read` starts on this worker's data, whose batches are like `template`."""

        def distributed() -> Iterator[Batch | Turns]:
            # The reader's thread looks the method up, since its earlier reads can change it.
            for batch in self._distribute(read, template):
                yield send(batch) if send and isinstance(batch, Batch) else batch

        # A PyDataset's threads stop between epochs, and tf.distribute's iterators communicate.
        eager = self._given_as != "items" and isinstance(self.dataset, tf.data.Dataset)
        return read_ahead(distributed(), self._reader, AHEAD if eager else 0)

    def _choose(self) -> Callable[..., Iterator[Any]]:
        if not isinstance(self.dataset, tf.data.Dataset):  # the user has distributed it
            return self._as_parts
        found = comparison.of_pipelines(self.dataset, self._counts)
        if found is Similarity.IDENTICAL and self._given_as == "arrays":
            self.is_identical = True
            return self._sliced
        if self._predicting:
            return self._each_its_own
        key = self._share_salts()
        if self._given_as == "dataset" and (name := files.differing(self.dataset)):
            if comparison.same_examples(self.dataset):  # as when each wrote them in its own order
                return self._compared
            _warn(self._group, _OWN_FILES % name)
            return self._in_turns
        if found is Similarity.IDENTICAL:
            self.is_identical = True
            group = self._group
            part = sharding.for_worker(self.dataset, group.worker, group.workers, key)
            length = None if part is None else int(part.cardinality())
            lengths = peers.program().exchange("a worker's part of a dataset", length)
            if None not in lengths:
                self._check_unnamed_files()
                self.dataset, self._counts = part, [n if n >= 0 else None for n in lengths]
                return self._as_parts
        if found is not Similarity.DISTINCT or (
            self._given_as == "dataset"
            and len(set(self._counts)) == 1
            and comparison.start_alike(self.dataset)
        ):
            return self._compared
        _warn(self._group, _OWN_DATA)
        return self._in_turns

    def _check_unnamed_files(self) -> None:
        """Each worker will read only its part, so no later comparison can find other files."""
        if any(peers.program().exchange("a dataset's readers", files.reads_unnamed(self.dataset))):
            first = builders.within(self.dataset)[0].sample()
            if not comparison.start_alike(first):
                _warn(self._group, _UNNAMED_FILES)

    def _share_salts(self) -> Key | None:
        """Make unseeded `tfmulti.dataset`s shuffle as the chief's do. Returns the first key."""
        shuffled = [builder for builder in builders.within(self.dataset) if builder.order]
        own = [builder.plan.key for builder in shuffled]
        keys = [Key(*each) for each in peers.from_chief(self._group, "a dataset's seeds", own)]
        for order, key in zip(builders.orders(self.dataset), keys, strict=False):
            order.salt = key.salt
        return keys[0] if keys else None

    def _sliced(self, read: Callable[[], Iterator[Batch]], template: Batch) -> Iterator[Batch]:
        """Equal arrays in one order need no message between the workers."""
        return (batch.for_worker(self._group) for batch in read())

    def _compared(self, read: Callable[[], Iterator[Batch]], template: Batch) -> Iterator[Batch]:
        """All read, and as long as their batches are equal nothing is sent."""
        workers, source = peers.feed(), read()
        for batch, seen in _rounds(source, _fingerprint):
            first, self._first_pass = self._first_pass, False
            live = [each for each in seen if each]
            if live.count(live[0]) == len(seen):
                yield (batch or template).for_worker(self._group)
            elif not first and live.count(live[0]) == len(live):  # some have more of the same
                yield _scatter(
                    seen.index(live[0]), self._group, workers, batch or template, live[0]
                )
            else:
                rest: Iterator[Batch] = itertools.chain([batch] if batch else [], source)
                if first:
                    rest = self._compare_streams(rest, read)
                else:
                    _warn(self._group, _CHIEFS_DATA % "later batches")
                    self._distribute = self._read_by_chief
                yield from self._distribute(functools.partial(iter, rest), template)
                return

    def _compare_streams(
        self, source: Iterator[Batch], read: Callable[[], Iterator[Batch]]
    ) -> Iterator[Batch]:
        again = functools.partial(iter, ()) if self._given_as == "generator" else read
        found, source = comparison.of_streams(source, again)
        self._distribute = self._in_turns if found is Similarity.DISTINCT else self._read_by_chief
        if found is Similarity.DISTINCT:
            _warn(self._group, _OWN_DATA)
        elif found is Similarity.UNKNOWN and fingerprints.runs_python(self.dataset):
            _warn(self._group, _CHIEFS_DATA % "batches from Python code")
        elif found is Similarity.UNKNOWN and files.reads_unnamed(self.dataset):
            _warn(self._group, _CHIEFS_DATA % "batches, from files that could not be compared,")
        return source

    def _read_by_chief(
        self, read: Callable[[], Iterator[Batch]], template: Batch
    ) -> Iterator[Batch]:
        """The chief alone reads, and sends the others their examples."""
        return self._in_turns(functools.partial(iter, ()) if self._group.worker else read, template)

    def _in_turns(self, read: Callable[[], Iterator[Batch]], template: Batch) -> Iterator[Batch]:
        """Each worker's batches are global batches. One that has run out skips its turn."""
        for batch, seen in _rounds(read(), lambda batch: (batch.total, batch.divided)):
            for owner, each in enumerate(seen):
                if each:
                    yield _scatter(owner, self._group, peers.feed(), batch or template, each)

    def _each_its_own(
        self, read: Callable[[], Iterator[Batch]], template: Batch
    ) -> Iterator[Batch | Turns]:
        for batch, seen in _rounds(read(), _fingerprint):
            yield _to_predict(self._group, peers.feed(), batch, template, seen)

    def _as_parts(self, read: Callable[[], Iterator[Batch]], template: Batch) -> Iterator[Batch]:
        """The workers' batches side by side are one global batch."""
        group, like = self._group, template
        for batch, seen in _rounds(read(), _shapes):
            like = batch or like
            lengths = [{shape[0] for shape in shapes or () if shape} for shapes in seen]
            widths = [[shape[1:] for shape in shapes or ()] for shapes in seen]
            if all(len(each) == 1 for each in lengths) and widths.count(widths[0]) == len(widths):
                counts = spread([min(each) for each in lengths], len(group.devices))
                yield dataclasses.replace(like, total=sum(counts), counts=counts, varies=True)
            else:  # a worker has run out, or has padded its examples to another length
                owners = [owner for owner, each in enumerate(lengths) if any(each)]
                own = like.parts[0] if batch else []
                whole = _all_gather(peers.feed(), own, owners)
                yield dataclasses.replace(like.holding(whole), varies=True).for_worker(group)


def _shapes(batch: Batch) -> list[list[int | None]]:
    return [
        [int(example_count(t)), *(t.shape[1:] if isinstance(t, tf.Tensor) else ())]
        if has_examples(t)
        else []
        for t in batch.parts[0]
    ]


def _all_gather(workers: Peers, tensors: Sequence[Tensor], owners: Sequence[int]) -> list[Tensor]:
    """The tensors of these workers, one after another."""
    shared = [workers.share_tensors("a whole batch", tensors, owner) for owner in owners]
    with tf.device(HOST):
        return [
            concat(each) if has_examples(each[0]) else each[0] for each in zip(*shared, strict=True)
        ]


def all_gather(group: Group, batch: Batch, chosen: Sequence[bool] | None = None) -> list[Tensor]:
    """The global batch's tensors, on every worker. Those not `chosen` stay this worker's part."""
    tensors = batch.concatenated()
    places = [i for i, each in enumerate(chosen or batch.divided) if each]
    if group.workers > 1 and places:
        gathered = _all_gather(peers.program(), [tensors[i] for i in places], range(group.workers))
        for place, tensor in zip(places, gathered, strict=True):
            tensors[place] = tensor
    return tensors


def _rounds(
    source: Iterator[Batch], describe: Callable[[Batch], object]
) -> Iterator[tuple[Batch | None, list[Any]]]:
    """This worker's next batch and a description of everyone's, until all have run out."""
    while True:
        batch = next(source, None)
        seen = peers.feed().exchange(_NEXT, describe(batch) if batch else None)
        if not any(seen):
            return
        yield batch, seen


def _fingerprint(batch: Batch) -> tuple[int, tuple[bool, ...], str]:
    return batch.total, batch.divided, fingerprints.exact(batch.parts[0])


def _scatter(owner: int, group: Group, workers: Peers, batch: Batch, seen: Sequence[Any]) -> Batch:
    """This worker's part of the batch that `owner` holds, as `_fingerprint` has described it."""
    everyone = range(group.workers) if group.worker == owner else ()
    cuts = [batch.cut(batch.total, group.workers, worker) for worker in everyone]
    tensors = workers.scatter(_NEXT, cuts, owner)
    return dataclasses.replace(batch, parts=[tensors], total=seen[0], divided=tuple(seen[1]))


def _to_predict(
    group: Group, workers: Peers, batch: Batch | None, template: Batch, seen: list[Any]
) -> Batch | Turns:
    if batch and seen.count(seen[0]) == len(seen):
        return batch.for_worker(group)
    owners = [owner for owner, each in enumerate(seen) if each]
    turns = [_scatter(owner, group, workers, batch or template, seen[owner]) for owner in owners]
    return Turns(turns, owners.index(group.worker) if batch else None)


@functools.cache
def _warn(group: Group, message: str) -> None:
    if not group.worker:
        logger.warning("%s", message)
