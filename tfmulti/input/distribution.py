"""Make one sequence of global batches from the workers' data, and give each worker its examples."""

import concurrent.futures
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfmulti.aliases import InputDataset, Nest, Tensor
from tfmulti.compat import datasets
from tfmulti.data import builders
from tfmulti.data.maps.device_maps import DeviceMaps
from tfmulti.data.order import Key
from tfmulti.devices.group import Group
from tfmulti.devices.slices import has_examples, take_examples
from tfmulti.errors import Error
from tfmulti.input import comparison, parts, stages
from tfmulti.input.batches import Batch
from tfmulti.input.comparison import Relation
from tfmulti.input.read_ahead import AHEAD, read_ahead
from tfmulti.log import logger
from tfmulti.multiworker import agreement, fingerprints, lookups, peers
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
_EQUAL_PARTS = (
    "Each worker should have its own data, but all gave the same batch, whose examples then count "
    "once for each worker. Give each worker its own part. If they draw it at random, seed each "
    "differently after the scope has opened, since they start from the chief's random state."
)
_CHIEFS_SCALARS = "The workers passed different scalars to one call, and all use worker 0's."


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
    if group.settings.worker_data == "own":
        return _of_own_call(group, batch)
    workers = peers.program()
    seen = workers.exchange(_ONE_BATCH, _fingerprint(batch))
    if peers.are_equal(seen):
        return batch.for_worker(group)
    if group.settings.worker_data == "auto":
        raise comparison.refusal("they passed different batches to one call")
    return _scatter(0, group, workers, batch, seen[0])


