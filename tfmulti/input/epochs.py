"""The data of one `fit`, `evaluate` or `predict` call, epoch after epoch."""

import dataclasses
import itertools
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import keras
import tensorflow as tf

from tfmulti.aliases import Nest
from tfmulti.compat import epochs as compat
from tfmulti.compat import keras_models
from tfmulti.data import builders
from tfmulti.data.maps.offload import Memory
from tfmulti.devices import keras_layouts, model_state
from tfmulti.devices.group import HOST, Group
from tfmulti.input import arrays, distribution, offloading, replay, starvation, validation
from tfmulti.input.batches import Batch, Transform
from tfmulti.input.dataset_passes import Pass, Passes
from tfmulti.input.distribution import Distributor
from tfmulti.input.feed import Feed
from tfmulti.input.position import Position
from tfmulti.log import logger


@dataclasses.dataclass(frozen=True)
class _TrainingData:
    """The data of a model's latest `fit`. The reference is weak, so it ends with that call."""

    epochs: "weakref.ref[Epochs]"


def of_training(model: keras.Model) -> "Epochs | None":
    """The training data of the model's running `fit`."""
    found = model_state.of(model).find(_TrainingData)
    return found.epochs() if found else None


class Resumer(Protocol):
    """Who is told how resuming goes."""

    def replayed(self) -> None:
        """A step's batches were read again."""

    def arrived(self, step: int, sample: Callable[[], "Batch | Nest"]) -> None:
        """So many steps are done. `sample` gives some `Batch` of the data, or the spec of one."""


