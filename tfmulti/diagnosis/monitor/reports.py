"""Make a monitor's report: divide the time in steps into compute, communication and fixed cost."""

import dataclasses
import statistics
from collections.abc import Sequence

import keras
import tensorflow as tf

from tfmulti.aliases import Function
from tfmulti.compat import keras_models
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.diagnosis.monitor import costs
from tfmulti.diagnosis.monitor.advice import Setup
from tfmulti.diagnosis.monitor.gpu_usage import Gauges
from tfmulti.diagnosis.monitor.time_spent import Laps, Spent
from tfmulti.diagnosis.monitor.verdict import Report
from tfmulti.hardware import survey
from tfmulti.hardware.gpus import Gpu
from tfmulti.model_parallel import keeper

_ENOUGH_READINGS = 6  # for the GPUs' load to tell compute from overhead


@dataclasses.dataclass(frozen=True)
class Venue:
    """Where the steps ran."""

    group: Group | None  # the scope that chose the devices
    names: Sequence[str]  # of those that this worker's steps used
    devices: int
    is_split: bool = False
    is_placed: bool = True  # by a scope, a split or a strategy

    @classmethod
    def of_group(cls, group: Group | None) -> "Venue":
        if group is None:
            return cls(None, (), 1, is_placed=False)
        return cls(group, group.devices, group.replicas)

    @classmethod
    def of_model(cls, model: keras.Model) -> "Venue":
        group, plan = groups.owner(model), getattr(model, "split_plan", None)
        if group and model.run_eagerly:
            return cls(group, group.devices[:1], 1)
        if not group and plan:
            names = [stage.device for stage in plan.stages]
            return cls(keeper.group_of(model), names, len(names), is_split=True)
        if not group and (own := keras_models.own_strategy(model)):
            return cls(None, (), own.num_replicas_in_sync)
        return cls.of_group(group)

    @property
    def is_mirrored(self) -> bool:
        """Whether each of `names` has a copy of the model."""
        return self.group is not None and not self.is_split

    @property
    def on_gpus(self) -> bool:
        return "GPU" in self.names[0] if self.names else bool(tf.config.get_visible_devices("GPU"))

    @property
    def is_shared(self) -> bool:
        one_gpu = self.group is not None and len(self.group.uuids) == 1
        return len(self.names) > 1 and (not self.on_gpus or one_gpu)

    @property
    def idle_devices(self) -> int:
        scope = groups.latest()
        offered = scope.replicas if scope else len(tf.config.get_visible_devices("GPU"))
        return 0 if self.is_placed else max(offered - 1, 0)


@dataclasses.dataclass(frozen=True)
class Steps:
    """The steps that were measured."""

    venue: Venue
    setup: Setup
    laps: Laps
    batch_size: int
    traces: Sequence[Function]
    traffic: float  # the seconds that one step communicates


def gpus_of(group: Group | None) -> list[Gpu]:
    """Those whose load the monitor reads."""
    if group:
        known = survey.read_gpus()[0] if group.uuids else ()
        return [gpu for gpu in known if gpu.uuid in group.uuids]
    # The idle ones too, since they answer "why is only one GPU working?".
    visible = {int(gpu.name.rpartition(":")[2]) for gpu in tf.config.get_visible_devices("GPU")}
    gpus = survey.survey().gpus if visible else ()
    return [gpu for gpu in gpus if gpu.ordinal in visible and gpu.uuid]


def report(steps: Steps, gauges: Gauges, spent: Spent) -> Report:
    venue, totals = steps.venue, steps.laps.usual
    computing, talking = _divide(steps, gauges)
    whole = spent.lasting or 1.0
    waiting, working = spent.waiting / whole, spent.working / whole
    shard = venue.group.settings.shard if venue.group else "none"
    return Report(
        examples_per_second=totals.examples_per_second,
        input_wait=waiting,
        compute=computing * working,
        communication=talking * working,
        overhead=max(1 - waiting - (computing + talking) * working, 0.0),
        callbacks=spent.callbacks / whole,
        steps=int(totals.batches),
        batch_size=steps.batch_size,
        devices=venue.devices,
        shared=venue.is_shared,
        split=venue.is_split,
        idle_devices=venue.idle_devices,
        cards=gauges.use(),
        validation=spent.validation / whole,
        checkpoints=spent.checkpoints / whole,
        between_epochs=spent.between_epochs / whole,
        slowest_callback=spent.slowest_callback,
        seconds=spent.lasting + spent.startup,
        startup_seconds=spent.startup,
        _setup=dataclasses.replace(steps.setup, on_gpus=venue.on_gpus, shard=shard),
    )


def _divide(steps: Steps, gauges: Gauges) -> tuple[float, float]:
    """The fractions of a step that are compute and communication."""
    venue, totals = steps.venue, steps.laps.usual
    # The traffic is timed at its fastest, so it is set against a quick step.
    busy = sorted(steps.laps.busy) or [totals.stepping / totals.batches]
    step = max(busy[len(busy) // 10], 1e-9)
    talking = min(steps.traffic / step, 1.0)
    loads = sorted((gpu.load for gpu in gauges.use() if gpu.load is not None), reverse=True)
    if loads and len(gauges.readings) >= _ENOUGH_READINGS:
        # A GPU counts as loaded while it sums, and a split's stages take turns.
        load = (sum if venue.is_split else statistics.fmean)(loads[: venue.devices])
        working = (totals.stepping - totals.waited) / totals.seconds
        computing = load / max(working, 1e-9) - talking
    elif steps.setup.is_eager:  # Python's time for each op cannot be told from the op's
        computing = 0.0
    elif not steps.traces:
        computing = 1 - talking
    else:
        copies = len(venue.names) if venue.is_mirrored else 1
        cost = costs.of(steps.traces[0], steps.batch_size, copies)
        if venue.on_gpus:  # whose speed is not known, so they get what the host leaves
            computing = 1 - talking - cost.host / step
        else:
            examples = cost.examples * copies / (venue.devices if venue.is_mirrored else 1)
            scale = (1 - talking) / (cost.host + examples + copies * cost.copy)
            computing = examples * scale
            talking += (copies - 1) * cost.copy * scale  # one processor updates them in turn
    return min(max(computing, 0.0), 1 - talking), talking
