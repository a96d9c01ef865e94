"""`tfmulti.Monitor`."""

import statistics
from typing import Any

import keras
import tensorflow as tf

from tfmulti import tables
from tfmulti.compat import callbacks, parts
from tfmulti.devices import group as groups
from tfmulti.diagnosis import timings
from tfmulti.diagnosis.gauges import Gauges
from tfmulti.diagnosis.tap import Tap, Totals
from tfmulti.diagnosis.verdict import COMPUTING, Report
from tfmulti.hardware import survey
from tfmulti.hardware.cards import GIB, Card
from tfmulti.hardware.cluster import is_chief
from tfmulti.log import logger

_ENOUGH_READINGS = 6  # for the cards' load to tell compute from overhead


class Monitor(keras.callbacks.Callback):
    """Measures a `fit`, and ends it with a verdict on what limits its speed.

    Each epoch's logs gain `examples_per_second` and `input_wait`, and for each card `gpu0_load`
    (a fraction) and `gpu0_memory` (GiB).

    Attributes:
        report: The last finished `fit`, or None. Its `bottleneck` is "input", "compute",
            "communication" or "overhead", and its `advice` says what to change.
    """

    def __init__(self, *, verbose: bool = True) -> None:
        """With `verbose=False` the report is kept and not shown."""
        super().__init__()
        self.report: Report | None = None
        self._verbose = verbose
        self._gauges = Gauges(())

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        callbacks.move_to_front(self)

    def on_train_begin(self, logs: Any = None) -> None:
        self.report = None
        self._tap = Tap(self.model)
        self._run = {True: Totals(), False: Totals()}  # by whether the steps were steady
        self._gauges.close()
        self._gauges = Gauges(_cards(self.model))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = {True: Totals(), False: Totals()}
        self._tap.new_epoch()
        self._gauges.thin()
        self._gauges.postpone()
        self._first_reading = len(self._gauges.readings)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._tap.begin()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        call, steady = self._tap.end()
        self._epoch[steady].add(call)
        if steady:
            self._gauges.read()
        else:
            self._gauges.postpone()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for steady, totals in self._epoch.items():
            self._run[steady].add(totals)
        self._gauges.read(now=len(self._gauges.readings) == self._first_reading)
        if logs is None:
            return
        totals = _best(self._epoch)
        logs.update(examples_per_second=totals.examples_per_second, input_wait=totals.input_wait)
        for card in self._gauges.use(self._first_reading):
            if card.load is not None:
                logs[f"gpu{card.index}_load"] = card.load
            if card.memory is not None:
                logs[f"gpu{card.index}_memory"] = card.memory / GIB

    def on_train_end(self, logs: Any = None) -> None:
        self._gauges.close()
        if (totals := _best(self._run)).batches:
            self.report = _report(self.model, totals, self._tap, self._gauges)
            if self._verbose and is_chief() and not tables.display(self.report):
                logger.info("%s", self.report)
        del self._tap  # it holds a batch


def _best(totals: dict[bool, Totals]) -> Totals:
    return totals[bool(totals[True].batches)]


def _cards(model: keras.Model) -> list[Card]:
    group = groups.latest() if hasattr(model, "split_plan") else groups.owner(model)
    if group:
        return [c for c in survey.read_cards()[0] if c.uuid in group.uuids] if group.uuids else []
    # The idle ones too, since they answer "why is only one card working?".
    visible = {int(gpu.name.rpartition(":")[2]) for gpu in tf.config.get_visible_devices("GPU")}
    cards = survey.survey().cards if visible else ()
    return [card for card in cards if card.ordinal in visible and card.uuid]


def _report(model: keras.Model, totals: Totals, tap: Tap, gauges: Gauges) -> Report:
    group, plan = groups.owner(model), getattr(model, "split_plan", None)
    scope, own = group or groups.latest(), parts.own_strategy(model)
    names = group.devices if group else [stage.device for stage in plan.stages] if plan else []
    devices = group.replicas if group else len(names) or (own.num_replicas_in_sync if own else 1)
    on_cpu = any("CPU" in name for name in names)
    shared = len(names) > 1 and (on_cpu or (scope is not None and len(scope.uuids) == 1))
    offered = scope.replicas if scope else len(tf.config.get_visible_devices("GPU"))

    working = max(totals.stepping - totals.waited, 0.0) / totals.seconds
    # The parts are timed at their fastest, so they are set against a quick step.
    step = sorted(tap.busy)[len(tap.busy) // 10] if tap.busy else totals.stepping / totals.batches
    cards = gauges.use()
    loads = sorted((card.load for card in cards if card.load is not None), reverse=True)[:devices]
    talking = 0.0
    if group and group.replicas > 1 and group.workers == 1:
        try:
            talking = min(timings.communication(group, model) / step, 1.0)
        except tf.errors.ResourceExhaustedError:
            logger.warning("The devices have no memory left to time their communication in.")
    if loads and len(gauges.readings) >= _ENOUGH_READINGS and not (group and group.workers > 1):
        # A card counts as loaded while it sums, and a split's stages take turns.
        load = sum(loads) if plan else statistics.fmean(loads)
        computing = load / max(working, 1e-9) - talking
    else:
        sharers = len(names) if shared and group else 1
        rows = -(-tap.rows * sharers // (group.replicas if group else 1))
        fixed = timings.dispatch(model, len(names) or 1)
        timed = timings.passes(model, tap.sample, rows)
        computing = (timed[1] - timed[0]) / step if timed else 1 - talking - fixed / step
        if shared and 4 * talking > fixed / step and computing < COMPUTING:
            # On one processor the copies are also updated in turn, and all but one are extra.
            talking += max(1 - talking - computing - fixed / step, 0.0) * (1 - 1 / devices)
        if timed and group and group.workers > 1:
            # A reduction needs every worker, and not all may have a monitor. So it is the rest.
            talking = max(1 - (timed[1] + fixed) / step, 0.0)
    computing = min(max(computing, 0.0), 1 - talking)
    return Report(
        examples_per_second=totals.examples_per_second,
        input_wait=totals.input_wait,
        compute=computing * working,
        communication=talking * working,
        overhead=max(1 - totals.input_wait - (computing + talking) * working, 0.0),
        callbacks=totals.between / totals.seconds,
        steps=int(totals.batches),
        batch_size=tap.rows,
        devices=devices,
        shared=shared,
        split=plan is not None,
        idle_devices=0 if names or own else max(offered - 1, 0),
        cards=cards,
    )
