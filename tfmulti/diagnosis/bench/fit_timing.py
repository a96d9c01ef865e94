"""Time a few steps of one `fit` call at several batch sizes, on real and on replayed input."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfmulti.aliases import Nest
from tfmulti.compat import callbacks
from tfmulti.data.maps import device_maps, offload
from tfmulti.devices import group as groups
from tfmulti.devices.slices import example_count, has_examples
from tfmulti.diagnosis.bench import windows
from tfmulti.diagnosis.bench.runs import ChildTask
from tfmulti.diagnosis.child import tell
from tfmulti.errors import Error
from tfmulti.input import batches, offloading, samples
from tfmulti.training import out_of_memory

# Plain Keras is also tried with this `steps_per_execution`, if its steps are short enough to gain.
_GROUPED, _SHORT_STEP = 8, 0.01


class _Input:
    """The data of a `fit` call, as endless full batches of any size."""

    def __init__(self, model: keras.Model, call: dict[str, Any]) -> None:
        self._call, self.maps = call, None
        if isinstance(call["x"], tf.data.Dataset):
            self._data, self._is_arrays = call["x"], False
            if group := groups.owner(model):
                self._data, self.maps = offloading.split(group, self._data, offload.Memory())
        else:
            self._data, self._is_arrays = self._adapted(call["batch_size"])
        self.batch_size = batches.of(samples.first(self._data)).total

    def _adapted(self, size: int | None) -> tuple[tf.data.Dataset, bool]:
        names = ("x", "y", "sample_weight", "shuffle", "validation_split")
        return callbacks.as_dataset(batch_size=size, **{name: self._call[name] for name in names})

    def real(self, size: int) -> tf.data.Dataset:
        if self._is_arrays:
            data = self._adapted(size)[0]
            if batches.of(samples.first(data)).total < size:
                raise Error("the data has fewer examples")
            return _full(data, size).repeat().prefetch(tf.data.AUTOTUNE)
        if size == self.batch_size:
            return _full(self._data, size).repeat()
        data, specs = self._data.repeat(), tf.nest.flatten(self._data.element_spec)
        if not all(isinstance(spec, tf.TensorSpec) for spec in specs):
            data = data.unbatch().batch(size)
        elif all(spec.shape[1:].is_fully_defined() for spec in specs):
            data = data.rebatch(size)
        else:
            data = data.unbatch().padded_batch(size)
        # Regrouping is not the script's work, so it must not hold the step up.
        return data.prefetch(1)

    def with_maps(self, data: tf.data.Dataset) -> tf.data.Dataset:
        return device_maps.defer(data, data, self.maps.chain) if self.maps else data


def _full(data: tf.data.Dataset, size: int) -> tf.data.Dataset:
    def is_full(*element: Nest) -> tf.Tensor:
        return tf.equal(example_count(next(filter(has_examples, tf.nest.flatten(element)))), size)

    return data.filter(tf.autograph.experimental.do_not_convert(is_full))


def measure(
    model: keras.Model, args: Sequence[object], kwargs: dict[str, object], request: ChildTask
) -> None:
    """Tell the parent each result as it comes. Of the call's arguments only the data is used."""
    bound = inspect.signature(windows.usual_fit()).bind(model, *args, **kwargs)
    bound.apply_defaults()
    source, group = _Input(model, bound.arguments), groups.owner(model)
    sizes = request["batch_sizes"] or [source.batch_size * factor for factor in (1, 2, 4)]
    tell(batch_size=source.batch_size, batch_sizes=sizes)
    is_baseline = request["count"] == 1
    if is_baseline and group and not source.maps:
        groups.assign(model, None)
    own = model.steps_per_execution

    def rates(data: tf.data.Dataset, size: int) -> list[float]:
        timed = windows.Windows(request["steps"], request["repeats"])
        weights = bound.arguments["class_weight"]
        with groups.running(group) if group else contextlib.nullcontext():
            found = windows.of_fit(model, source.with_maps(data), size, timed, class_weight=weights)
        if not timed.is_done:
            raise Error("the data ran out")
        return found

    def retrace(steps_per_execution: int) -> None:
        model.steps_per_execution = steps_per_execution
        groups.forget_functions(model)

    def at(size: int) -> dict[str, object]:
        with tf.device(groups.HOST):
            real = source.real(size)
            replayed = real.take(1).cache()
            if not list(replayed):  # this fills the cache, and lets go of the pipeline
                raise Error("the data ran out")
            replayed = replayed.repeat()
        retrace(own)
        others = windows.OtherPrograms()
        best = {"replayed": rates(replayed, size), "steps_per_execution": own}
        best["real"] = rates(real, size)
        if is_baseline and own == 1 and not source.maps and size / max(best["real"]) < _SHORT_STEP:
            retrace(_GROUPED)
            with contextlib.suppress(Error):  # a generator may have nothing left
                grouped = {"replayed": rates(replayed, size), "steps_per_execution": _GROUPED}
                grouped["real"] = rates(real, size)
                best = max(best, grouped, key=lambda result: sum(result["real"]))
        return {**best, "others": others.share()}

    for size in sizes:
        try:
            tell(point={"batch_size": size, **at(size)})
        except (tf.errors.ResourceExhaustedError, tf.errors.InternalError) as error:
            if not out_of_memory.is_too_large(error):
                raise
            tell(skipped={"batch_size": size, "reason": "out of memory"})
        except (Error, ValueError, tf.errors.InvalidArgumentError) as error:
            if size == source.batch_size:  # then the script itself would fail
                raise
            reason = next(filter(None, str(error).splitlines()), type(error).__name__)
            tell(skipped={"batch_size": size, "reason": reason})
