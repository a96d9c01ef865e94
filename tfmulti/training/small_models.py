"""Run a step on one device if it is too small to gain from several.

Under `tfmulti.init` every model of the process is mirrored, also those that nobody would put in a
scope. The choice rests on counted work, so that a seeded program repeats its result.
"""

import dataclasses
import functools
import time
import weakref
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from tfmulti.aliases import Function, Nest, Tensor
from tfmulti.compat.graph import tracing
from tfmulti.compat.state import lazy_sync
from tfmulti.devices import mirroring, model_state, slices
from tfmulti.devices.group import Group
from tfmulti.input import batches
from tfmulti.input.batches import Batch
from tfmulti.input.epochs import Epochs
from tfmulti.log import logger
from tfmulti.partition.summary import Summary
from tfmulti.training.program import Program

# A step whose sizes depend on the data may have far more work than was counted. It is split after
# this many steps in a row that each took this long.
_LONG_STEPS, _LONG_SECONDS = 10, 0.1


@dataclasses.dataclass(frozen=True)
class Machine:
    """Round figures for a kind of device."""

    work: float  # multiplications a second
    bandwidth: float  # bytes a second in an all-reduce
    latency: float  # seconds for a collective, and as many for starting the step on all devices

    def gain(self, summary: Summary, devices: int) -> float:
        """The seconds that splitting saves in one step. Negative if it costs more than that."""
        saved = summary.split_work / self.work * (1 - 1 / devices)
        return saved - (1 + summary.collectives) * self.latency - summary.reduced / self.bandwidth


# Slow kernels and a fast interconnect favour splitting. A step that loses even there is not split.
FAVOURABLE = Machine(work=2.5e11, bandwidth=1e11, latency=2.5e-4)
TYPICAL = Machine(work=4e12, bandwidth=1e10, latency=2.5e-4)
CPU = Machine(work=2e10, bandwidth=1e10, latency=2.5e-4)


@dataclasses.dataclass
class Choice:
    """Where a model of `init` trains."""

    is_whole: bool = False  # its training step runs on one device
    is_told: bool = False  # the user has been told that it is small
    # The data of its running loops, by the kind of step.
    data: weakref.WeakValueDictionary[str, Epochs] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )


def _choice(model: keras.Model) -> Choice | None:
    return model_state.of(model).find(Choice)


def allow(group: Group, model: keras.Model) -> None:
    """Let `model` run on one device, unless that would change its result or might not fit."""
    asked = group.settings
    is_usual = asked.sync_batch_norm and asked.shard == "none" and asked.xla is not True
    if is_usual and group.workers == 1:
        model_state.of(model).put(Choice())


def forbid(model: keras.Model) -> None:
    """Split `model`'s steps whatever their size, from their next trace on."""
    model_state.of(model).remove(Choice)


def is_allowed(model: keras.Model) -> bool:
    """Whether `model`'s steps may run on one device."""
    return _choice(model) is not None


def note_data(model: keras.Model, kind: str, data: Epochs) -> None:
    """A step that runs on one device tells `data` not to send its batches to all."""
    if choice := _choice(model):
        choice.data[kind] = data


def trains_whole(model: keras.Model) -> bool:
    """Whether the model's last training step ran on one device because it is small."""
    choice = _choice(model)
    return choice is not None and choice.is_whole


def _is_worth_splitting(group: Group, summary: Summary, examples: int) -> bool:
    machine = FAVOURABLE if group.has_gpus else CPU
    return examples >= group.replicas and machine.gain(summary, group.replicas) > 0


class SplitIfLarge(Program):
    """A `Program` that runs its trace as it is, until a batch comes that is worth splitting."""

    def __init__(
        self,
        model: keras.Model,
        kind: str,
        group: Group,
        function: Callable[[Nest], Nest],
        name: str,
        *,
        eager: bool,
        compiled: bool,
    ) -> None:
        super().__init__(group, function, name, eager=eager, compiled=compiled)
        self._model = weakref.ref(model)
        self._kind = kind
        self._splits = self._eager
        self._long_steps = 0
        self._whole: dict[
            int, Callable[[list[Tensor]], Nest]
        ] = {}  # by the id of a trace's function

    def __call__(self, batch: Batch) -> Nest:
        if self._splits or tf.config.functions_run_eagerly():
            return super().__call__(batch)
        call = self._prepare(batch)[0]
        summary = call.partitioned.summary
        gains = _is_worth_splitting(self._group, summary, batch.total)
        self._splits = gains or self._long_steps >= _LONG_STEPS
        if (model := self._model()) is not None and (choice := _choice(model)):
            if (data := choice.data.get(self._kind)) is not None:
                data.keep_whole(not self._splits)
            if self._kind == "train":
                self._announce(model, choice, summary, batch.total)
        if self._splits:
            return super().__call__(batch)
        if batch.transform:  # XLA compiles all of an unsplit trace, and must not get the maps
            with tf.device(self._group.devices[0]):
                batch = batches.of(batch.transform(batch.form.fill(_concatenated(batch))))
            call = self._prepare(batch)[0]
        began = time.perf_counter()
        try:
            with tf.device(self._group.devices[0]):
                return self._unsplit(call.trace.function, call.trace.specs)(_concatenated(batch))
        finally:
            mirroring.equalize(lazy_sync.fall_behind(call.trace.mirrored))
            is_long = time.perf_counter() - began > _LONG_SECONDS
            self._long_steps = (self._long_steps + 1) * is_long

    def _unsplit(
        self, function: Function, specs: Sequence[tf.TypeSpec]
    ) -> Callable[[list[Tensor]], Nest]:
        if id(function) not in self._whole:
            if self._compiled:
                # Not a lambda, since TensorFlow would count all models' traces as its retraces.
                whole = functools.partial(_call_with_list, function)
                compiled = tf.function(whole, [list(specs)], jit_compile=True, autograph=False)
                self._whole[id(function)] = compiled
            else:
                call = tracing.Call(function)
                self._whole[id(function)] = lambda ts: call(tf.nest.flatten(ts, True))
        return self._whole[id(function)]

    def _announce(
        self, model: keras.Model, choice: Choice, summary: Summary, examples: int
    ) -> None:
        """Record where the model trains, and log that when it is news."""
        devices = self._group.replicas
        was_whole, choice.is_whole = choice.is_whole, not self._splits
        if choice.is_whole:
            if not choice.is_told:
                choice.is_told = True
                logger.info(
                    "%s is too small to gain from %d devices at a batch of %d. One device is "
                    "faster, so it trains on one. Raise the batch size, or build it inside "
                    "`with tfmulti.scope():` to use them all.",
                    model.name,
                    devices,
                    examples,
                )
        elif was_whole:
            logger.info("%s now trains on all %d devices.", model.name, devices)
        elif self._group.has_gpus and not choice.is_told and TYPICAL.gain(summary, devices) < 0:
            choice.is_told = True
            logger.info(
                "%s has little work for %d devices at a batch of %d, so one device may be faster. "
                "`tfmulti bench` measures it.",
                model.name,
                devices,
                examples,
            )


def _call_with_list(function: Function, tensors: list[Tensor]) -> Nest:
    return function(*tensors)


def _concatenated(batch: Batch) -> list[Tensor]:
    if len(batch.parts) == 1:
        return list(batch.parts[0])
    columns = zip(zip(*batch.parts, strict=True), batch.divided, strict=True)
    return [slices.concat(column) if divided else column[0] for column, divided in columns]