class Epochs(compat.EpochCounter):
    """Keras's epoch iterator, built from the arguments that Keras gives its own."""

    def __init__(self, group: Group, model: keras.Model, **arguments: Any) -> None:
        training = "class_weight" in arguments  # only `fit` passes it, for its training data
        self._group = group
        self._begun = self._step = 0  # epochs, and batches of the last of them
        self._resuming: tuple[Position, Resumer] | None = None
        self._peeks = True
        self._redraws = False  # a replay must run the maps, to move their seeds on
        self._opened: compat.PassIterator | None = None
        if training:
            model_state.of(model).put(_TrainingData(weakref.ref(self)))
        self._is_dataset = isinstance(arguments["x"], tf.data.Dataset)
        self._given, maps = arguments["x"], None
        if self._is_dataset:
            memory = model_state.of(model).part(Memory)
            arguments["x"], maps = offloading.split(
                group, self._given, memory, eager=model.run_eagerly
            )
        self._maps = maps
        transform: Transform | None = maps
        self.builders = builders.within(arguments["x"])
        if (fitted := of_training(model)) and fitted is not self and not group.worker:
            builders.warn_of_overlap(fitted.builders, self.builders)
        is_distributed = isinstance(arguments["x"], tf.distribute.DistributedDataset)
        if (transform or is_distributed) and arguments.get("class_weight"):
            weights = arguments.pop("class_weight").items()
            transform = _ThenWeigh(transform, tuple((k, float(v)) for k, v in weights))
        with tf.device(HOST):
            super().__init__(**arguments)
            self._given_as = compat.given_as(self)
            in_memory, shuffle = None, arguments["shuffle"]
            if compat.holds_arrays(self) and (shuffle or training):
                origin = arrays.origin(group, model) if shuffle else None
                in_memory = arrays.Arrays(*compat.arrays(self), shuffle, origin)
            self._dataset = in_memory.batches() if in_memory else self.data_adapter.get_tf_dataset()
        count = self.data_adapter.num_batches
        distributor = None
        if group.workers > 1:
            distributor = Distributor(
                group,
                self._dataset,
                count,
                given_as=self._given_as,
                predicting="y" not in arguments,
                maps=maps,
                in_steps=bool(self.steps_per_epoch),
            )
            self._dataset = distributor.dataset
            compat.recount(self, lambda: distributor.count, self._peek)
        timer = starvation.of(group, model, self._given) if training else None
        length = self.data_adapter.num_batches if compat.holds_arrays(self) else None
        xla = bool(group.jit_compile(model.jit_compile)) and keras_models.supports_xla(model)
        self._feed = Feed(group, self._dataset, transform, timer, distributor, length, xla)
        self._feed.keeps_whole = any(map(keras_layouts.is_on_mesh, model.weights))
        # On one device Keras is fastest when it can fetch inside its own graph.
        in_graph = self.steps_per_execution > 1 or not compat.FETCHES_EAGERLY
        timed = training and not in_graph
        leave_to_keras = group.replicas == 1 and not timed and not transform
        feed = None if leave_to_keras and not (training and model.run_eagerly) else self._feed
        self.passes = Passes(group, self._dataset, feed, distributor, in_memory, count)
        self._distributor = distributor
        if training and (held_out := validation.arguments(model)):
            early = Epochs(group, model, **held_out)
            early.compare_first_batch()
            compat.validate_with(model, early)

    def compare_first_batch(self) -> None:
        """Refuse now if the workers' first batches would be refused."""
        if not self._distributor or not self._distributor.is_in_doubt:
            return
        if self._given_as == "items":  # a pass cannot start before Keras has begun its epoch
            self._distributor.check(validation.first_item(self._given))
        else:
            self._peek()

    @property
    def seeds(self) -> list[tf.Variable]:
        """Those of the maps that run in the step."""
        return self._maps.seeds if self._maps else []

    @property
    def _moved(self) -> int:
        return len(self._maps.chain) if self._maps else 0

    def expect_backups(self) -> None:
        """From now on `count_step` is called after each step, and `position` at any time."""
        self.passes.is_backed_up = True

    def count_step(self) -> None:
        self._step += self.steps_per_execution
        self.passes.count(self.steps_per_execution)

    def position(self, *, within_epoch: bool) -> Position:
        """What `resume` takes."""
        step = self._step if within_epoch else 0
        finished = self._begun - 1 if within_epoch else self._begun
        if self._resuming:  # no epoch was left to run
            return self._resuming[0]
        position = self.passes.position(finished, step, goes_on=compat.carries_on(self))
        return dataclasses.replace(position, moved=self._moved)

    def resume(self, position: Position, resumer: Resumer, *, has_seeds: bool) -> None:
        """Start where a run that had reached `position` would go on.

        Unless the backup `has_seeds` for the maps, that run had left them on the host.
        """
        now = self.passes.position(0, 0, goes_on=False)
        position, warning = position.for_run(dataclasses.replace(now, moved=self._moved))
        self._redraws = bool(self._maps and self._maps.generators) and not has_seeds
        if warning:
            self._tell(logging.WARNING, warning)
        self.passes.take_seeds(position)
        self._resuming = position, resumer

    def epoch(self) -> Iterator[compat.Step]:
        self._begun, self._step = self._begun + 1, 0
        if not self._resuming:
            return self.steps()
        (position, resumer), self._resuming = self._resuming, None
        self._begun, self._step = position.finished + 1, position.step
        timer, self._feed.meter = self._feed.meter, None  # with no steps, all time is waiting
        if not self._redraws and self.passes.can_enter(position):
            steps = self._seek(position)
        else:
            each = self._run_maps if self._redraws else None
            steps = replay.up_to(position, self._group, self, self.passes, resumer.replayed, each)
        self.passes.count(0)
        last = self.passes.last
        first = list(itertools.islice(steps, 1))
        iterator = first[0][-1] if first else None

        def sample() -> "Batch | Nest":
            upcoming = iterator.peek() if isinstance(iterator, Pass) else None
            return upcoming or last or self.passes.sample()

        resumer.arrived(position.step, sample)
        self._feed.meter = timer
        return itertools.chain(first, steps)

    def _run_maps(self, batch: Batch) -> None:
        assert self._maps
        self._maps(batch.form.fill(distribution.all_gather(self._group, batch)))

    def _seek(self, position: Position) -> Iterator[compat.Step]:
        """The remaining steps of the epoch, from a pass that starts at the first of them."""
        if position.read and not self.passes.seeks_unread:
            self._tell(
                logging.INFO,
                "To find its place, the dataset reads the start of this pass again. It parses "
                "those examples only if it has a cache to fill.",
            )
        self._peeks = False
        self.passes.seek(position)
        self._opened = self.passes.start()
        if position.read > position.step:
            compat.carry_on(self, self.start_pass(spare=False), position.read - position.step)
        steps = self.steps()
        for _ in itertools.islice(steps, position.step // self.steps_per_execution):
            pass
        return steps

    def _tell(self, level: int, message: str) -> None:
        if not self._group.worker:
            logger.log(level, "%s", message)

    def _peek(self) -> None:
        """Start the first pass early, for the workers to compare their first batches."""
        if self._peeks and not self._opened:
            self._opened = self.passes.start()
            if isinstance(self._opened, Pass):
                self._opened.peek()

    def start_pass(self, *, spare: bool) -> compat.PassIterator:
        opened, self._opened = self._opened, None
        if opened:
            return opened
        if spare:
            return self.passes.start_spare() if self._is_dataset else iter(())
        return self.passes.start()


@dataclasses.dataclass(frozen=True)
class _ThenWeigh:
    """Any on-device map and then `class_weight`. Equal ones share a trace."""

    transform: Transform | None
    weights: tuple[tuple[int, float], ...]

    def __call__(self, element: Nest) -> Nest:
        element = self.transform(element) if self.transform else element
        return compat.weigh_classes(dict(self.weights))(*element)