def _of_own_call(group: Group, batch: Batch) -> Batch:
    """One batch of them all. Tensors that are no part of a batch are equal, or else scalars."""
    workers, tensors = peers.program(), list(batch.parts[0])
    own = [parts.shapes(batch), [fingerprints.exact([tensor]) for tensor in tensors]]
    shapes, contents = zip(*workers.exchange(_ONE_BATCH, own), strict=True)
    if len({tuple(map(len, shape)) for shape in shapes}) > 1:
        raise Error("The workers passed other numbers or ranks of tensors to one call.")
    differing = [i for i, each in enumerate(zip(*contents, strict=True)) if len(set(each)) > 1]
    if scalars := [i for i in differing if not shapes[0][i]]:
        _warn(group, _CHIEFS_SCALARS)
        chiefs = workers.share_tensors(_ONE_BATCH, [tensors[i] for i in scalars])
        for place, tensor in zip(scalars, chiefs, strict=True):
            tensors[place] = tensor
    lengths = [[shape[i][:1] for shape in shapes] for i in range(len(tensors))]
    examples = [lengths[i] for i in differing if i not in scalars]
    if not examples and any(batch.divided):
        _warn(group, _EQUAL_PARTS)
        examples = [lengths[batch.divided.index(True)]]
    divided = tuple(length in examples for length in lengths)
    batch = dataclasses.replace(batch, parts=[tensors], divided=divided)
    return parts.side_by_side(group, workers, batch, shapes, divided, None)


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
        maps: DeviceMaps | None = None,
        in_steps: bool = False,
    ) -> None:
        """`count` is in batches. The user gave "arrays", a "dataset", a "generator" or "items".

        `maps` follow on the devices, and `in_steps` says that an epoch may end within a pass.
        """
        self.dataset = dataset  # what this worker reads
        self._group = group
        self._given_as = given_as
        self._predicting = predicting
        self._doubt: str | None = None  # why batches that differ cannot be left to the chief
        self.is_identical = False  # all workers have the same examples in the same order
        self._counts = peers.program().exchange("the start of a dataset", count)
        if maps:
            on_devices = lookups.in_functions(link.function for link in maps.chain)
            lookups.agree("A map on the devices", on_devices)
            agreement.equalize("the seeds of maps", maps.seeds)
        self._distribute = self._choose()
        is_open_ended = given_as == "generator" or (given_as == "items" and in_steps)
        if self._doubt and is_open_ended:
            # Each worker would read another way ahead, and so make other global random draws.
            self.dataset = datasets.without_prefetch(self.dataset)

    @property
    def count(self) -> int | None:
        """Steps in a pass, the same on all workers."""
        counts = self._counts[:1] if self._distribute == self._read_by_chief else self._counts
        return None if None in counts else int((sum if self.takes_turns else max)(counts))

    @property
    def is_in_doubt(self) -> bool:
        """Whether batches that differ between the workers are refused."""
        return self._doubt is not None

    @property
    def takes_turns(self) -> bool:
        """Whether each worker has examples of its own."""
        return self._distribute in (self._in_turns, self._own_in_turns)

    @property
    def depends_on_workers(self) -> bool:
        """Whether another number of workers would get other global batches."""
        if self._distribute not in (self._as_parts, self._as_distributed):
            return self.takes_turns
        ours = builders.within(self.dataset)
        return not ours or ours[0].depends_on_workers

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

    def check(self, batch: Batch) -> None:
        """Refuse unless this batch is equal on all workers."""
        if not peers.program().agree(_NEXT, _fingerprint(batch)):
            raise self._refusal(1)

    def _refusal(self, number: int) -> Error:
        differ = (
            "first batches differ" if number == 1 else f"batches differ from number {number} on"
        )
        return comparison.refusal(f"their {differ}, and {self._doubt}")

    def _choose(self) -> Callable[..., Iterator[Any]]:
        if not isinstance(self.dataset, tf.data.Dataset) and self._stays_distributed():
            return self._as_distributed
        setting, is_arrays = self._group.settings.worker_data, self._given_as == "arrays"
        last = stages.of_arrays(self.dataset) if is_arrays else stages.of(self.dataset)
        tables = _tables(last)
        has_one_source = setting == "same" and not self._predicting
        if has_one_source and not peers.program().agree("a dataset's look-up tables", tables):
            return self._read_by_chief
        lookups.agree("The input pipeline", tables)
        if self._predicting:
            self.is_identical = is_arrays and comparison.of(last).relation is Relation.ALIGNED
            return self._sliced if self.is_identical else self._each_its_own
        has_shard = any(stage.kind == "shard" for stage in last.walk())
        if setting == "own" and not all(peers.program().exchange("a dataset's shard", has_shard)):
            return self._own_in_turns
        key = self._share_salts()
        found = comparison.of(last)
        if found.cause == comparison.SHUFFLED_SHARD and setting != "same":
            raise Error(found.cause)
        if setting == "own":
            return self._own_in_turns
        self.is_identical = found.is_built_alike
        if found.relation <= Relation.DRAWN and is_arrays:
            return self._sliced
        if found.relation <= Relation.DRAWN:
            return self._as_parts if self._take_part(key) else self._compared
        if found.relation is Relation.REORDERED or setting == "same":
            return self._read_by_chief
        if found.relation is Relation.SEPARATE:
            _warn(self._group, _OWN_FILES % found.file if found.file else _OWN_DATA)
            return self._in_turns
        if found.relation is Relation.UNCLEAR:
            raise comparison.refusal(found.cause)
        if len(set(self._counts) - {None}) > 1:
            raise comparison.refusal(f"they have other numbers of batches, and {found.cause}")
        self._doubt = found.cause
        return self._compared

    def _stays_distributed(self) -> bool:
        """For a strategy's dataset. If TensorFlow would divide it wrongly, read what it was given.

        TensorFlow takes for granted that all workers have the same examples in the same order.
        """
        given = datasets.undistributed(self.dataset)
        if given is None:
            return True
        last, workers = stages.of(given), peers.program()
        is_cut = datasets.is_auto_sharded(self.dataset) and not self._predicting
        is_own = self._group.settings.worker_data == "own"
        if is_cut and (is_own or comparison.of(last).relation is not Relation.ALIGNED):
            count = int(given.cardinality())
            self._counts = workers.exchange("the start of a dataset", count if count >= 0 else None)
            self.dataset = given
            return False
        lookups.agree("The input pipeline", _tables(last))
        return True

    def _take_part(self, key: Key | None) -> bool:
        """Read only this worker's part from now on, if the dataset can give that."""
        part = builders.for_worker(self.dataset, self._group.worker, self._group.workers, key)
        length = None if part is None else int(part.cardinality())
        lengths = peers.program().exchange("a worker's part of a dataset", length)
        if None in lengths:
            return False
        self.dataset, self._counts = part, [n if n >= 0 else None for n in lengths]
        return True

    def _share_salts(self) -> Key | None:
        """Make unseeded `tfmulti.dataset`s shuffle as the chief's do. Returns the first key."""
        shuffled = [builder for builder in builders.within(self.dataset) if builder.order]
        own = [builder.plan.key for builder in shuffled]
        keys = [Key(*fields) for fields in peers.from_chief(self._group, "a dataset's seeds", own)]
        for order, key in zip(builders.orders(self.dataset), keys, strict=False):
            order.salt = key.salt
        return keys[0] if keys else None

    def _sliced(self, read: Callable[[], Iterator[Batch]], template: Batch) -> Iterator[Batch]:
        """Equal arrays in one order need no message between the workers."""
        return (batch.for_worker(self._group) for batch in read())

    def _compared(self, read: Callable[[], Iterator[Batch]], template: Batch) -> Iterator[Batch]:
        """All read, and as long as their batches are equal nothing is sent."""
        source = read()
        for number, (batch, seen) in enumerate(_rounds(source, _fingerprint), 1):
            if batch and peers.are_equal(seen):
                yield batch.for_worker(self._group)
                continue
            if self._doubt:
                raise self._refusal(number)
            self._distribute = self._read_by_chief  # it is one source, drawn in other ways
            rest = itertools.chain([batch] if batch else [], source)
            yield from self._read_by_chief(functools.partial(iter, rest), template)
            return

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

    def _own_in_turns(
        self, read: Callable[[], Iterator[Batch]], template: Batch
    ) -> Iterator[Batch]:
        """The same for data that the user says is each worker's own."""
        return self._in_turns(functools.partial(self._expected_to_differ, read), template)

    def _expected_to_differ(self, read: Callable[[], Iterator[Batch]]) -> Iterator[Batch]:
        source = read()
        first = list(itertools.islice(source, 1))
        if peers.feed().agree(_NEXT, list(map(_fingerprint, first))) and first:
            _warn(self._group, _EQUAL_PARTS)
        return itertools.chain(first, source)

    def _each_its_own(
        self, read: Callable[[], Iterator[Batch]], template: Batch
    ) -> Iterator[Batch | Turns]:
        for batch, seen in _rounds(read(), _fingerprint):
            yield _to_predict(self._group, peers.feed(), batch, template, seen)

    def _as_parts(self, read: Callable[[], Iterator[Batch]], template: Batch) -> Iterator[Batch]:
        """The workers' batches side by side are one global batch."""
        like, padding = template, datasets.padding_values(self.dataset)
        for batch, seen in _rounds(read(), parts.shapes):
            like = batch or like
            whole = parts.side_by_side(self._group, peers.feed(), like, seen, None, padding)
            yield dataclasses.replace(whole, varies=True)

    def _as_distributed(
        self, read: Callable[[], Iterator[Batch]], template: Batch
    ) -> Iterator[Batch]:
        """The same for the parts that a strategy's dataset gives."""
        return self._as_parts(functools.partial(self._expected_to_differ, read), template)


def _tables(last: stages.DatasetStage) -> list[str]:
    return lookups.in_functions(function for stage in last.walk() for function in stage.functions)


def all_gather(group: Group, batch: Batch, chosen: Sequence[bool] | None = None) -> list[Tensor]:
    """The global batch's tensors, on every worker. Those not `chosen` stay this worker's part."""
    tensors = batch.concatenated()
    places = [i for i, each in enumerate(chosen or batch.divided) if each]
    if group.workers > 1 and places:
        gathered = parts.joined(peers.program(), [tensors[i] for i in places], range(group.workers))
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
    if batch and peers.are_equal(seen):
        return batch.for_worker(group)
    owners = [owner for owner, each in enumerate(seen) if each]
    turns = [_scatter(owner, group, workers, batch or template, seen[owner]) for owner in owners]
    return Turns(turns, owners.index(group.worker) if batch else None)


@functools.cache
def _warn(group: Group, message: str) -> None:
    if not group.worker:
        logger.warning("%s", message)
