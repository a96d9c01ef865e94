"""Make a monitor's report: divide the time in steps into compute, communication and fixed cost."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from tfmulti.compat import keras_models
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.diagnosis.monitor import timings
from tfmulti.diagnosis.monitor.advice import Setup
from tfmulti.diagnosis.monitor.gpu_usage import Gauges
from tfmulti.diagnosis.monitor.step_timer import Totals
from tfmulti.diagnosis.monitor.time_spent import Spent
from tfmulti.diagnosis.monitor.verdict import Report
from tfmulti.hardware import survey
from tfmulti.hardware.gpus import Gpu
from tfmulti.log import logger

_ENOUGH_READINGS = 6  # for the GPUs' load to tell compute from overhead
_COMPUTING = 0.4  # of a step


@dataclasses.dataclass(frozen=True)
class Place:
    """Where the steps ran."""

    group: Group | None  # if its devices all ran them
    names: Sequence[str]  # of this worker's devices, if tfmulti chose them
    devices: int
    is_split: bool = False
    is_placed: bool = True  # by a scope, a split or a strategy

    @classmethod
    def of_group(cls, group: Group | None) -> "Place":
        if group is None:
            return cls(None, (), 1, is_placed=False)
        return cls(group, group.devices, group.replicas)

    @classmethod
    def of_model(cls, model: keras.Model) -> "Place":
        group, plan = groups.owner(model), getattr(model, "split_plan", None)
        if group and model.run_eagerly:
            return cls(None, group.devices[:1], 1)
        if not group and plan:
            return cls(None, [stage.device for stage in plan.stages], len(plan.stages), True)
        if not group and (own := keras_models.own_strategy(model)):
            return cls(None, (), own.num_replicas_in_sync)
        return cls.of_group(group)

    @property
    def on_gpus(self) -> bool:
        return "GPU" in self.names[0] if self.names else bool(tf.config.get_visible_devices("GPU"))

    @property
    def is_shared(self) -> bool:
        scope = self.group or groups.latest()
        one_gpu = scope is not None and len(scope.uuids) == 1
        return len(self.names) > 1 and (not self.on_gpus or one_gpu)

    @property
    def idle_devices(self) -> int:
        scope = groups.latest()
        offered = scope.replicas if scope else len(tf.config.get_visible_devices("GPU"))
        return 0 if self.is_placed else max(offered - 1, 0)


@dataclasses.dataclass(frozen=True)
class Steps:
    """The steps that were measured, and the ways to time their parts."""

    place: Place
    setup: Setup
    totals: Totals
    batch_size: int
    busy: Sequence[float]  # the seconds of some of them, without the wait for input
    gradients: Sequence[tf.TensorSpec]  # the dense ones
    passes: Callable[[int], tuple[float, float] | None] = lambda _: None  # see `timings.passes`


def gpus_of(group: Group | None) -> list[Gpu]:
    """Those whose load the monitor reads."""
    if group:
        return [c for c in survey.read_gpus()[0] if c.uuid in group.uuids] if group.uuids else []
    # The idle ones too, since they answer "why is only one GPU working?".
    visible = {int(gpu.name.rpartition(":")[2]) for gpu in tf.config.get_visible_devices("GPU")}
    gpus = survey.survey().gpus if visible else ()
    return [gpu for gpu in gpus if gpu.ordinal in visible and gpu.uuid]


def reporter(steps: Steps, gauges: Gauges) -> Callable[[Spent], Report]:
    """Time the parts of a step now. The result makes the report for an account of the time."""
    computing, talking = _divide(steps, gauges)
    place = steps.place

    def report(spent: Spent) -> Report:
        whole = spent.lasting or 1.0
        waiting, working = spent.waiting / whole, spent.working / whole
        return Report(
            examples_per_second=steps.totals.examples_per_second,
            input_wait=waiting,
            compute=computing * working,
            communication=talking * working,
            overhead=max(1 - waiting - (computing + talking) * working, 0.0),
            callbacks=spent.callbacks / whole,
            steps=int(steps.totals.batches),
            batch_size=steps.batch_size,
            devices=place.devices,
            shared=place.is_shared,
            split=place.is_split,
            idle_devices=place.idle_devices,
            cards=gauges.use(),
            validation=spent.validation / whole,
            checkpoints=spent.checkpoints / whole,
            between_epochs=spent.between_epochs / whole,
            slowest_callback=spent.slowest_callback,
            seconds=spent.lasting + spent.startup,
            startup_seconds=spent.startup,
            _setup=dataclasses.replace(steps.setup, on_gpus=place.on_gpus),
        )

    return report


def _divide(steps: Steps, gauges: Gauges) -> tuple[float, float]:
    """The fractions of a step that are compute and communication."""
    place, group, totals = steps.place, steps.place.group, steps.totals
    has_workers = group is not None and group.workers > 1
    # The parts are timed at their fastest, so they are set against a quick step.
    busy = sorted(steps.busy) or [totals.stepping / totals.batches]
    step = max(busy[len(busy) // 10], 1e-9)
    talking = 0.0
    if group and group.replicas > 1 and not has_workers:
        try:
            talking = min(timings.communication(group, steps.gradients) / step, 1.0)
        except tf.errors.ResourceExhaustedError:
            logger.warning("The devices have no memory left to time their communication in.")
    loads = sorted((gpu.load for gpu in gauges.use() if gpu.load is not None), reverse=True)
    if loads and len(gauges.readings) >= _ENOUGH_READINGS and not has_workers:
        # A GPU counts as loaded while it sums, and a split's stages take turns.
        load = (sum if place.is_split else statistics.fmean)(loads[: place.devices])
        working = (totals.stepping - totals.waited) / totals.seconds
        computing = load / max(working, 1e-9) - talking
    else:
        sharers = len(place.names) if place.is_shared and group else 1
        timed = steps.passes(-(-steps.batch_size * sharers // (group.replicas if group else 1)))
        fixed = timings.dispatch(len(steps.gradients), len(place.names) or 1) / step
        computing = (timed[1] - timed[0]) / step if timed else 1 - talking - fixed
        if steps.setup.is_eager:  # Python's time for each op cannot be told from the op's
            computing = 0.0
        elif place.is_shared and 4 * talking > fixed and computing < _COMPUTING:
            # On one processor the copies are also updated in turn, and all but one are extra.
            talking += max(1 - talking - computing - fixed, 0.0) * (1 - 1 / place.devices)
        if timed and has_workers:
            # A reduction needs every worker, and not all may have a monitor. So it is the rest.
            talking = max(1 - timed[1] / step - fixed, 0.0)
    return min(max(computing, 0.0), 1 - talking), talking
