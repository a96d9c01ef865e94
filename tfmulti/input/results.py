"""The results of `Step.over`, whose place in the data a `tf.train.Checkpoint` can hold."""

import dataclasses
import itertools
import json
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tfmulti.aliases import Nest
from tfmulti.compat import datasets, iterators
from tfmulti.data import builders
from tfmulti.data.order import Order
from tfmulti.devices.group import HOST
from tfmulti.hardware.clusters.cluster import is_chief
from tfmulti.input.distribution import Distributor
from tfmulti.log import logger
from tfmulti.multiworker import peers

Element = TypeVar("Element")


@dataclasses.dataclass
class _PassPosition:
    """Checkpoints store the fields under these names. None depends on the number of devices."""

    read: int = 0  # global batches of this pass
    earlier: Sequence[int] = ()  # that each earlier pass over the same dataset has read
    orders: Sequence[Any] = ()  # of each shuffled `tfmulti.dataset`, at the start of this pass
    length: int | None = None  # as `cardinality` gives it
    seeds: Sequence[Sequence[int]] = ()  # of each `Dataset.shuffle`
    workers: int | None = None  # if another number of them would get other batches


@dataclasses.dataclass
class _History:
    """The passes that steps have begun over one dataset. Each has moved its shuffles on."""

    passes: list[_PassPosition] = dataclasses.field(default_factory=list)
    orders: Sequence[Order] = ()


_histories: weakref.WeakKeyDictionary[tf.data.Dataset, _History] = weakref.WeakKeyDictionary()


class Reading:
    """One pass of `Step.over` through a dataset, from its start or from a checkpoint's place."""

    def __init__(self, dataset: tf.data.Dataset, restored: _PassPosition | None = None) -> None:
        self._history, self._restored = _histories.setdefault(dataset, _History()), restored
        self._describe: Callable[[], _PassPosition] | None = None

    def place(self) -> _PassPosition:
        if self._describe:
            return self._describe()
        earlier = [earlier_pass.read for earlier_pass in self._history.passes]
        return self._restored or _PassPosition(
            0, earlier, [o.state() for o in self._history.orders]
        )

    def batches(
        self,
        source: tf.data.Dataset,
        read: Callable[[tf.data.Dataset], Iterator[Element]],
        shared: Distributor | None = None,
    ) -> Iterator[Element]:
        """What is left of `read(source)`. With several workers, `shared` has divided `source`."""
        own = shared.dataset if shared else source
        passes = self._history.passes
        shuffles = [node for node in datasets.walk(own) if datasets.kind(node) == "shuffle"]
        seeds = [datasets.shuffle_seeds(node) for node in shuffles]
        now = _PassPosition(length=int(source.cardinality()), seeds=seeds)
        now.workers = peers.program().count if shared and shared.depends_on_workers else None
        builder = builders.seekable(own) if not shared or shared.is_identical else None
        orders = self._history.orders = builders.orders(own)
        if self._restored:
            now.read = _entry(self._restored, now, len(passes))
            missed = self._restored.earlier[len(passes) :]
            passes += [_PassPosition(count) for count in missed]
            if not builder:
                _replay(own, missed)
            for order, state in zip(orders, self._restored.orders, strict=False):
                order.resume(state)
        number, drawn = len(passes), [len(order.drawn) for order in orders]
        passes.append(now)

        def describe() -> _PassPosition:
            states = [order.state(first) for order, first in zip(orders, drawn, strict=True)]
            earlier = [earlier_pass.read for earlier_pass in passes[:number]]
            return dataclasses.replace(now, earlier=earlier, orders=states)

        self._describe = describe
        if builder and now.read:
            with tf.device(HOST):
                batches = read(builders.rest(own, builder, now.read))
        else:
            if now.read and is_chief():
                logger.info("Replaying %d batches of the input, without training.", now.read)
            batches = itertools.islice(read(own), now.read, None)
        for batch in batches:
            now.read += 1
            yield batch


def _entry(saved: _PassPosition, now: _PassPosition, passes: int) -> int:
    """The batches to skip, with a warning if they are not those that were trained on."""
    if not saved.read:
        return 0
    inexact = "This pass over the data may repeat some examples and miss others, because"
    warning = None
    if saved.length != now.length:
        warning = "The number of batches has changed since the checkpoint, so this pass restarts."
    elif saved.workers != now.workers:
        warning = f"{inexact} another number of workers now divides it differently."
    elif [0, 0] in now.seeds:
        warning = f"{inexact} its shuffle has no seed. Pass one, or use tfmulti.dataset."
    elif saved.seeds != now.seeds:
        warning = f"{inexact} the seed of its shuffle, or TensorFlow's global one, has changed."
    elif now.seeds and passes > len(saved.earlier):
        warning = f"{inexact} its shuffle has moved on. Make the dataset anew before the restore."
    if warning and is_chief():
        logger.warning("%s", warning)
    return saved.read if saved.length == now.length else 0


def _replay(dataset: tf.data.Dataset, counts: Sequence[int]) -> None:
    """Leave the pipeline as passes of so many batches did."""
    is_separate = bool(counts) and iterators.traits(dataset).has_separate_passes
    for count in counts:
        with tf.device(HOST):
            # One more reaches the end of a pass, which completes a cache.
            for _ in itertools.islice(dataset, 1 if is_separate else count + 1):
                pass


class Results(tf.train.experimental.PythonState):
    """What `Step.over` returns: an iterator whose place a `tf.train.Checkpoint` can hold."""

    def __init__(
        self, dataset: tf.data.Dataset, run: Callable[[Reading], Generator[Nest, None, None]]
    ) -> None:
        self._dataset, self._run = dataset, run
        self._reading = Reading(dataset)
        self._results = run(self._reading)

    def __iter__(self) -> "Results":
        return self

    def __next__(self) -> Nest:
        return next(self._results)

    def close(self) -> None:
        """Stop reading ahead."""
        self._results.close()

    def serialize(self) -> str:
        return json.dumps(dataclasses.asdict(self._reading.place()))

    def deserialize(self, string_value: bytes) -> None:
        self.close()
        self._reading = Reading(self._dataset, _PassPosition(**json.loads(string_value)))
        self._results = self._run(self._reading)
